# @package _global_
defaults: [common/methods, _self_]

study: compare
hydra:
  sweeper:
    params:
      +experiment: rotation${sweep.plain_suffix.${sweep.recipe}},augmentation${sweep.plain_suffix.${sweep.recipe}},${sweep.experiment}_supervised
