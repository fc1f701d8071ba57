# @package _global_
# At its output, and at the stages from which rotation and augmentation take their features.
defaults: [common/methods, _self_]

study: compare
name: untrained
train: {steps: 0}
hydra:
  sweeper:
    params:
      +experiment: ${sweep.experiment}
      ++encoder.layer: null,3,4
