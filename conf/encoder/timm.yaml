_target_: timm
model: resnet18.a1_in1k
frozen: false
freeze_norms: true
