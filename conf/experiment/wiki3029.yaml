# @package _global_
defaults: [common/wiki3029, _self_]

name: wiki3029
objective: {k: 8, block_size: 10, temperature: null}
