"""Word tokenisation: from texts to word types and token ids."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from curlrun.arrays import iter_slices
from curlrun.data.cache import get_or_build_cache_entry
from curlrun.data.items import Texts, Tokens

# A run of letters and digits, or any other single character. Unspaced scripts are split into characters.
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
PATTERN = rf"[\w--[{UNSPACED_SCRIPTS}]]+|\S"
SPACED_PATTERN = r"\w+|\S"
MIN_CACHED_TEXT_COUNT = 200_000  # fewer texts are tokenised too quickly to benefit from a cache
CHUNK_SIZE = 200_000


@dataclass(frozen=True)
class Words:
    types: pl.Series  # each distinct word once
    tokens: Tokens  # indices into `types`

    def count_types(self, indices: np.ndarray) -> np.ndarray:
        """Return how often each type occurs in the texts at `indices`."""
        counts = np.zeros(len(self.types), np.int64)
        for chunk in iter_slices(len(indices), CHUNK_SIZE):
            counts += np.bincount(self.tokens.gather_tokens(indices[chunk])[0], minlength=len(counts))
        return counts


def select_word_pattern(texts: pl.Series) -> str:
    """Return `SPACED_PATTERN` if the texts in unspaced scripts are already segmented by spaces, else `PATTERN`."""
    character_count = int(texts.str.count_matches(f"[{UNSPACED_SCRIPTS}]").sum())
    space_count = texts.str.count_matches(rf"[{UNSPACED_SCRIPTS}] +\b").sum()
    return SPACED_PATTERN if space_count > 0.15 * character_count else PATTERN


def split_words(items: Texts, pattern: str = PATTERN) -> Words:
    """Lower-case the texts and split them into the matches of `pattern`."""
    if len(items) < MIN_CACHED_TEXT_COUNT:
        return _tokenize_texts(items.texts, pattern)

    def write_cache(directory: Path) -> None:
        words = _tokenize_texts(items.texts, pattern)
        words.types.to_frame().write_ipc(directory / "types.arrow")
        words.tokens.save_arrays(directory)

    directory = get_or_build_cache_entry("words", (items.fingerprint, pattern), write_cache)
    return Words(pl.read_ipc(directory / "types.arrow").to_series(), Tokens.from_directory(directory))


def query_words(texts: pl.Series, pattern: str) -> pl.LazyFrame:
    """Return a query for one column, which lists the matches of `pattern` in each normalised, lower-cased text."""
    non_ascii_rows = (texts.str.len_bytes() > texts.str.len_chars()).arg_true()  # normalisation is slow, even of ASCII
    normalised_texts = texts.clone().scatter(non_ascii_rows, texts.gather(non_ascii_rows).str.normalize("NFKC"))
    return normalised_texts.to_frame().lazy().select(pl.first().str.to_lowercase().str.extract_all(pattern))


def _tokenize_texts(texts: pl.Series, pattern: str) -> Words:
    id_by_word: dict[str, int] = {}
    flat = [np.empty(0, np.int32)]
    lengths = [np.empty(0, np.int64)]
    for rows in iter_slices(len(texts), CHUNK_SIZE):
        query = query_words(texts[rows], pattern)
        word_lists = query.collect(engine="streaming").to_series()  # the streaming engine uses every core
        words = word_lists.explode().drop_nulls()
        chunk_types = words.unique(maintain_order=True)
        type_ids = np.array([id_by_word.setdefault(word, len(id_by_word)) for word in chunk_types], np.int32)
        flat.append(type_ids[words.cast(pl.Enum(chunk_types)).to_physical().to_numpy()])
        lengths.append(word_lists.list.len().to_numpy().astype(np.int64))
    return Words(
        pl.Series("word", list(id_by_word), pl.String),
        Tokens.from_lengths(np.concatenate(flat), np.concatenate(lengths)),
    )
