# @package _global_
defaults: [common/cifar100_cpu_long, _self_]

name: cifar100_cpu_long
objective: {temperature: 0.07}
