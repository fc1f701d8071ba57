# @package _global_
defaults:
  - override /dataset: wiki3029
  - override /encoder: mean_words
  - override /eval: wiki3029

encoder:
  tune: true
  vectors: ${oc.env:CURLRUN_VECTORS,glove.6B}
train: {steps: 800, batch_size: 5632, embedding_lr: 0.06, weight_decay: 0.003, warmup: 0.05}
