_target_: resnet18
dim: 100
scale: 1.0
layer: null
