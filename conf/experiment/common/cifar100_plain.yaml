# @package _global_
# For comparing losses and methods on a CPU, without cifar100_cpu's further tuning to the block loss.
defaults:
  - override /dataset: cifar100
  - override /encoder: convnet

train:
  steps: 2000
  batch_size: 384
  optimizer: muon
  augment: {shift: 0.07, flip: true}
