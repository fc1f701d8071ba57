defaults: [default, _self_]

neighbours: [1, 5, 10]
