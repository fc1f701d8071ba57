_target_: block
loss: logistic
k: all
block_size: 2
temperature: 0.1
