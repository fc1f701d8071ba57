# @package _global_
# For python -m curlrun.tune, with a grid on the command line: a recipe, or with sweep.twin=_supervised its twin.
defaults: [common/all, _self_]

study: twins
sweep:
  twin: ""
  out: outputs/claims-${sweep.recipe}
eval: {ways: [2], top: [1], draws: 20, baselines: false, theory: false, probes: 0}
hydra:
  sweeper:
    params:
      +experiment: ${sweep.experiment}${sweep.twin}
