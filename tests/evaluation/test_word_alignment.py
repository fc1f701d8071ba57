"""The precision at 1 of the alignment of two word spaces."""

import numpy as np
import pytest

from curlrun import CurlrunError, WordSpace

WORDS = [f"word{index}" for index in range(200)]
PAIRS = [(word, word) for word in WORDS]


def generate_vectors(dim, seed=0):
    return np.random.default_rng(seed).normal(size=(len(WORDS), dim))


def test_alignment_precision_counts_wrong_and_unknown_words():
    vectors = generate_vectors(16)
    rotation = np.linalg.qr(generate_vectors(16, seed=1)[:16])[0]
    source = WordSpace(WORDS, vectors @ rotation)
    pairs = [*PAIRS[:90], *((word, "word199") for word in WORDS[90:100]), *((f"new{n}", "word0") for n in range(25))]
    assert source.score_alignment(WordSpace(WORDS, vectors), iter(pairs)) == (0.9, 0.8)


def test_alignment_precision_accepts_any_counterpart():
    space = WordSpace(WORDS, generate_vectors(16))
    assert space.score_alignment(space, [("WORD0", "word1"), *PAIRS, *PAIRS]) == (1.0, 1.0)


def test_alignment_precision_is_chance_for_noise_that_rotation_can_memorise():
    source = WordSpace(WORDS, generate_vectors(200))
    target = WordSpace(WORDS, generate_vectors(200, seed=1))
    assert target.nearest(source.aligned_to(target, PAIRS)["word7"], 1)[0][0] == "word7"
    precision, _ = source.score_alignment(target, PAIRS * 2)
    assert precision <= 4 / len(WORDS)


@pytest.mark.parametrize(("target_dim", "pair_count", "message"), [(8, 4, "at least 5"), (9, 50, "dimensions 8 and 9")])
def test_alignment_precision_rejects_invalid_input(target_dim, pair_count, message):
    source = WordSpace(WORDS, generate_vectors(8))
    with pytest.raises(CurlrunError, match=message):
        source.score_alignment(WordSpace(WORDS, generate_vectors(target_dim)), PAIRS[:pair_count])
