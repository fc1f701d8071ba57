_target_: word_vectors
vectors: null
tune: true
word_dim: 100
min_count: 5
start_scale: 0.01
max_tokens: 100000
