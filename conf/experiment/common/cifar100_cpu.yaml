# @package _global_
defaults:
  - override /dataset: cifar100
  - override /encoder: convnet

encoder:
  widths: [48, 64, 128, 256]
  whiten: true
  quarters: true
train:
  steps: 2000
  batch_size: 384
  optimizer: muon
  muon_linear: true
  lr: 0.01
  matrix_lr: 0.05
  weight_decay: 0.02
  cooldown: 0.7
  augment: {shift: 0.07, flip: true}
