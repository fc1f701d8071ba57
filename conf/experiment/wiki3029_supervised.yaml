# @package _global_
defaults:
  - common/wiki3029
  - _self_
  - override /objective: supervised

name: wiki3029_supervised
