# @package _global_
defaults: [common/cifar100_best, _self_]

name: cifar100_best
train: {lr: 0.14, weight_decay: 0.00144, clip: 7.0}
