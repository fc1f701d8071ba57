"""Selection of the default text model, from how the candidates' tokenizers split the texts."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from curlrun.encoders.pretrained import translate_load_errors
from curlrun.errors import import_optional_dependency

ENGLISH_MODEL = "intfloat/e5-small-v2"
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
LARGER_MODELS = {
    ENGLISH_MODEL: "intfloat/e5-base-v2",
    MULTILINGUAL_MODEL: "sentence-transformers/paraphrase-multilingual-mpnet-base-v2",
}

MAX_SAMPLE_SIZE = 1000
MAX_CHARACTER_COUNT = 4000  # of each text
# Web and email addresses, digits, punctuation and emoji do not indicate a language.
ADDRESS_PATTERN = r"[[:graph:]]*(://|www\.|@)[[:graph:]]*"
WORD_PATTERN = r"\p{L}[\p{L}\p{M}]*"
# The English tokenizer gives English about 1.05 tokens for each word, and German 2.
MAX_TOKENS_PER_WORD = 1.25
# It gives English about 0.9 times as many tokens as the multilingual tokenizer, and German 1.5 times.
MAX_TOKEN_COUNT_RATIO = 1.2
MIN_EXTRA_TOKEN_COUNT = 2  # one rare word can cause a smaller difference
MAX_UNKNOWN_TOKEN_FRACTION = 0.1
MIN_NON_ENGLISH_FRACTION = 0.35  # of the texts; product names and medical terms cause a smaller fraction


class TextModelSelection(NamedTuple):
    model: str
    notice: str | None  # a sentence for the user, unless `model` is the English one


def select_text_model(texts: Sequence[str] | pl.Series) -> TextModelSelection:
    """Return the multilingual model if at least `MIN_NON_ENGLISH_FRACTION` of `texts` are not English."""
    word_lists = _sample_words(pl.Series(texts, dtype=pl.String))
    if not word_lists:
        return TextModelSelection(ENGLISH_MODEL, None)
    token_counts, unknown_counts = _count_tokens(ENGLISH_MODEL, word_lists)
    has_unknown_script = unknown_counts > MAX_UNKNOWN_TOKEN_FRACTION * token_counts
    is_fragmented = token_counts > MAX_TOKENS_PER_WORD * np.array(list(map(len, word_lists)))
    if (has_unknown_script | is_fragmented).mean() < MIN_NON_ENGLISH_FRACTION:
        return TextModelSelection(ENGLISH_MODEL, None)

    # Both tokenizers fragment English jargon, but only the English one fragments another language.
    multilingual_counts, _ = _count_tokens(MULTILINGUAL_MODEL, word_lists)
    min_counts = np.maximum(MAX_TOKEN_COUNT_RATIO * multilingual_counts, multilingual_counts + MIN_EXTRA_TOKEN_COUNT)
    non_english_fraction = (has_unknown_script | (token_counts >= min_counts)).mean()
    if non_english_fraction < MIN_NON_ENGLISH_FRACTION:
        return TextModelSelection(ENGLISH_MODEL, None)
    notice = f"{non_english_fraction:.0%} of the texts appear not to be English, so the model is {MULTILINGUAL_MODEL}."
    return TextModelSelection(MULTILINGUAL_MODEL, notice)


def _sample_words(texts: pl.Series) -> list[list[str]]:
    """Return the words of each text in a sample that does not depend on row order. Texts with none are omitted."""
    texts = texts.drop_nulls().sort()
    sample = texts.gather_every(1 + len(texts) // (MAX_SAMPLE_SIZE + 1)).str.head(MAX_CHARACTER_COUNT)
    sample = sample.str.replace_all(ADDRESS_PATTERN, " ").str.to_lowercase()
    return [words for words in sample.str.extract_all(WORD_PATTERN).to_list() if words]


def _count_tokens(model: str, word_lists: list[list[str]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of tokens, and of unknown tokens, that the tokenizer of `model` gives each word list."""
    tokenizer = _download_tokenizer(model)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    encodings = tokenizer.encode_batch(list(map(" ".join, word_lists)), add_special_tokens=False)
    unknown_counts = [encoding.tokens.count("[UNK]") for encoding in encodings]
    return np.array(list(map(len, encodings))), np.array(unknown_counts)


@cache  # each download makes a request, even if the file is cached
def _download_tokenizer(model: str) -> Any:
    with translate_load_errors(model):
        return import_optional_dependency("tokenizers", "pretrained").Tokenizer.from_pretrained(model)
