# @package _global_
defaults:
  - common/cifar100_plain
  - _self_
  - override /sampler: augment
  - override /objective: augmentation

name: augmentation_cpu
encoder: {layer: 3}
train:
  augment: {shift: 0.05, zoom: 0.5, flip: true, colour: 0.6, grey: 0.2, cutout: 0.0}
