# @package _global_
# One encoder and one length of run for every method: ResNet-18 on a GPU, the small net on a CPU.
defaults: [short, _self_]

sweep:
  out: outputs/methods-${sweep.recipe}
  suffix: {paper: _best, cpu: _plain}
  plain_suffix: {paper: "", best: "", cpu: _cpu}
  steps:
    paper: {cifar100: 10000}
    best: {cifar100: 17000}
    cpu: {cifar100: 1000}
