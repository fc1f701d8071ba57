_target_: moco
queue_size: 1024
momentum: 0.97
block_size: 2
temperature: 0.1
