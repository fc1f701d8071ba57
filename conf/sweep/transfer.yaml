# @package _global_
defaults: [common/methods, _self_]

study: transfer
sweep:
  steps: {cpu: {cifar100: 500}}
hydra:
  sweeper:
    params:
      +experiment: ${sweep.experiment},${sweep.experiment}_supervised
      ++dataset.train_classes: 2,10,50
