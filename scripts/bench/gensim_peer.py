"""Train word2vec with gensim, and print the seconds. The interpreter that runs this script has no curlrun."""

import sys
import time

from gensim.models import Word2Vec

tokens_path, vectors_path, model_name, lr, epoch_count, thread_count = sys.argv[1:]
model = Word2Vec(sg=model_name == "skipgram", alpha=float(lr), workers=int(thread_count))  # its other defaults are ours
model.build_vocab(corpus_file=tokens_path)
start_time = time.perf_counter()
model.train(corpus_file=tokens_path, total_words=model.corpus_total_words, epochs=int(epoch_count))
print(time.perf_counter() - start_time)
model.wv.save_word2vec_format(vectors_path)
