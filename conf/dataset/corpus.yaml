_target_: corpus
path: null
encoding: null
