defaults: [logistic, _self_]

_target_: quickthoughts
