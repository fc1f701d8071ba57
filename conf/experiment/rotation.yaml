# @package _global_
defaults:
  - common/cifar100_best
  - _self_
  - override /sampler: augment
  - override /objective: rotation

name: rotation
encoder: {layer: 4}
train:
  augment: {shift: 0.1, flip: true, colour: 0.0, cutout: 0.0}
  lr: 0.14
  weight_decay: 0.0005
  clip: 7.0
