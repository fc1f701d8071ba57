# @package _global_
defaults: [common/all, _self_]

study: table1
hydra:
  sweeper:
    params:
      +experiment: ${sweep.experiment},${sweep.experiment}_supervised
