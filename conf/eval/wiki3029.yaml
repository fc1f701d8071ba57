defaults: [default, _self_]

ways: [2, 10]
top: [10, 1]
