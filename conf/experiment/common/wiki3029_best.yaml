# @package _global_
defaults:
  - override /dataset: wiki3029
  - override /encoder: gru
  - override /eval: wiki3029

encoder: {tune: true, dropout: 0.5, add_mean: true}
train: {steps: 4000, batch_size: 11264, lr: 0.003, embedding_lr: 0.001, weight_decay: 0.01, warmup: 0.05}
