_target_: word2vec
model: skipgram
window: 5
negatives: 5
subsample: 0.001
