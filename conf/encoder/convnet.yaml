_target_: convnet
dim: 100
widths: [32, 64, 128, 256]
scale: 1.0
layer: null
whiten: false
quarters: false
