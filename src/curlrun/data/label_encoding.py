"""Normalisation of group and label names, and their encoding as integer ids."""

from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl
import xxhash

from curlrun.errors import CurlrunError, Hint

Case = Literal["auto", "merge", "keep"]  # for names that differ only in letter case; "auto" rejects them
Decimals = Literal["keep", "merge"]  # for names such as 7 and 7.0
NO_ID = -1


class EncodedNames(NamedTuple):
    names: list[str]
    ids: np.ndarray  # each row's index into `names`, or NO_ID
    keys: np.ndarray  # a hash of each name


def convert_to_names(values: Any) -> pl.Series:
    """Return `values` of any type as strings, with null for a missing value."""
    if isinstance(values, np.ndarray) and values.dtype != object:
        unique_values, inverse = np.unique(values, return_inverse=True)  # strings take far more memory than numbers
        return pl.Series(map(_format_name, unique_values), dtype=pl.String).gather(inverse.ravel())
    values = values.tolist() if hasattr(values, "tolist") else values
    values = (int(value) if isinstance(value, float) and value.is_integer() else value for value in values)  # 7.0 == 7
    return pl.Series(map(_format_name, values), dtype=pl.String)


def encode_names(names: pl.Series, case: Case) -> EncodedNames:
    """Assign ids to `names` in sorted order. Differences in whitespace are ignored.

    7.0 has the key of 7, so that a split does not depend on a column's type, unless both spellings occur.
    """
    raw = names.drop_nulls().unique()
    normalized = normalize_names(raw)
    keys = normalized if case == "keep" else normalized.str.to_uppercase().str.to_lowercase()
    spellings = pl.DataFrame({"raw": raw, "name": normalized, "key": keys}).drop_nulls()
    integer_key = strip_zero_decimals(spellings["key"]).rename("integer_key")
    has_one_spelling = pl.col("key").n_unique().over("integer_key") == 1
    spellings = spellings.with_columns(integer_key).with_columns(
        key=pl.when(has_one_spelling).then("integer_key").otherwise("key")
    )
    classes = spellings.group_by("key").agg(first=pl.col("name").min(), last=pl.col("name").max()).sort("key")
    if case == "auto" and len(conflicts := classes.filter(pl.col("first") != pl.col("last"))):
        raise CurlrunError(
            f"{len(conflicts)} group or label names occur in more than one letter case, such as "
            f"{conflicts['first'][0]!r} and {conflicts['last'][0]!r}.",
            Hint("Add {} if those are the same.", "case", "merge"),
            Hint("Add {} if they differ.", "case", "keep"),
        )
    ranks = spellings["key"].rank("dense").cast(pl.Int64) - 1
    ids = names.replace_strict(spellings["raw"], ranks, default=NO_ID, return_dtype=pl.Int64).fill_null(NO_ID)
    hashes = np.fromiter((xxhash.xxh3_64_intdigest(key.encode()) for key in classes["key"]), np.uint64)
    return EncodedNames(classes["first"].to_list(), ids.to_numpy(), hashes)


def normalize_names[Names: (pl.Series, pl.Expr)](names: Names) -> Names:
    """Convert `names` to NFC with single spaces, and an empty name to null."""
    return names.str.normalize("NFC").str.replace_all(r"\s+", " ").str.strip_chars().replace("", None)


def strip_zero_decimals(names: pl.Series) -> pl.Series:
    """Convert 7.0 and 7.00 to 7."""
    return names.str.replace(r"^\s*(-?\d+)\.0+\s*$", "${1}")


def is_missing_value(value: Any) -> bool:
    """Return whether the scalar `value` is None, NaN or pandas's NA, which cannot be compared."""
    return value is None or str(value) == "<NA>" or (not isinstance(value, np.ndarray) and value != value)


def _format_name(value: Any) -> str | None:
    if is_missing_value(value):
        return None
    return (value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)) or None
