"""Reads the labelled and the unlabelled items of a classifier from an `ItemSource`, and counts each skipped row."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from curlrun.data.label_encoding import NO_ID, Case, encode_names, normalize_names, strip_zero_decimals
from curlrun.data.sources import DirectorySource, ItemSource, SourceOptions, TableSource, normalize_cells, open_source
from curlrun.data.tables import normalize_name
from curlrun.data.tags import detect_separator, parse_tags, reject_tag_lists
from curlrun.errors import CurlrunError, Hint
from curlrun.limits import Limit, check_limit

MISSING_LABEL_PATTERN = re.compile(r"#?N/A|n/a|<?NA>?|NaN|nan|NULL|null|\\N|\?")
MINUS_ONE_PATTERN = re.compile(r"-1(\.0+)?")  # scikit-learn's label for an unlabelled row
SIGNED_SCALE_PATTERN = re.compile(r"[+-]?[01](\.0+)?")
NO_LABEL_REASON = "rows with no label"
LABELLED_REASON = "rows with a label"
SURPLUS_REASON = "rows beyond a random sample of {:,}"


class LabelledItems(NamedTuple):
    items: Any
    labels: np.ndarray | None = None
    groups: np.ndarray | None = None  # an id for each item, if the source has a group column
    missing_labels: Collection[str] = ()  # the values of the label column that mean "no label"
    rows: pl.DataFrame | None = None  # the source's row for each labelled item


def has_labels(path: str, options: SourceOptions) -> bool:
    """Return whether an input has class subdirectories, or a `label` column that is not empty. Arrays count too."""
    source = open_source(path, options)
    if isinstance(source, TableSource) and "label" not in map(normalize_name, source.column_names):
        return False
    source = open_source(path, replace(options, columns={"label": None}))
    return any(batch["label"].count() for batch in _iter_data_rows(source))


def read_labelled_items(
    source: ItemSource,
    case: Case,
    allow_unlabelled: bool,
    missing_labels: Collection[str] | None = None,
    allow_lists: bool = False,
) -> LabelledItems:
    """Return the labelled items. An item without a label is an error unless `allow_unlabelled`.

    `missing_labels` defaults to those of the source's labels that are conventional markers, such as NA. Labels that
    look like lists of tags are an error unless `allow_lists`.
    """
    if isinstance(source, DirectorySource):
        source.reject_split_directories()
    item_counts = count_items_by_label(source, allow_unlabelled)
    if not allow_lists:
        reject_tag_lists(list(filter(None, item_counts)))
    if missing_labels is None:
        missing_labels = infer_missing_labels(item_counts, allow_unlabelled)
    class_sizes = {label: count for label, count in item_counts.items() if label and label not in missing_labels}
    if not any(class_sizes.values()):
        requirement = " Expected a subdirectory for each class." if isinstance(source, DirectorySource) else ""
        raise CurlrunError(f"{source.path} has no labelled item.{requirement}")
    if not allow_unlabelled and sum(class_sizes.values()) < item_counts.total():
        raise _create_missing_label_error(source, item_counts, missing_labels)
    check_limit(Limit.FEW_SHOT_IMAGES if source.kind == "image" else Limit.FEW_SHOT_ITEMS, sum(class_sizes.values()))
    _reject_empty_classes(source, class_sizes, case)

    has_label = pl.col("label").is_in(list(class_sizes))
    batches = (_normalize_labels(normalize_cells(batch)) for batch in source.iter_item_batches())
    rows = pl.concat(_compact_texts(source.filter_rows(batch, has_label, NO_LABEL_REASON)) for batch in batches)
    labels = encode_names(rows["label"], case)
    _warn_about_similar_labels(labels.names)
    label_names = np.array(labels.names)[labels.ids]
    return LabelledItems(get_typed_items(source, rows), label_names, _encode_groups(rows, case), missing_labels, rows)


def read_tagged_items(
    source: ItemSource, case: Case, separator: str | None, missing_labels: Collection[str] | None = None
) -> tuple[LabelledItems, str]:
    """Return the items with a list of tags for each, and `separator`, which by default is detected.

    An empty cell is an item without tags. Rows with one of `missing_labels` are skipped. Without that argument, a
    conventional marker such as NA is an error, since it may mean either.
    """
    if isinstance(source, DirectorySource):
        source.reject_split_directories()
    batches = []
    for batch in source.iter_item_batches():
        is_labelled = ~pl.col("label").is_in(list(missing_labels or ())).fill_null(False)
        batches.append(source.filter_rows(normalize_cells(batch), is_labelled, NO_LABEL_REASON))
        check_limit(Limit.FEW_SHOT_IMAGES if source.kind == "image" else Limit.FEW_SHOT_ITEMS, sum(map(len, batches)))
    if not sum(map(len, batches)):
        raise CurlrunError(f"{source.path} has no labelled item.")
    rows = pl.concat(batches)
    cells = rows["label"].drop_nulls().unique().sort()
    if missing_labels is None and (markers := list(filter(MISSING_LABEL_PATTERN.fullmatch, cells))):
        raise CurlrunError(
            f"{source.path} has labels that conventionally mean no label: {', '.join(markers)}. "
            "For an item without tags, leave the cell empty.",
            Hint("To skip those rows, add {}.", "missing_labels", ",".join(markers)),
            Hint("If they are tags, add {}.", "missing_labels", ""),
        )
    separator = separator or detect_separator(cells)
    tag_lists = parse_tags(rows["label"], separator)
    spellings = pl.Series(list({tag for tags in tag_lists.to_list() for tag in tags}), dtype=pl.String)
    tags = encode_names(spellings, case)
    _warn_about_similar_labels(tags.names)
    tag_lists = tag_lists.list.eval(pl.element().replace(spellings, pl.Series(tags.names, dtype=pl.String)[tags.ids]))
    labels = np.fromiter(tag_lists.to_list(), object)
    return LabelledItems(get_typed_items(source, rows), labels, _encode_groups(rows, case), rows=rows), separator


def _encode_groups(rows: pl.DataFrame, case: Case) -> np.ndarray | None:
    """Return an id for each row, if there is a group column. A row with an empty cell is a group of its own."""
    if "group" not in rows:
        return None
    group_ids = encode_names(rows["group"], case).ids
    return np.where(group_ids == NO_ID, len(rows) + np.arange(len(rows)), group_ids)


def read_unlabelled_items(
    source: ItemSource, max_count: int, seed: int, missing_labels: Collection[str] | None = None
) -> list[Any]:
    """Return a uniform sample of at most `max_count` items, in input order and in bounded memory.

    With `missing_labels`, only rows whose label is empty or one of those are sampled.
    """
    batches = source.iter_item_batches()
    if missing_labels is not None:
        is_unlabelled = has_no_label(missing_labels)
        batches = (source.filter_rows(_normalize_labels(batch), is_unlabelled, LABELLED_REASON) for batch in batches)
    sample = sample_rows(source, (batch.select("item") for batch in batches), max_count, seed)
    return [] if sample is None else list(get_typed_items(source, sample))


def sample_rows(source: ItemSource, batches: Iterable[pl.DataFrame], max_count: int, seed: int) -> pl.DataFrame | None:
    """Return a uniform sample of at most `max_count` rows of `batches`, in order, or None if there is no batch."""
    rng = np.random.default_rng(seed)
    sample = None
    for batch in batches:
        batch = batch.with_columns(priority=pl.Series(rng.random(len(batch))))
        sample = batch if sample is None else pl.concat([sample, batch])
        is_sampled = pl.col("priority").rank("ordinal") <= max_count
        sample = _compact_texts(source.filter_rows(sample, is_sampled, SURPLUS_REASON.format(max_count)))
    return None if sample is None else sample.drop("priority")


def _compact_texts(rows: pl.DataFrame) -> pl.DataFrame:
    """Copy the strings. A filtered column keeps the buffers of the dropped rows alive."""
    return rows.with_columns(pl.col(pl.String) + "")


def get_typed_items(source: ItemSource, rows: pl.DataFrame) -> Any:
    items = source.get_items(rows)
    if source.kind != "image":
        return items
    # As a string, a path without an image suffix would be taken for a text.
    return [Path(item) if isinstance(item, str) else item for item in items]


def _normalize_labels(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(normalize_names(rows["label"]))


def has_no_label(missing_labels: Collection[str]) -> pl.Expr:
    return pl.col("label").is_in(list(missing_labels)).fill_null(True)


def _iter_data_rows(source: ItemSource) -> Iterator[pl.DataFrame]:
    for batch in source.iter_batches():
        yield _normalize_labels(batch.filter(pl.col("skip_reason").is_null()))


def count_items_by_label(source: ItemSource, allow_unlabelled: bool) -> Counter[Any]:
    """Count in one pass that keeps no item. None is the key of an empty label, and a count may be 0."""
    counts = Counter[Any](dict.fromkeys(source.list_subdirectories() if isinstance(source, DirectorySource) else (), 0))
    for batch in _iter_data_rows(source):
        counts.update(dict(batch.group_by("label").agg(pl.col("item").count()).iter_rows()))
        check_limit(Limit.CLASSES, len(counts))
        if not allow_unlabelled:
            check_limit(Limit.FEW_SHOT_ITEMS, counts.total() - counts[None])
    return counts


def infer_missing_labels(item_counts: Counter[Any], allow_unlabelled: bool) -> list[str]:
    """-1 is a class beside other negative numbers, and on the scale -1, 0, 1 if no row has to be unlabelled."""
    labels = sorted(filter(None, item_counts))
    markers = list(filter(MISSING_LABEL_PATTERN.fullmatch, labels))
    minus_ones = list(filter(MINUS_ONE_PATTERN.fullmatch, labels))
    other_labels = set(labels).difference(markers, minus_ones)
    requires_marker = allow_unlabelled and not markers and not item_counts[None] and len(other_labels) > 1
    is_signed_scale = all(map(SIGNED_SCALE_PATTERN.fullmatch, other_labels)) and not requires_marker
    if is_signed_scale or any(re.match(r"-\d", label) for label in other_labels):
        return markers
    return markers + minus_ones


def _create_missing_label_error(
    source: ItemSource, item_counts: Counter[Any], missing_labels: Collection[str]
) -> CurlrunError:
    batches = (batch.drop_nulls("item").filter(has_no_label(missing_labels)) for batch in _iter_data_rows(source))
    first_row = next(filter(len, batches)).head(1)
    example = first_row["name"][0] if "name" in first_row else source.get_items(first_row)[0]
    location = f", such as {example[:80]!r}" if isinstance(example, str) else ""
    missing_count = sum(item_counts[label] for label in {None, *missing_labels})
    message = f"{source.path} has no label for {missing_count:,} of its {item_counts.total():,} items{location}."
    hints = [Hint("Label them; or, to use them as unlabelled items, add {}.", "unlabelled", str(source.path))]
    if missing_labels:
        message += f" These values count as no label: {', '.join(missing_labels)}."
        hints.append(Hint("If they are classes, add {}.", "missing_labels", ""))
    return CurlrunError(message, *hints)


def _warn_about_similar_labels(labels: list[str]) -> None:
    """Labels that differ only by ".0", a final period or character width may be distinct codes, or may be typos."""
    names = pl.Series(labels, dtype=pl.String)
    keys = strip_zero_decimals(names.str.normalize("NFKC")).str.strip_chars_end(".")
    if similar_labels := names.filter(keys.is_duplicated()).head(10).to_list():
        warnings.warn(f"These similar labels are separate classes: {similar_labels}.", stacklevel=3)


def _reject_empty_classes(source: ItemSource, class_sizes: dict[str, int], case: Case) -> None:
    labels = encode_names(pl.Series(list(class_sizes)), case)
    check_limit(Limit.FEW_SHOT_CLASSES, len(labels.names))
    sizes = np.bincount(labels.ids, list(class_sizes.values()))
    if empty_classes := [repr(name) for name, size in zip(labels.names, sizes, strict=True) if not size]:
        skipped_files = "".join(f" Skipped: {count:,} {reason}." for reason, count in source.skipped_counts.items())
        raise CurlrunError(
            f"{source.path} has no readable {source.kind} of these classes: {', '.join(empty_classes[:10])}. "
            f"Add items to them, or remove them.{skipped_files}"
        )
