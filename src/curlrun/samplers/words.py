"""Context windows for word2vec, created on demand from the flat array of tokens."""

import math
from dataclasses import dataclass

import numpy as np

from curlrun.data.items import Tokens, WordIds
from curlrun.errors import CurlrunError, Hint
from curlrun.groups import concatenate_ranges
from curlrun.samplers.base import Batch, Batches, Sampler, SamplerContext

CHUNK_TOKEN_COUNT = 256  # consecutive tokens that are shuffled as a unit
NOISE_EXPONENT = 0.75


@dataclass
class Words(Sampler):
    """Blocks of consecutive words, after frequent words have been subsampled.

    A batch's index holds word ids, with shape (blocks, words per block). Its target has five values for each word:
    the id; the number of words of its text to the left and to the right, up to `window`; the weight that makes the
    batch's words a sample of the noise distribution, proportional to count^¾; and a radius, uniform up to `window`.
    """

    draws = "words"

    words: int  # the vocabulary size
    window: int
    subsample: float

    def sample(self, request: SamplerContext) -> tuple[Batches, str]:
        assert isinstance(request.inputs, Tokens)
        tokens = request.inputs.select_texts(request.data.train.index)
        batches = self.create_batches(tokens, request.width, request.size, request.seed)
        return batches, f"nothing but which words stand within {self.window} of each other"

    def create_batches(self, tokens: Tokens, words_per_block: int, batch_size: int, seed: int) -> Batches:
        assert tokens.id_map is not None
        word_id_by_type = tokens.id_map
        type_ids = np.asarray(tokens.flat)
        chunks = np.array_split(type_ids, 1 + len(type_ids) // 2**22)
        type_counts = sum(np.bincount(chunk, minlength=len(word_id_by_type)) for chunk in chunks)
        counts = np.bincount(word_id_by_type, type_counts, self.words) * (np.arange(self.words) > 0)
        threshold = self.subsample * counts.sum() / counts.clip(1)
        keep_rates = ((np.sqrt(threshold) + threshold).clip(max=1) if self.subsample else 1) * (counts > 0)
        expected_token_count = float(keep_rates @ counts)
        if expected_token_count < 2 * words_per_block:
            raise CurlrunError(
                f"The text is too short: {expected_token_count:.0f} words remain after rare words are dropped and "
                f"frequent ones subsampled; at least {2 * words_per_block} are required.",
                Hint("Lower {}.", "min_count"),
                Hint("Or set {}.", "subsample", 0),
            )
        noise_weights = counts**NOISE_EXPONENT / (keep_rates * counts).clip(1e-9)

        def draw_batch(chunk_indices: np.ndarray, rng: np.random.Generator) -> Batch:
            starts = np.sort(chunk_indices) * CHUNK_TOKEN_COUNT
            positions = concatenate_ranges(starts, np.minimum(CHUNK_TOKEN_COUNT, len(type_ids) - starts))
            word_ids = word_id_by_type[type_ids[positions]]
            target = np.zeros((batches.rows * words_per_block, 5), np.float32)
            selection = np.flatnonzero(rng.random(len(word_ids)) < keep_rates[word_ids])[: len(target)]
            word_ids = word_ids[selection]
            positions = positions[selection]
            # A context ends at the boundary of a text or of a chunk.
            segment_ids = np.searchsorted(tokens.starts[1:], positions, "right") + positions // CHUNK_TOKEN_COUNT
            left, right = _count_neighbours(segment_ids, self.window)
            weights = noise_weights[word_ids]
            weights *= len(target) / max(weights.sum(), 1e-9)
            radii = rng.integers(1, self.window + 1, len(word_ids))
            np.stack([word_ids, left, right, weights, radii], 1, out=target[: len(word_ids)])
            blocks = target.reshape(batches.rows, words_per_block, 5)
            return Batch(blocks[..., 0].astype(np.int64), blocks)

        chunk_count = math.ceil(len(type_ids) / CHUNK_TOKEN_COUNT)
        batches = Batches(chunk_count, words_per_block, draw_batch, batch_size, seed, WordIds())
        batches.rows = max(2, min(batch_size, int(expected_token_count)) // words_per_block)
        chunks_per_batch = round(batches.rows * words_per_block / (expected_token_count / chunk_count))
        batches.taken = min(chunk_count, max(1, chunks_per_batch))
        return batches


def _count_neighbours(segment_ids: np.ndarray, max_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return how many entries of the same segment precede and follow each entry, up to `max_count`."""
    indices = np.arange(len(segment_ids))
    first = np.maximum.accumulate(indices * (np.diff(segment_ids, prepend=-1) != 0))
    last = np.minimum.accumulate(np.where(np.diff(segment_ids, append=-1) != 0, indices, len(indices))[::-1])[::-1]
    return np.minimum(indices - first, max_count), np.minimum(last - indices, max_count)
