_target_: vgg16
dim: 100
scale: 1.0
layer: null
