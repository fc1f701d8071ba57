_target_: transformer
model: sentence-transformers/all-MiniLM-L6-v2
frozen: false
dropout: 0.1
max_tokens: null
prefix: null
