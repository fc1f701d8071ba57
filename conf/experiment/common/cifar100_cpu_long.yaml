# @package _global_
defaults: [cifar100_cpu, _self_]

encoder:
  widths: [48, 96, 192, 256, 256]
train: {steps: 3400, matrix_lr: 0.04, weight_decay: 0.03}
