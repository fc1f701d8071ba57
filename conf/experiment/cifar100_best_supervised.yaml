# @package _global_
defaults:
  - common/cifar100_best
  - _self_
  - override /objective: supervised

name: cifar100_best_supervised
train: {lr: 0.2, weight_decay: 0.001, clip: 5.0}
