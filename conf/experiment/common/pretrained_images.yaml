# @package _global_
defaults:
  - override /encoder: timm
  - override /eval: own

dataset: {size: 224}
objective: {block_size: auto}
eval: {probes: 0}
train:
  steps: auto
  auto:
    epochs: 5
    least: 30
    most: ${by_device:${device},200,5000}
  batch_size: 96
  lr: 0.0001
  augment: {zoom: 0.3, flip: true}
