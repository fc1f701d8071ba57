# @package _global_
defaults:
  - common/cifar100_plain
  - _self_
  - override /sampler: augment
  - override /objective: rotation

name: rotation_cpu
encoder: {layer: 3}
train:
  augment: {shift: 0.1, flip: true, colour: 0.0, cutout: 0.0}
