defaults: [default, _self_]

ways: []
top: [1]
