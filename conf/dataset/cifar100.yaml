_target_: cifar100
path: null
train_on: fine
evaluate_on: fine
train_classes: null
blocks: 500
