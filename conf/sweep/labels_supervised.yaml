# @package _global_
# Its supervised line: a new encoder for each number of labels.
defaults: [common/short, _self_]

study: labels
sweep:
  labels: {cifar100: "1,2,5,10,50,null", wiki3029: "1,2,5,14,null"}
eval: {trained: false}
hydra:
  sweeper:
    params:
      +experiment: ${sweep.experiment}_supervised
      ++dataset.labels: ${sweep.labels.${sweep.data}}
