# @package _global_
defaults: [common/short, _self_]

study: negatives
sweep:
  blocks: {cifar100: "5,50,500", wiki3029: "1,4,20"}
  k: {cifar100: "1,2,4,10", wiki3029: "1,4,8,50"}
  trained: {paper: true, best: true, cpu: false}
eval:
  trained: ${sweep.trained.${sweep.recipe}}
hydra:
  sweeper:
    params:
      +experiment: ${sweep.experiment}
      ++dataset.blocks: ${sweep.blocks.${sweep.data}}
      ++objective.k: ${sweep.k.${sweep.data}}
