# @package _global_
# One budget for every loss: the recipe's encoder, blocks and optimiser, and these steps and batches.
defaults: [short, _self_]

sweep:
  out: outputs/losses-${sweep.recipe}
  cpu_suffix: {cifar100: _plain, wiki3029: _cpu, imdb: _cpu}
  suffix:
    cpu: ${sweep.cpu_suffix.${sweep.data}}
  steps:
    cpu: {cifar100: 300, wiki3029: 300}
  batch_size:
    paper: {cifar100: 1020, wiki3029: 5610}
    best: ${.paper}
    cpu: {cifar100: 384, wiki3029: 1650}
train:
  batch_size: ${sweep.batch_size.${sweep.recipe}.${sweep.data}}
eval: {trained: false, draws: 10}
