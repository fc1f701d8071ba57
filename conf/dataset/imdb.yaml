_target_: imdb
path: null
