_target_: supcon
block_size: 2
temperature: 0.1
