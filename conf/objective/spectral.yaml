_target_: spectral
block_size: 2
temperature: 0.1
