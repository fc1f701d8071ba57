"""The inputs of encoders. Each kind is stored in one array, so that a batch is an array of indices."""

import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import numpy as np
import polars as pl
import torch
import xxhash
from torch import Tensor

from curlrun.arrays import compute_offsets
from curlrun.groups import NO_ITEM, concatenate_ranges

Kind = Literal["image", "vector", "text"]
LOST_TOKEN_WARNING_FRACTION = 0.2


class Items(ABC):
    """A data set's items of one kind. `shape` is that of one item."""

    kind: Kind
    shape: tuple[int, ...] = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _iter_bytes(self) -> Iterator[bytes]: ...

    @cached_property
    def keys(self) -> np.ndarray:
        """A 64-bit hash of each item's content."""
        return np.fromiter(map(xxhash.xxh3_64_intdigest, self._iter_bytes()), np.uint64, len(self))

    @cached_property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.keys.tobytes())


class Arrays(Items):
    """Images as uint8 (n, height, width, 3), or vectors as (n, features). `array` may be memory-mapped."""

    def __init__(self, array: np.ndarray, precision: type = np.float32) -> None:
        self.array = array
        self.precision = precision  # the dtype of fetched vectors
        self.kind = "image" if array.ndim == 4 else "vector"
        self.shape = array.shape[1:]

    def __len__(self) -> int:
        return len(self.array)

    def _iter_bytes(self) -> Iterator[bytes]:
        return (row.tobytes() for row in np.asarray(self.array))  # an ndarray view iterates faster than a memmap

    def fetch_batch(self, index: np.ndarray) -> tuple[Tensor, ...]:
        rows = self.array[replace_padding_indices(index)]
        return (torch.from_numpy(rows if self.kind == "image" else rows.astype(self.precision, copy=False)),)


class Texts(Items):
    """Sentences or short texts. Each encoder converts them to `Tokens` with its tokeniser."""

    kind = "text"

    def __init__(self, texts: pl.Series) -> None:
        self.texts = texts

    def __len__(self) -> int:
        return len(self.texts)

    def _iter_bytes(self) -> Iterator[bytes]:
        return (text.encode() for text in self.texts)


@dataclass(frozen=True)
class Tokens:
    """Texts as one flat array of token ids: text i is `flat[starts[i]:][:lengths[i]]`."""

    flat: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    id_map: np.ndarray | None = None  # maps the corpus's token ids to an encoder's
    original_lengths: np.ndarray | None = None  # the length of each text before truncation
    unknown_ids: np.ndarray | None = None  # the ids that represent out-of-vocabulary tokens

    @classmethod
    def from_lengths(cls, flat: np.ndarray, lengths: np.ndarray) -> Self:
        return cls(flat, compute_offsets(lengths), lengths)

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        return cls.from_lengths(np.load(directory / "flat.npy", mmap_mode="r"), np.load(directory / "lengths.npy"))

    def save_arrays(self, directory: Path) -> None:
        np.save(directory / "flat.npy", self.flat)
        np.save(directory / "lengths.npy", self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def select_texts(self, index: np.ndarray) -> Self:
        """Return the texts at `index`, contiguous in `flat`."""
        is_identity = self.lengths.sum() == len(self.flat) and np.array_equal(index, np.arange(len(self)))
        flat = self.flat if is_identity else self.flat[concatenate_ranges(self.starts[index], self.lengths[index])]
        return replace(self.from_lengths(flat, self.lengths[index]), id_map=self.id_map)

    def gather_tokens(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated token ids of the texts at `index`, and their lengths. `NO_ITEM` has length 0."""
        lengths = np.where(index == NO_ITEM, 0, self.lengths[index]).astype(np.int64)
        tokens = self.flat[concatenate_ranges(self.starts[index], lengths)]
        return (tokens if self.id_map is None else self.id_map[tokens]).astype(np.int64), lengths

    def count_unknown_tokens(self) -> np.ndarray:
        """Return the number of out-of-vocabulary tokens in each text."""
        counts = np.zeros(len(self), np.int64)
        if self.unknown_ids is None:
            return counts
        for index in np.array_split(np.arange(len(self)), 1 + len(self) // 2**16):
            tokens, lengths = self.gather_tokens(index)
            text_indices = np.repeat(np.arange(len(index)), lengths)
            counts[index] = np.bincount(text_indices[np.isin(tokens, self.unknown_ids)], minlength=len(index))
        return counts

    def compute_statistics(self) -> Counter[str]:
        """Count the texts and tokens, and those that are truncated or out of vocabulary. The keys are stored."""
        original_lengths = self.lengths if self.original_lengths is None else self.original_lengths
        return Counter(
            texts=len(self),
            cut_texts=int((original_lengths > self.lengths).sum()),
            tokens=int(original_lengths.sum()),
            cut_tokens=int((original_lengths - self.lengths).sum()),
            unknown_tokens=int(self.count_unknown_tokens().sum()),
        )

    def fetch_batch(self, index: np.ndarray) -> tuple[Tensor, ...]:
        return tuple(map(torch.from_numpy, self.gather_tokens(index)))


class WordIds:
    """Single words as inputs: the index of a word is its id."""

    def fetch_batch(self, index: np.ndarray) -> tuple[Tensor, ...]:
        return (torch.from_numpy(index),)


Inputs = Arrays | Tokens


def replace_padding_indices(index: np.ndarray) -> np.ndarray:
    """Replace each `NO_ITEM` by another index of the batch, so that BatchNorm receives only real data."""
    is_padding = index == NO_ITEM
    return np.where(is_padding, np.resize(index[~is_padding], len(index)), index) if is_padding.any() else index


def format_token_statistics(statistics: Mapping[str, int]) -> str:
    """Format the token statistics of `Tokens` as sentences."""
    truncated_fraction, unknown_fraction = _compute_lost_fractions(statistics)
    sentences = [f"{unknown_fraction:.1%} of the tokens read are unknown to the encoder."]
    if truncated_count := statistics["cut_texts"]:
        subject = "1 text is" if truncated_count == 1 else f"{truncated_count:,} texts are"
        sentences.insert(0, f"{subject} truncated, which drops {truncated_fraction:.1%} of all tokens.")
    if truncated_fraction > LOST_TOKEN_WARNING_FRACTION:
        sentences.append("Warning: much of the text is dropped; increase the encoder's max_tokens.")
    if unknown_fraction > LOST_TOKEN_WARNING_FRACTION:
        sentences.append("Warning: many tokens are unknown; check that the encoder supports this language.")
    return " ".join(sentences)


def warn_about_lost_tokens(statistics: Counter[str]) -> None:
    """Issue a `UserWarning` if many tokens are truncated or unknown, or if most texts are truncated."""
    has_lost_tokens = max(_compute_lost_fractions(statistics)) > LOST_TOKEN_WARNING_FRACTION
    if has_lost_tokens or 2 * statistics["cut_texts"] > statistics["texts"]:
        warnings.warn(
            f"The encoder reads only part of these texts. {format_token_statistics(statistics)}", stacklevel=3
        )


def _compute_lost_fractions(statistics: Mapping[str, int]) -> tuple[float, float]:
    """Return the truncated fraction of all tokens, and the unknown fraction of the remaining ones."""
    truncated_fraction = statistics["cut_tokens"] / max(statistics["tokens"], 1)
    unknown_fraction = statistics["unknown_tokens"] / max(statistics["tokens"] - statistics["cut_tokens"], 1)
    return truncated_fraction, unknown_fraction
