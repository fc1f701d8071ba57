# @package _global_
# Every block size gets the same item places and the same negatives: as many as a batch of the widest blocks has.
defaults: [common/losses, _self_]

study: noise
sweep:
  block_items: {cifar100: 1500, wiki3029: 216}
  k:
    paper: {cifar100: 169, wiki3029: 934}
    best: ${.paper}
    cpu: {cifar100: 63, wiki3029: 274}
dataset:
  block_items: ${sweep.block_items.${sweep.data}}
hydra:
  sweeper:
    params:
      +experiment: ${sweep.experiment}
      ++objective.k: ${sweep.k.${sweep.recipe}.${sweep.data}}
      ++objective.block_size: 1,2,5
      ++dataset.noise: 0.0,0.2,0.5
