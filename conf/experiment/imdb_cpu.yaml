# @package _global_
defaults: [imdb, _self_]

name: imdb_cpu
encoder:
  hidden: 128
  dropout: 0.0
  vectors: ${oc.env:CURLRUN_VECTORS,glove.6B}
objective: {temperature: 0.1}
train: {steps: 1800, batch_size: 1020}
