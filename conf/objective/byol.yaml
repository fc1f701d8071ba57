_target_: byol
predictor_dim: 512
momentum: 0.97
centring: 1.0
block_size: 2
