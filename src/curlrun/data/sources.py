"""Opens any input file, directory or pattern as an `ItemSource`. Every command reads its items through this module."""

import itertools
import os
import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl

from curlrun.data.array_files import ARRAY_SUFFIXES, list_row_tables, read_array, read_row_names
from curlrun.data.cache import get_or_build_cache_entry, hash_file_metadata
from curlrun.data.conversion import KIND_SAMPLE_SIZE, infer_item_kind, validate_vectors
from curlrun.data.dataset import ExclusionReason
from curlrun.data.images import IMAGE_SUFFIXES, PILLOW_SUFFIXES, URL_PATTERN, SixteenBitScaling
from curlrun.data.items import Kind
from curlrun.data.joined_columns import get_role_columns, join_item_columns, join_tag_columns, split_role
from curlrun.data.label_encoding import normalize_names
from curlrun.data.paths import HIDDEN_PREFIXES, SPLIT_NAME_PATTERN, expand_pattern, find_files, require_existing_path
from curlrun.data.tables import (
    BATCH_ROW_COUNT,
    IMAGE_BATCH_ROW_COUNT,
    IMAGE_DTYPE,
    PARQUET_SUFFIXES,
    TABLE_READERS,
    CellFormat,
    Table,
    TableQuery,
    create_table,
    format_column,
    is_delimited_table,
    open_table,
)
from curlrun.data.text_files import get_content_suffix, open_text, read_text
from curlrun.errors import CurlrunError, Hint, ParameterError
from curlrun.limits import Limit, check_limit

TEXT_SUFFIXES = (".txt", ".text", ".md")
ITEM_FILE_SUFFIXES = {"text": TEXT_SUFFIXES, "image": IMAGE_SUFFIXES, "auto": IMAGE_SUFFIXES + TEXT_SUFFIXES}
ARRAY_NDIM_CHOICES: dict[str, list[set[int]]] = {"vector": [{2}], "image": [{3, 4}], "auto": [{2}, {3, 4}]}
IDENTIFIER_PATTERN = re.compile(r"[\d.]+|[\da-fA-F-]{8,}|[\w/-]*[_/-]\d{3,}", re.ASCII)
MAX_SPLIT_COUNT = 5


@dataclass(frozen=True)
class SourceOptions:
    """What to read from an input."""

    kind: Kind | Literal["auto"] = "auto"
    item: str | None = None  # the array, or the comma-separated columns, of the items; a text file is then a table
    default_item: str | None = None  # replaces a missing `item` if the input is a table or has that array
    columns: Mapping[str, str | None] = field(default_factory=dict)  # other columns by role; None selects the default
    encoding: str | None = None
    sheet: str | None = None
    default_sheet: str | None = None  # replaces a missing `sheet` if the workbook has it
    include_all_columns: bool = False
    cell_format: CellFormat = "text"  # of the columns that `include_all_columns` adds
    parameter: str = "path"  # the name of the path in error messages
    decoding: SixteenBitScaling = "adaptive"  # with the others, HEIF files are skipped and URLs are texts
    row_limit: Limit = Limit.ITEMS  # checked before an array is loaded
    allow_label_lists: bool = False  # as in `TableQuery`


def open_source(path: str | Path, options: SourceOptions) -> ItemSource:
    """Return the source for the layout of `path`: arrays, item files, a table, or a text file with an item per line."""
    path = require_existing_path(path, options.parameter, allow_pattern=True)
    suffix = None if options.kind == "text" else path.suffix.lower()
    if options.kind == "vector" or suffix in ARRAY_SUFFIXES:
        return ArraySource(path, options)
    if suffix in IMAGE_SUFFIXES or (path.is_dir() and not _is_sharded_table(path, options)):
        return DirectorySource(path, options)
    return TableSource(path, options)


def _is_sharded_table(directory: Path, options: SourceOptions) -> bool:
    """Return whether to read the Parquet shards of `directory` rather than its image or text files."""
    shard_paths, _ = find_files(directory, PARQUET_SUFFIXES)
    if not shard_paths:
        return False
    item_paths, _ = find_files(directory, ITEM_FILE_SUFFIXES[options.kind])
    if options.item or all(Path(path).stem.upper() in ("README", "LICENSE") for path in item_paths):
        return True
    try:
        return bool(
            options.default_item and open_table(TableQuery(Path(shard_paths[0]), {"item": options.default_item}))
        )
    except CurlrunError:
        return False


def normalize_cells(rows: pl.DataFrame) -> pl.DataFrame:
    """Convert the strings to NFC, and no-break spaces to spaces."""
    return rows.with_columns(pl.col(pl.String).str.normalize("NFC").str.replace_all("\u00a0", " "))


class ItemSource(ABC):
    """The rows of an input, in order.

    A batch has one row for each input row, and null for an empty cell. Its columns are `item`, the other roles of
    `options.columns`, and `skip_reason`, which is null for a data row. With `options.include_all_columns`, the columns
    "0", "1", ... hold the input's cells, one for each of `column_names`. `get_items` resolves the `item` column.
    """

    kind: Kind
    column_names: Sequence[str]
    file_paths: Sequence[str | Path]

    def __init__(self, path: str | Path, options: SourceOptions) -> None:
        self.path = require_existing_path(path, options.parameter, allow_pattern=True)
        self.options = options
        self.item_column = options.item
        self.skipped_counts = Counter[str]()  # by reason: files that are not read, and rows that are dropped

    @abstractmethod
    def iter_batches(self) -> Iterator[pl.DataFrame]:
        """Yield all rows, in bounded memory."""

    @abstractmethod
    def get_items(self, rows: pl.DataFrame) -> Any:
        """Return the items of `rows`, as `convert_items` takes them. No `item` may be null."""

    def read_rows(self) -> pl.DataFrame:
        """Return all data rows, and add the others to `skipped_counts`."""
        return self._drop_skipped_rows(self._read_all_rows())

    def iter_item_batches(self) -> Iterator[pl.DataFrame]:
        """Yield the data rows that have an item, numbered in `row`, and add the others to `skipped_counts`."""
        row_count = 0
        for batch in self.iter_batches():
            rows = self._drop_skipped_rows(batch.with_row_index("row", row_count + 1))
            row_count += len(batch)
            yield self.filter_rows(rows, pl.col("item").is_not_null(), ExclusionReason.NO_ITEM)

    def filter_rows(self, rows: pl.DataFrame, condition: pl.Expr | pl.Series, reason: str) -> pl.DataFrame:
        """Return the `rows` that meet `condition`, and add the others to `skipped_counts` under `reason`."""
        selected_rows = rows.filter(condition)
        self.skipped_counts += Counter({reason: len(rows) - len(selected_rows)})
        return selected_rows

    def _drop_skipped_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        self.skipped_counts.update(rows["skip_reason"].drop_nulls())
        return rows.filter(pl.col("skip_reason").is_null())

    def _read_all_rows(self) -> pl.DataFrame:
        return pl.concat(self.iter_batches())


class ArraySource(ItemSource):
    """Vectors or images in a .npy or .npz file. `item` is an index into `array`."""

    def __init__(self, path: str | Path, options: SourceOptions) -> None:
        super().__init__(path, options)
        name_files = [] if self.path.suffix.lower() == ".npz" else filter(None, options.columns.values())
        self.file_paths = [self.path, *name_files]
        self.column_names = ["row"]
        ndim_choices = ARRAY_NDIM_CHOICES[options.kind]
        self.array = read_array(self.path, options.item, "item", ndim_choices, options.default_item, options.row_limit)
        is_image_stack = options.kind == "auto" and self.array.ndim > 2 and self.array.size > 0
        self.kind = "image" if options.kind == "image" or is_image_stack else "vector"
        if self.kind == "vector":
            validate_vectors(self.array, str(self.path))
        elif self.array.ndim < 3 or self.array.shape[2:] in ((1,), (3,), (4,)):  # a single image
            self.array = self.array[None]

    def iter_batches(self) -> Iterator[pl.DataFrame]:
        row_count = len(self.array)
        names = {role: self._read_names(role, name) for role, name in self.options.columns.items()}
        rows = pl.select(item=pl.int_range(row_count), skip_reason=pl.lit(None, pl.String)).with_columns(**names)
        row_number = format_column(pl.col("item"), pl.Int64(), self.options.cell_format).alias("0")
        for batch in rows.iter_slices(IMAGE_BATCH_ROW_COUNT if self.kind == "image" else BATCH_ROW_COUNT):
            yield batch.with_columns(row_number) if self.options.include_all_columns else batch

    def get_items(self, rows: pl.DataFrame) -> Any:
        items = self.array[rows["item"].to_numpy()]
        return list(items) if self.kind == "image" else items

    def _read_names(self, role: str, name: str | None) -> pl.Series:
        """With `allow_label_lists`, a row of an indicator matrix is read as a JSON list of its column indices."""
        is_archive = self.path.suffix.lower() == ".npz" and not (name and list_row_tables(name, role))
        if name and role == "label" and self.options.allow_label_lists and (is_archive or name.endswith(".npy")):
            path = self.path if is_archive else require_existing_path(name, role)
            matrix = read_array(path, name if is_archive else None, role, [(2,)])
            is_matrix = matrix.ndim == 2 and len(matrix) == len(self.array) and matrix.shape[1] > 1
            if is_matrix and np.isin(matrix, [0, 1]).all():
                return pl.Series([str(np.flatnonzero(row).tolist()) for row in matrix])
        return read_row_names(self.path, name, role, len(self.array))


class DirectorySource(ItemSource):
    """An image or a text in each file. `item` is the text, or an index into `file_paths`.

    `files` has the `name` of each file, relative to the directory, and its top-level subdirectory as `label`.
    """

    file_paths: list[str]

    def __init__(self, path: str | Path, options: SourceOptions) -> None:
        super().__init__(path, options)
        self.column_names = ["file"]
        self.kind = "text" if options.kind == "text" else "image"
        if column := options.columns.get("group"):
            raise ParameterError("group", column, f"names a column, but {path} is not a table.")
        root = self.path
        image_suffixes = IMAGE_SUFFIXES if options.decoding == "adaptive" else PILLOW_SUFFIXES
        if self.kind == "image" and root.suffix.lower() in IMAGE_SUFFIXES and not root.is_dir():
            self.file_paths = [f"{root.parent}{os.sep}{match.name}" for match in expand_pattern(root)]
            root = root.parent
        else:
            self.file_paths, self.skipped_counts = find_files(
                root, TEXT_SUFFIXES if self.kind == "text" else image_suffixes
            )
        if options.kind == "auto" and not self.file_paths:
            self.kind = "text"
            self.file_paths, self.skipped_counts = find_files(root, TEXT_SUFFIXES)
        if not self.file_paths:
            suffixes = ", ".join(ITEM_FILE_SUFFIXES[options.kind])
            raise ParameterError(options.parameter, str(path), f"contains no file that ends in {suffixes}.")
        self.relative_paths = [file_path[len(str(root)) + 1 :] for file_path in self.file_paths]
        self.files = pl.select(name=_format_file_names(self.relative_paths)).with_columns(
            label=pl.col("name").str.extract("^([^/]*)/")
        )

    def iter_batches(self) -> Iterator[pl.DataFrame]:
        rows = self.files.with_row_index("item").with_columns(
            format_column(pl.col("name"), pl.String(), self.options.cell_format).alias("0"),
            skip_reason=pl.lit(None, pl.String),
        )
        for batch in rows.iter_slices(BATCH_ROW_COUNT):
            if self.kind == "text":
                texts = [read_text(self.file_paths[i], self.options.encoding).strip() or None for i in batch["item"]]
                batch = batch.with_columns(item=pl.Series(texts, dtype=pl.String))
            yield batch

    def get_items(self, rows: pl.DataFrame) -> Any:
        return rows["item"].to_list() if self.kind == "text" else [self.file_paths[index] for index in rows["item"]]

    def list_subdirectories(self) -> list[str]:
        """Return the labels of the visible top-level subdirectories, including those without an item."""
        entries = self.path.iterdir() if self.path.is_dir() else ()
        names = [entry.name for entry in entries if entry.is_dir() and not entry.name.startswith(HIDDEN_PREFIXES)]
        return normalize_names(_format_file_names(names)).drop_nulls().to_list()

    def reject_split_directories(self) -> None:
        """Raise if the subdirectories are named like train and test, or if a few have the same subdirectories."""
        children: dict[str, set[str]] = defaultdict(set)
        for top_level, *parts in (name.split("/") for name in self.files["name"] if "/" in name):
            children[top_level].add(parts[0] if len(parts) > 1 else "")
        split_name_count = sum(bool(SPLIT_NAME_PATTERN.search(name.lower())) for name in children)
        layouts = set(map(frozenset, children.values()))
        has_same_layout = 1 < len(children) <= MAX_SPLIT_COUNT and len(layouts) == 1 and len(layouts.pop() - {""}) > 1
        if has_same_layout or (split_name_count > 1 and 2 * split_name_count >= len(children)):
            raise CurlrunError(
                f"The subdirectories {', '.join(sorted(children))} of {self.path} look like splits: name one of them.",
                Hint("If they are groups, add {}.", "folders", "groups"),
            )


def _format_file_names(paths: Sequence[str]) -> pl.Series:
    """macOS decomposes accented letters, and a Linux file name need not be valid UTF-8."""
    names = [path.replace(os.sep, "/").encode(errors="backslashreplace").decode() for path in paths]
    return pl.Series(names, dtype=pl.String).str.normalize("NFC")


class TableSource(ItemSource):
    """A table file, a directory of Parquet shards, or a pattern; or text files with an item on each line.

    `item`, and `other` if it is requested, is the text, or an image as `IMAGE_DTYPE` with a resolved path.
    """

    file_paths: list[Path]

    def __init__(self, path: str | Path, options: SourceOptions) -> None:
        super().__init__(path, options)
        self.file_paths = self._find_shards() if self.path.is_dir() else expand_pattern(self.path)
        self.item_column = options.item or options.default_item
        columns = {"item": self.item_column or ""} | {role: name or role for role, name in options.columns.items()}
        self.query = TableQuery(
            self.file_paths[0],
            columns,
            options.encoding,
            options.sheet,
            options.include_all_columns,
            options.cell_format,
            options.default_sheet,
            options.allow_label_lists,
        )
        self.query = split_role(self.query, "item")
        if options.allow_label_lists:
            self.query = split_role(self.query, "label")
        item_columns = get_role_columns(self.query, "item")
        other_names = {name for role, name in self.query.columns.items() if role not in (*item_columns, "match")}
        if other_names.intersection(item_columns.values()):
            raise ParameterError("item", self.item_column, "is also named for another role: choose different columns.")
        has_table_suffix = any(get_content_suffix(file_path) in TABLE_READERS for file_path in self.file_paths)
        if options.item or options.columns or has_table_suffix:
            if self.item_column is None:
                raise CurlrunError(f"{self.path} is a table.", Hint("Name the column of items with {}.", "item"))
        elif not (self.item_column and self.query.path.is_file() and is_delimited_table(self.query)):
            self.item_column = None  # each line is an item; a pipe is not inspected, since that would consume it

    @cached_property
    def column_names(self) -> Sequence[str]:  # type: ignore[override]
        headers = {tuple(table.column_names) for table in self._open_tables()}
        if len(headers) > 1:
            raise CurlrunError(f"The files of {self.path} differ in their columns: process them separately.")
        return headers.pop()

    @cached_property
    def kind(self) -> Kind:  # type: ignore[override]
        if self.options.kind != "auto":
            return self.options.kind
        cells = (
            cell
            for batch in self._read_batches()
            for cell in batch.filter(pl.col("skip_reason").is_null())["item"]
            if cell
        )
        sample = list(itertools.islice(cells, KIND_SAMPLE_SIZE))
        images = [_get_image(self._resolve_image(cell)) for cell in sample]
        if any(isinstance(cell, dict) for cell in sample):
            return "image"
        if self.options.decoding == "adaptive":
            self._reject_references(sample, images)
        if infer_item_kind(images) == "image":
            return "image"
        if len(set(filter(IDENTIFIER_PATTERN.fullmatch, sample))) > max(0.9 * len(sample), 10):
            raise CurlrunError(
                f"The column {self.item_column!r} of {self.path} holds identifiers, such as {sample[0]}, and no image "
                "in the table's directory has that name. Give the paths of the images.",
                Hint("If the values are texts, add {}.", "kind", "text"),
            )
        return "text"

    def iter_batches(self) -> Iterator[pl.DataFrame]:
        return map(self._resolve_items, self._read_batches())

    def get_items(self, rows: pl.DataFrame) -> Any:
        return rows["item"].to_list() if self.kind == "text" else list(map(_get_image, rows["item"]))

    def _read_all_rows(self) -> pl.DataFrame:
        """Normalise the cells to NFC, since they name groups and labels. The result is cached and memory-mapped."""

        def write_cache(directory: Path) -> None:
            batches = []
            for batch in self._read_batches():
                batches.append(normalize_cells(batch))
                check_limit(Limit.ITEMS, sum(map(len, batches)))
            if not batches:
                raise CurlrunError(f"{self.path} has no rows below its header.")
            pl.concat(batches).write_ipc(directory / "table.arrow")

        directory = get_or_build_cache_entry("table", (hash_file_metadata(self.file_paths), self.query), write_cache)
        return self._resolve_items(pl.read_ipc(directory / "table.arrow"))

    def _reject_references(self, cells: list[str], paths: list[Any]) -> None:
        """Raise if most `cells` are URLs, or name files other than images. They would be read as texts."""
        other_files = [path for path in paths if Path(path).suffix and os.path.isfile(path)]  # noqa: PTH113
        references = {
            "URLs": [cell for cell in cells if URL_PATTERN.fullmatch(cell) or cell.startswith("data:image/")],
            "paths of unsupported files": [path for path in other_files if not path.lower().endswith(IMAGE_SUFFIXES)],
        }
        for description, values in references.items():
            if 2 * len(values) > len(cells):
                raise CurlrunError(
                    f"The column {self.item_column!r} of {self.path} holds {description}, such as {values[0][:200]}. "
                    "Give the texts themselves, or the paths of local images.",
                    Hint("If the values are texts, add {}.", "kind", "text"),
                )

    def _find_shards(self) -> list[Path]:
        shard_paths, self.skipped_counts = find_files(self.path, PARQUET_SUFFIXES)
        if not shard_paths:
            raise CurlrunError(f"{self.path} is a directory without Parquet files; expected a table.")
        matches = (SPLIT_NAME_PATTERN.search(os.path.relpath(path, self.path).lower()) for path in shard_paths)
        if len(splits := sorted({match[1] for match in matches if match})) > 1:
            raise CurlrunError(
                f"{self.path} holds the splits {', '.join(splits)}: name one, as in {self.path / splits[-1]}*.parquet."
            )
        return list(map(Path, shard_paths))

    def _open_tables(self) -> Iterator[Table]:
        queries = (replace(self.query, path=file_path) for file_path in self.file_paths)
        if self.item_column is None:
            return (create_table(query, [self.options.kind], _read_lines(query)) for query in queries)
        check_limit(Limit.TABLE_BYTES, sum(file_path.stat().st_size for file_path in self.file_paths))
        return map(open_table, queries)

    def _read_batches(self) -> Iterator[pl.DataFrame]:
        batches = (batch for table in self._open_tables() for batch in table.batches)
        role_columns = pl.selectors.by_name("skip_reason", *self.query.columns) & pl.selectors.string()
        for batch in batches:
            rows = batch.with_columns(role_columns.replace("", None))
            yield join_tag_columns(join_item_columns(rows, self.query, self.options.kind != "image"), self.query)

    def _resolve_items(self, rows: pl.DataFrame) -> pl.DataFrame:
        for role in {"item", "other"}.intersection(rows.columns):
            if self.kind == "image":
                rows = rows.with_columns(pl.Series(role, list(map(self._resolve_image, rows[role])), IMAGE_DTYPE))
            elif rows[role].dtype != pl.String:
                raise CurlrunError(f"The column {self.query.columns[role]!r} of {self.path} holds images, not texts.")
        return rows

    def _resolve_image(self, cell: str | dict[str, Any] | None) -> dict[str, Any] | None:
        """Resolve a path against the table's directory. It may have backslashes, and may lack its suffix."""
        image = cell if isinstance(cell, dict) else {"bytes": None, "path": cell}
        if image["bytes"] or not image["path"]:
            return image if image["bytes"] else None
        if URL_PATTERN.fullmatch(image["path"]) and self.options.kind == "image":
            return image  # decoding rejects it
        # pathlib rejects some strings, such as an unknown ~user.
        path = os.path.join(self.path.parent, os.path.expanduser(image["path"].replace("\\", "/")))  # noqa: PTH111, PTH118
        if not path.lower().endswith(IMAGE_SUFFIXES):
            candidates = (path + spelling for suffix in IMAGE_SUFFIXES for spelling in (suffix, suffix.upper()))
            path = next(filter(os.path.isfile, candidates), path)
        return {"bytes": None, "path": path}


def _get_image(image: dict[str, Any] | None) -> str | bytes | None:
    return None if image is None else image["bytes"] or image["path"]


def _read_lines(query: TableQuery) -> Iterator[list[str]]:
    """Yield a row for each line, blank ones included, so that row n of an output is line n of the input."""
    with open_text(query.path, query.encoding) as lines:
        for line in lines:
            yield ["", line.strip(), line.removesuffix("\n")] if query.include_all_columns else ["", line.strip()]
