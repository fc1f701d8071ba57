_target_: debiased
collision: 0.01
hardness: 0.0
block_size: 2
temperature: 0.1
