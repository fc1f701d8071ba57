"""The classes that a user names besides the labels: reading them, and detecting misspelt ones."""

import difflib
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import polars as pl

from curlrun.data.label_encoding import normalize_names
from curlrun.data.paths import require_existing_path
from curlrun.data.sources import TEXT_SUFFIXES
from curlrun.data.tables import TABLE_READERS, TableQuery, normalize_name, open_table
from curlrun.data.text_files import get_content_suffix, read_text
from curlrun.errors import CurlrunError, ParameterError

MIN_MISSPELLING_SIMILARITY = 0.8


def read_class_descriptions(value: str, encoding: str | None = None) -> dict[str, str | None]:
    """Return the description of each class, or None if it has none.

    `value` is a comma-separated list of names, a text file with a name on each line, or a table with the columns
    `label` (or `name`) and, optionally, `description`.
    """
    suffix = get_content_suffix(Path(value))
    if suffix in TABLE_READERS:
        labels, descriptions = _read_description_table(require_existing_path(value, "names"), encoding)
    else:
        is_file = suffix in TEXT_SUFFIXES or ("," not in value and Path(value).expanduser().is_file())
        names = read_text(require_existing_path(value, "names"), encoding).splitlines() if is_file else value.split(",")
        labels = pl.Series(names, dtype=pl.String)
        descriptions = labels.clear(len(labels))
    rows = pl.DataFrame({"label": normalize_names(labels), "description": normalize_names(descriptions)})
    if len(orphans := rows.filter(pl.col("label").is_null())["description"].drop_nulls()):
        raise ParameterError("names", value, f"has no label for the description {orphans[0][:80]!r}.")
    rows = rows.drop_nulls("label")
    if rows.is_empty():
        raise ParameterError("names", value, "names no class.")
    label, count = Counter(rows["label"]).most_common(1)[0]
    if count > 1:
        raise ParameterError("names", value, f"lists the class {label!r} {count} times.")
    return dict(rows.iter_rows())


def _read_description_table(path: Path, encoding: str | None) -> tuple[pl.Series, pl.Series]:
    try:
        columns = {"item": "label"}
        header = open_table(TableQuery(path, columns, encoding)).column_names
    except CurlrunError as error:
        columns = {"item": "name"}
        try:
            header = open_table(TableQuery(path, columns, encoding)).column_names
        except CurlrunError:
            raise error from None
    if len(header) > 1:
        columns["description"] = "description"
    empty_rows = pl.DataFrame(schema=dict.fromkeys(["skip_reason", "item", "description"], pl.String))
    rows = pl.concat([empty_rows, *open_table(TableQuery(path, columns, encoding)).batches], how="diagonal")
    rows = rows.filter(pl.col("skip_reason") == "")
    return rows["item"], rows["description"]


def reject_misspelt_classes(names: Collection[Any], labels: Collection[Any]) -> None:
    """Raise `CurlrunError` if one of `names` is not in `labels`, but resembles a label that `names` lacks."""
    unnamed_labels = {normalize_name(str(label)): label for label in labels if label not in names}
    for name in names:
        if name in labels:
            continue
        matches = difflib.get_close_matches(normalize_name(str(name)), unnamed_labels, 1, MIN_MISSPELLING_SIMILARITY)
        if matches:
            raise CurlrunError(
                f"The named class {name!r} has no labelled item, but the label {unnamed_labels[matches[0]]!r} has. "
                "Correct the spelling; or, if they are different classes, name both."
            )
