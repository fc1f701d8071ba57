# @package _global_
defaults:
  - common/wiki3029_cpu
  - _self_
  - override /objective: supervised

name: wiki3029_cpu_supervised
objective: {temperature: 0.07}
train: {steps: 400, batch_size: 2816, lr: 0.01}
