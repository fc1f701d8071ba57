# @package _global_
defaults:
  - common/cifar100_cpu
  - _self_
  - override /objective: supervised

name: cifar100_cpu_supervised
objective: {temperature: 0.07}
