# @package _global_
defaults:
  - override /encoder: convnet
  - override /eval: own

encoder:
  widths: ${by_device:${device},[48,64,128,256],[96,256,512,512,512]}
  whiten: true
objective: {block_size: auto, temperature: 0.1}
train:
  steps: auto
  auto:
    epochs: 300
    least: 150
    most: ${by_device:${device},1800,20000}
  batch_size: 384
  optimizer: muon
  matrix_lr: 0.04
  weight_decay: 0.02
  cooldown: 0.7
  augment: {shift: 0.07, orientations: auto}
