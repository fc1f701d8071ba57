_target_: mlp
dim: 32
hidden: [256]
dropout: 0.1
