# @package _global_
defaults: [common/cifar100_cpu, _self_]

name: cifar100_cpu
objective: {temperature: 0.07}
