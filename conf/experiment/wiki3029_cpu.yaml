# @package _global_
defaults: [common/wiki3029_cpu, _self_]

name: wiki3029_cpu
objective: {block_size: 10, temperature: 0.07}
