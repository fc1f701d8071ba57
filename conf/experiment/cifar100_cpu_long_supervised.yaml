# @package _global_
defaults:
  - common/cifar100_cpu_long
  - _self_
  - override /objective: supervised

name: cifar100_cpu_long_supervised
objective: {temperature: 0.07}
