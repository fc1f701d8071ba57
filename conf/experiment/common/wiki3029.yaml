# @package _global_
defaults:
  - override /dataset: wiki3029
  - override /encoder: gru
  - override /eval: wiki3029

train: {steps: 2000, batch_size: 5632, lr: 0.003, weight_decay: 0.01, warmup: 0.05}
