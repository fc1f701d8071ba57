_target_: supervised
smoothing: 0.1
temperature: null
