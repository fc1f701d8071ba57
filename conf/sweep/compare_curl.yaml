# @package _global_
defaults: [common/methods, _self_]

study: compare
hydra:
  sweeper:
    params:
      +experiment: ${sweep.experiment}
      ++objective.block_size: 1,2
