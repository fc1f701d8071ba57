# @package _global_
# For python -m curlrun.tune, with a grid on the command line. The Makefile has one for each loss.
defaults: [common/losses, _self_]

study: losses
eval: {probes: 4}
hydra:
  sweeper:
    params:
      +experiment: ${sweep.experiment}
