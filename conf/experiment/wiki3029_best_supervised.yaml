# @package _global_
defaults:
  - common/wiki3029_best
  - _self_
  - override /objective: supervised

name: wiki3029_best_supervised
