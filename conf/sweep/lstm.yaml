# @package _global_
# CURL against QuickThoughts with an LSTM, on the budget of Table 2.
defaults: [table2, _self_]

study: lstm
sweep:
  data: imdb
  out: outputs/claims-${sweep.recipe}
hydra:
  sweeper:
    params:
      encoder: lstm
      ++objective.block_size: 5
