# @package _global_
defaults:
  - common/cifar100_best
  - _self_
  - override /sampler: augment
  - override /objective: augmentation

name: augmentation
encoder: {layer: 4}
train:
  augment: {shift: 0.05, zoom: 0.5, flip: true, colour: 0.6, grey: 0.2, cutout: 0.0}
  lr: 0.14
  weight_decay: 0.0005
  clip: 7.0
