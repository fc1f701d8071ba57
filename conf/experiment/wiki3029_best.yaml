# @package _global_
defaults: [common/wiki3029_best, _self_]

name: wiki3029_best
objective: {block_size: 10, temperature: null}
