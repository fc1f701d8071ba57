# @package _global_
# Every block size gets the same number of item places: in the table of blocks, in a batch, and so in the whole run.
# It also gets the same number of negatives.
# Those numbers are multiples of 66, which blocks of 3, 6 and 11 items all fill exactly.
defaults: [common/short, _self_]

study: table2
sweep:
  objectives: {cifar100: logistic, wiki3029: logistic, imdb: "logistic,quickthoughts"}
  block_items: {cifar100: 1518, wiki3029: 198, imdb: null}
  batch_size:
    paper: {cifar100: 1056, wiki3029: 5610, imdb: 5610}
    best: ${.paper}
    cpu: {cifar100: 396, wiki3029: 5610, imdb: 1056}
  k:  # the paper's, or else all that a batch of the widest blocks has
    paper: {cifar100: 4, wiki3029: 8, imdb: 509}
    best: {cifar100: 95, wiki3029: 509, imdb: 509}
    cpu: {cifar100: 35, wiki3029: 509, imdb: 95}
dataset:
  block_items: ${sweep.block_items.${sweep.data}}
train:
  batch_size: ${sweep.batch_size.${sweep.recipe}.${sweep.data}}
eval: {top: []}
hydra:
  sweeper:
    params:
      +experiment: ${sweep.experiment}
      objective: ${sweep.objectives.${sweep.data}}
      ++objective.k: ${sweep.k.${sweep.recipe}.${sweep.data}}
      ++objective.block_size: 2,5,10
