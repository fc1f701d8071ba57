# @package _global_
defaults:
  - override /dataset: cifar100
  - override /encoder: resnet18

train:
  steps: 17000
  batch_size: 1020
  optimizer: sgd
  augment: {shift: 0.14, flip: true, colour: 0.3, cutout: 0.375}
