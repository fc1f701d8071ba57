# @package _global_
# The contrastive line of the plot against labels a class, and the losses through training.
defaults: [common/short, _self_]

study: labels
dataset: {disjoint: true, blocks: null}
eval: {more_shots: [1, 2, 10, 14, 50], trained: false, probes: 10}
hydra:
  sweeper:
    params:
      +experiment: ${sweep.experiment}
