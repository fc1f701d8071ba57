"""The tables of `curlrun suggest`: the rows of an input to label next, or its probably mislabelled rows."""

import logging
import os
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import polars as pl

from curlrun.data.images import UnreadableImagesError
from curlrun.data.label_encoding import normalize_names
from curlrun.data.labelled import get_typed_items, has_no_label, sample_rows
from curlrun.data.sources import ArraySource, DirectorySource, ItemSource, SourceOptions, TableSource, open_source
from curlrun.data.tables import format_column, normalize_name
from curlrun.errors import CurlrunError
from curlrun.few_shot.suggestion import load_frozen_encoder, select_items
from curlrun.inference.classifier import FittedClassifier
from curlrun.inference.scoring import UNREADABLE_REASON
from curlrun.inference.streaming import report_image_errors, write_table
from curlrun.limits import Limit, check_limit

logger = logging.getLogger(__name__)

LABELLED_REASON = "rows that are labelled already, and their duplicates"
DUPLICATE_REASON = "duplicates of an earlier row"


def open_pool(path: str, options: SourceOptions, label: str | None) -> ItemSource:
    """Open an input, with the labels of a table that has the column `label`, or of an array if `label` is given."""
    source = open_source(path, options)
    has_labels = isinstance(source, ArraySource) and label is not None
    if isinstance(source, TableSource) and source.item_column:
        has_labels = normalize_name(label or "label") in map(normalize_name, source.column_names)
    return open_source(path, replace(options, columns={"label": label})) if has_labels else source


def select_rows(
    source: ItemSource,
    missing_labels: Collection[str],
    count: int,
    classifier: FittedClassifier | None,
    *,
    pool_size: int,
    model: str | None,
    device: str,
    seed: int,
) -> tuple[pl.DataFrame, int]:
    """Return the rows to label next, and the number of candidates. All other rows are in `source.skipped_counts`."""
    rows = _read_pool(source, missing_labels, pool_size, seed)
    if rows["is_labelled"].all():
        return rows.clear(), 0
    logger.info(f"Selecting from {len(rows):,} {source.kind}s.")
    while True:
        raw_items = get_typed_items(source, rows)
        try:
            encoder = classifier.encoder if classifier else load_frozen_encoder(model, raw_items, device)
            selection = select_items(encoder, raw_items, rows["is_labelled"].to_numpy(), count, classifier, seed)
            break
        except UnreadableImagesError as error:
            report_image_errors(list(error.messages.values()), len(rows))
            rows = source.filter_rows(rows, ~pl.int_range(pl.len()).is_in(list(error.messages)), UNREADABLE_REASON)
    skipped_counts = {LABELLED_REASON: selection.labelled_count, DUPLICATE_REASON: selection.duplicate_count}
    source.skipped_counts += Counter(skipped_counts)
    return rows[selection.indices], len(rows) - sum(skipped_counts.values())


def _read_pool(source: ItemSource, missing_labels: Collection[str], pool_size: int, seed: int) -> pl.DataFrame:
    """Return a sample of the rows without a label, and all rows with one, which have `is_labelled`."""
    frames: list[pl.DataFrame] = []

    def iter_unlabelled_batches() -> Iterator[pl.DataFrame]:
        for batch in source.iter_item_batches():
            labels = normalize_names(batch["label"]) if source.options.columns else pl.lit(None, pl.String)
            batch = batch.with_columns(label=labels).with_columns(is_labelled=~has_no_label(missing_labels))
            frames.append(batch.filter("is_labelled"))
            check_limit(Limit.FEW_SHOT_ITEMS, sum(map(len, frames)))
            yield batch.filter(~pl.col("is_labelled"))

    sample = sample_rows(source, iter_unlabelled_batches(), pool_size, seed)
    if sample is None or not len(rows := pl.concat([sample, *frames])):
        raise CurlrunError(f"{source.path} has no item.")
    has_image_bytes = rows["item"].dtype == pl.Struct and sample["item"].struct.field("bytes").count()
    if has_image_bytes and source.options.cell_format != "native":
        raise CurlrunError(f"{source.path} contains its images, so the output must be a .parquet file.")
    return rows


def write_rows(source: ItemSource, rows: pl.DataFrame, added_columns: dict[str, pl.Expr], output_path: Path) -> None:
    """Write `added_columns`, and then the input's cells but the label. An image file is named by its absolute path."""
    cell_format = source.options.cell_format
    names = dict(enumerate(source.column_names))
    if isinstance(source, TableSource) and "label" in source.options.columns:
        del names[_find_column_index(source, source.query.columns["label"])]
    if isinstance(source, DirectorySource) and source.kind == "text":
        names[1] = "text"
        rows = rows.with_columns(format_column(pl.col("item"), pl.String(), cell_format).alias("1"))
    raw_items = get_typed_items(source, rows)
    if len(rows) and all(isinstance(item, Path) for item in raw_items):
        paths = pl.Series([os.fspath(path.absolute()).encode(errors="backslashreplace").decode() for path in raw_items])
        index = _find_column_index(source, source.item_column) if isinstance(source, TableSource) else 0
        rows = rows.with_columns(format_column(pl.lit(paths), pl.String(), cell_format).alias(str(index)))
    # The added columns are renamed, since the writers take a name of digits for an input column.
    columns = (column.alias(f"added_{name}") for name, column in added_columns.items())
    write_table([rows.select(*columns, *map(str, names))], list(added_columns), list(names.values()), output_path)


def _find_column_index(source: TableSource, name: str | None) -> int:
    """Return the index of the column `name`. A text file with an item on each line has one column, without a name."""
    names = list(source.column_names)
    if name is None or name in names:
        return 0 if name is None else names.index(name)
    return list(map(normalize_name, names)).index(normalize_name(name))
