defaults: [gru, _self_]

_target_: lstm
