# @package _global_
defaults:
  - override /dataset: gaussian
  - override /encoder: linear

name: gaussian
objective: {k: 1, block_size: 1, temperature: null}
train: {steps: 400, batch_size: 512, lr: 0.02, weight_decay: 0.0, precision: float32}
