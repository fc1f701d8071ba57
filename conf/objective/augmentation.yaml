defaults: [logistic, _self_]

_target_: augmentation
block_size: 1
temperature: 0.2
