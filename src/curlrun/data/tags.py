"""The labels of multi-label classification: parsing, formatting and detecting lists of tags."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import polars as pl

from curlrun.data.label_encoding import normalize_names
from curlrun.errors import CurlrunError, Hint

SEPARATORS = (";", "|", ",")  # in the order of detection
QUOTED_TAG_PATTERN = re.compile(r"'([^']*)'|\"([^\"]*)\"")
PRINTED_LIST_PATTERN = re.compile(rf"\[(?:(?:{QUOTED_TAG_PATTERN.pattern}),?\s*)+\]")  # as Python and NumPy print one


class TagFormat(NamedTuple):
    """The form in which a classifier was given its tags, and in which it returns them."""

    separator: str = SEPARATORS[0]
    is_indicator: bool = False  # a matrix of 0 and 1, as opposed to lists


def detect_separator(cells: Iterable[str | None]) -> str:
    """Return the first of `SEPARATORS` that occurs in a cell, other than in a bracketed list."""
    plain_cells = [cell for cell in cells if cell and _parse_bracketed_list(cell) is None]
    return next((sign for sign in SEPARATORS if any(sign in cell for cell in plain_cells)), SEPARATORS[0])


def parse_tags(cells: pl.Series, separator: str) -> pl.Series:
    """Return a list of distinct, normalised tags for each cell: a bracketed list, or tags between `separator`."""
    tag_lists = pl.Series([_split_cell(cell or "", separator) for cell in cells], dtype=pl.List(pl.String))
    return tag_lists.list.eval(normalize_names(pl.element()).drop_nulls().unique(maintain_order=True))


def format_tags(tag_lists: Iterable[Sequence[Any]], separator: str) -> pl.Series:
    """Return the cells that `parse_tags` reads back. A row that `separator` would make ambiguous is a JSON list."""
    return pl.Series([_format_cell(list(map(str, tags)), separator) for tags in tag_lists], dtype=pl.String)


def reject_tag_lists(labels: Collection[str]) -> None:
    """Raise `CurlrunError` if the distinct `labels` look like lists of tags, each of which would become a class."""
    examples = [label for label in labels if _parse_bracketed_list(label)]
    for separator in SEPARATORS:
        examples = examples or _find_joined_tags(labels, separator)
    if examples:
        raise CurlrunError(
            f"Labels such as {min(examples)[:80]!r} look like lists of tags. Each combination would be one class.",
            Hint("If an item can have several tags, add {}.", "multi_label", True),
            Hint("If these are class names, add {}.", "multi_label", False),
        )


def _find_joined_tags(labels: Collection[str], separator: str) -> list[str]:
    """Return the labels with `separator`, if in most of them a part also occurs in another label.

    Commas are common in class names, so with a comma every part must occur in another label.
    """
    parts = {label: {part.strip() for part in label.split(separator)} - {""} for label in labels}
    part_counts = Counter(part for label_parts in parts.values() for part in label_parts)
    compound_labels = [label for label in labels if len(parts[label]) > 1]
    quantifier = all if separator == "," else any
    matches = [label for label in compound_labels if quantifier(part_counts[part] > 1 for part in parts[label])]
    return matches if 2 * len(matches) > len(compound_labels) else []


def _format_cell(tags: list[str], separator: str) -> str:
    cell = separator.join(tags)
    return cell if not tags or _split_cell(cell, separator) == tags else json.dumps(tags, ensure_ascii=False)


def _split_cell(cell: str, separator: str) -> list[str]:
    tags = _parse_bracketed_list(cell)
    return cell.split(separator) if tags is None else tags


def _parse_bracketed_list(cell: str) -> list[str] | None:
    """Return the elements of a flat JSON list or of a printed list of strings, and None for any other cell."""
    if not cell.startswith("["):
        return None
    with suppress(ValueError, RecursionError):
        values = json.loads(cell, parse_int=str, parse_float=str)
        if all(isinstance(value, str | None) for value in values):
            return list(filter(None, values))
    return list(map("".join, QUOTED_TAG_PATTERN.findall(cell))) if PRINTED_LIST_PATTERN.fullmatch(cell) else None
