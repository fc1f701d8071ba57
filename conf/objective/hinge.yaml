defaults: [logistic, _self_]

loss: hinge
k: 4
