_target_: barlow_twins
redundancy: 0.3
centring: 10.0
block_size: 2
