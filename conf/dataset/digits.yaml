_target_: digits
blocks: 150
