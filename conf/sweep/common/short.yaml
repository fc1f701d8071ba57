# @package _global_
defaults: [all, _self_]

train:
  steps: ${sweep.steps.${sweep.recipe}.${sweep.data}}
eval: {ways: [2], top: [1], draws: 20, baselines: false, theory: false, probes: 0}
