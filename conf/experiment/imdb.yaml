# @package _global_
defaults:
  - override /dataset: imdb
  - override /encoder: gru
  - override /eval: imdb

name: imdb
objective: {k: all, block_size: 5, temperature: null}
train: {steps: 3000, batch_size: 5632, lr: 0.003, weight_decay: 0.01, warmup: 0.05}
