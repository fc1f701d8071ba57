"""Fit static word embeddings to a teacher's probabilities.

A logistic regression has two sets of features: a text's TF-IDF vector, and its product with the teacher's word vectors,
which generalises to unseen words. Both are linear in the word counts, so the solution is one vector for each word.
"""

from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl
import scipy.linalg
import scipy.sparse
import scipy.special
import torch
import torch.nn.functional as F
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import normalize

from curlrun.arrays import compute_offsets
from curlrun.data.items import Texts
from curlrun.data.words import select_word_pattern, split_words
from curlrun.encoders.base import construct_encoder
from curlrun.encoders.static import StaticWords
from curlrun.encoders.transformer import DEFAULT_MAX_TOKENS, Transformer
from curlrun.few_shot.head import KERNEL_DECAY
from curlrun.inference.head import KernelHead
from curlrun.inference.trained import TrainedEncoder

# Selected on the validation splits of AG News, Enron spam and Banking77.
L2_PENALTY = 0.2
ITERATION_COUNT = 25
RELATIVE_SCORE_NORM = 0.5  # of a text's class scores, relative to the norm of its topic vector

MAX_WORD_COUNT = 60_000
MAX_TEACHER_TOKEN_COUNT = 32_000  # the first of a vocabulary, which is sorted by frequency
MAX_SCORE_DIM = 256  # the scores of more classes are projected to their principal axes
TOPIC_DIM = 32  # principal axes of the word vectors, which set an embedding's norm and detect out-of-scope texts


class Student(NamedTuple):
    encoder: TrainedEncoder
    head: KernelHead


def fit_student(teacher_encoder: TrainedEncoder, texts: list[str], probabilities: np.ndarray) -> Student:
    """Return a mean of word vectors and a linear head, which approximate `probabilities` on `texts`."""
    pattern = select_word_pattern(pl.Series(texts))
    words, counts = _count_words(texts, _list_teacher_words(teacher_encoder), pattern)
    tfidf = TfidfTransformer().fit(counts)
    word_features = scipy.sparse.csr_array(tfidf.transform(counts))
    word_vectors = _embed_words(teacher_encoder, words)
    word_vectors -= np.average(word_vectors, axis=0, weights=word_features.sum(0))
    word_vectors /= _compute_rms_norm(word_features @ word_vectors)

    score_axes = _find_principal_axes(probabilities - 1 / probabilities.shape[1], MAX_SCORE_DIM)
    word_scores = _fit_word_scores(word_features, word_vectors, probabilities, score_axes)
    logit_norm = _compute_rms_norm(word_features @ word_scores)
    word_scores *= RELATIVE_SCORE_NORM / logit_norm
    word_topics = word_vectors @ _find_principal_axes(word_features @ word_vectors, TOPIC_DIM)
    word_topics /= _compute_rms_norm(word_features @ word_topics)
    table = np.hstack([word_scores, word_topics]) * tfidf.idf_[:, None]

    linear_weights = np.pad(score_axes.T, [(0, word_topics.shape[1]), (0, 0)])
    head = _build_head(normalize(counts @ table), probabilities, linear_weights, logit_norm)
    return Student(_build_encoder(words, table, pattern, teacher_encoder.device), head)


def _list_teacher_words(encoder: TrainedEncoder) -> list[str]:
    """Return the words and word pieces that have a vector in `encoder`."""
    module = encoder.module
    if isinstance(module, Transformer):
        token_count = min(module.tokenizer.get_vocab_size(), MAX_TEACHER_TOKEN_COUNT)
        return module.tokenizer.decode_batch([[token_id] for token_id in range(token_count)])
    return module.get_word_vectors()[0][:MAX_TEACHER_TOKEN_COUNT] if module.has_word_vectors else []


def _count_words(texts: list[str], extra_words: list[str], pattern: str) -> tuple[list[str], scipy.sparse.csr_array]:
    """Return the most frequent words of `texts` and `extra_words`, and their counts in each of `texts`."""
    corpus = split_words(Texts(pl.Series(texts + extra_words)), pattern)
    type_ids = np.argsort(-corpus.count_types(np.arange(len(corpus.tokens))), kind="stable")[:MAX_WORD_COUNT]
    tokens = replace(corpus.tokens, lengths=corpus.tokens.lengths.clip(max=DEFAULT_MAX_TOKENS))
    token_ids, lengths = tokens.gather_tokens(np.arange(len(texts)))
    entries = np.repeat(np.arange(len(texts)), lengths), token_ids
    counts = scipy.sparse.csr_array((np.ones(len(token_ids), np.float32), entries), (len(texts), len(corpus.types)))
    return corpus.types[type_ids].to_list(), counts[:, type_ids]


def _embed_words(encoder: TrainedEncoder, words: list[str]) -> np.ndarray:
    """Return unit vectors. For a transformer, each is the sum of the input embeddings of the word's pieces."""
    module = encoder.module
    if not isinstance(module, Transformer):
        return normalize(np.concatenate(list(encoder.stream(words))))
    piece_vectors = module.body.get_input_embeddings().weight.detach().cpu()
    piece_ids = [encoding.ids for encoding in module.tokenizer.encode_batch_fast(words, add_special_tokens=False)]
    lengths = torch.tensor(list(map(len, piece_ids)))
    flat_ids = torch.tensor(list(chain.from_iterable(piece_ids)))
    sums = F.embedding_bag(flat_ids, piece_vectors, compute_offsets(lengths), mode="sum")
    return normalize((sums - lengths[:, None] * piece_vectors.mean(0)).numpy())


def _compute_rms_norm(rows: np.ndarray) -> float:
    return max(float(np.square(rows).sum(1).mean()) ** 0.5, 1e-6)


def _find_principal_axes(rows: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` orthonormal columns that span the most of `rows`."""
    return scipy.linalg.eigh(rows.T @ rows)[1][:, -max_count:]


def _fit_word_scores(
    word_features: scipy.sparse.csr_array, word_vectors: np.ndarray, probabilities: np.ndarray, score_axes: np.ndarray
) -> np.ndarray:
    """Return the `scores` of each word, for which softmax(word_features @ scores @ score_axes.T) fits `probabilities`.

    They are the sum of a linear function of `word_vectors` and of a free residual. Both have an L2 penalty.
    The rows are weighted so that each class has about the same total, as in the teacher's head.
    """
    row_weights = probabilities @ (1 / (probabilities.sum(0, keepdims=True).T + 1))
    row_weights /= row_weights.mean()
    seen_ids = np.unique(word_features.indices)
    features = word_features[:, seen_ids]
    vector_features = word_features @ word_vectors
    weights = torch.zeros(len(seen_ids) + word_vectors.shape[1], score_axes.shape[1])
    residuals, projection = np.split(weights.numpy(), [len(seen_ids)])  # views, which the optimiser updates

    def compute_loss() -> float:
        logits = (features @ residuals + vector_features @ projection) @ score_axes.T
        log_probabilities = scipy.special.log_softmax(logits, 1)
        errors = (row_weights * (np.exp(log_probabilities) - probabilities)) @ score_axes
        gradient = torch.from_numpy(np.vstack([features.T @ errors, vector_features.T @ errors]))
        weights.grad = gradient + L2_PENALTY * weights
        cross_entropy = -float((row_weights * probabilities * log_probabilities).sum())
        return cross_entropy + L2_PENALTY / 2 * weights.square().sum().item()

    optimizer = torch.optim.LBFGS([weights], max_iter=ITERATION_COUNT, history_size=6, line_search_fn="strong_wolfe")
    optimizer.step(compute_loss)
    scores = word_vectors @ projection
    scores[seen_ids] += residuals
    return scores


def _build_head(
    embeddings: np.ndarray, probabilities: np.ndarray, linear_weights: np.ndarray, logit_norm: float
) -> KernelHead:
    """Return a linear head whose scores have a standard deviation of 1. Its centres are the class means."""
    class_count = probabilities.shape[1]
    arrays = {
        "centres": normalize(probabilities.T @ embeddings),
        "weights": np.zeros((class_count, class_count)),
        "labelled_mask": np.ones(class_count),
        "gamma": KERNEL_DECAY / 2,  # the mean squared distance between centred unit vectors is 2
        "logit_scale": logit_norm / class_count**0.5,  # the regression's, until cross-validation calibrates it
        "linear_weights": linear_weights * class_count**0.5 / _compute_rms_norm(embeddings @ linear_weights),
        "intercepts": np.zeros(class_count),
    }
    return KernelHead(**{name: torch.tensor(array, dtype=torch.float32).contiguous() for name, array in arrays.items()})


def _build_encoder(words: list[str], table: np.ndarray, pattern: str, device: torch.device) -> TrainedEncoder:
    width = table.shape[1]
    derived = {"words": words, "frozen": 0, "buckets": 0, "width": width, "pattern": pattern}
    module = construct_encoder(StaticWords, {"derived": derived | {"max_tokens": DEFAULT_MAX_TOKENS}})
    module.load_state_dict({"table.learnt.weight": F.pad(torch.from_numpy(table), (0, 0, 1, 0))}, strict=False)
    return TrainedEncoder(module.eval(), 1.0, "text", [], device)
