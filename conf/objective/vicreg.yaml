_target_: vicreg
invariance: 25.0
variance: 25.0
covariance: 32.0
centring: 10.0
block_size: 2
