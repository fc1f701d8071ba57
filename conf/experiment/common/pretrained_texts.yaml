# @package _global_
defaults:
  - override /encoder: transformer
  - override /eval: own

objective: {block_size: auto, temperature: 0.03}
eval: {probes: 0}
train:
  steps: auto
  auto:
    epochs: 1
    least: 30
    most: ${by_device:${device},400,10000}
  batch_size: 192
  lr: 0.00003
  weight_decay: 0.01
  clip: 1.0
