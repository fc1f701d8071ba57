# @package _global_
defaults:
  - override /dataset: corpus
  - override /encoder: word_vectors
  - override /objective: word2vec

name: word2vec
eval: {baselines: false, theory: false, probes: 0}
train:
  steps: auto
  auto: {epochs: 5, least: 20, most: 100000000}
  batch_size: ${by_device:${device},8192,16384}  # in much larger ones, too many words are damped
  lr: 0.05
  warmup: 0.0
