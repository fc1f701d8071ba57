# @package _global_
defaults:
  - common/cifar100_plain
  - _self_
  - override /objective: supervised

name: cifar100_plain_supervised
objective: {temperature: 0.07}
