_target_: linear
dim: 16
max_norm: null
