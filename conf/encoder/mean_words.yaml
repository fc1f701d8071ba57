_target_: curlrun.encoders.mean_words.MeanWords
dim: null
dropout: 0.3
vectors: ${oc.env:CURLRUN_VECTORS,glove.840B}
tune: false
word_dim: 300
min_count: 3
max_tokens: 100
