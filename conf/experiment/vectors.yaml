# @package _global_
defaults:
  - override /dataset: vectors
  - override /eval: own

name: vectors
encoder: {dim: 128, hidden: [512]}
objective: {block_size: auto}
train: {steps: auto, batch_size: 384, lr: 0.003}
