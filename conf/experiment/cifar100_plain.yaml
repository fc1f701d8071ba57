# @package _global_
defaults: [common/cifar100_plain, _self_]

name: cifar100_plain
objective: {temperature: 0.07}
