# @package _global_
# Images with no groups: two random changes of one image are the similar pair.
defaults:
  - override /dataset: images
  - override /sampler: augment
  - override /encoder: convnet
  - override /objective: augmentation
  - override /eval: own

name: images_ungrouped
encoder:
  widths: ${by_device:${device},[32,64,128,256],[96,256,512,512,512]}
  layer: 3
objective: {block_size: 1, temperature: 0.2}
train:
  steps: auto
  auto:
    epochs: ${by_device:${device},40,100}
    least: 150
    most: ${by_device:${device},2000,20000}
  batch_size: 384
  optimizer: muon
  augment: {shift: 0.05, zoom: 0.5, flip: true, colour: 0.6, grey: 0.2}
