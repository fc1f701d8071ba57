# @package _global_
defaults:
  - override /encoder: mean_words
  - override /eval: own

encoder:
  vectors: null
  tune: true
  word_dim: 512
  dropout: 0.1
  min_count: 2
  start_scale: 0.1
  unknown_scale: 0.1
  max_tokens: 256
objective: {block_size: auto, temperature: 0.05}
train:
  steps: auto
  auto: {epochs: 10, least: 100, most: 5000}
  batch_size: 2560
  embedding_lr: 0.005
  weight_decay: 0.003
