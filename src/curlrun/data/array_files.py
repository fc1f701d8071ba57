"""Reads arrays from .npy and .npz files, without unpickling."""

import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import numpy.lib.format as npy
import polars as pl

from curlrun.data.label_encoding import convert_to_names
from curlrun.data.paths import expand_pattern, require_existing_path
from curlrun.data.tables import TABLE_READERS, TableQuery, is_delimited_table, open_table
from curlrun.data.text_files import get_content_suffix, read_text
from curlrun.errors import CurlrunError, Hint
from curlrun.limits import Limit, check_limit

ARRAY_SUFFIXES = (".npy", ".npz")
DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab")  # such a file may also have one name on each line, without a header


def read_array(
    path: Path,
    name: str | None,
    role: str,
    ndim_choices: Sequence[Collection[int]],
    default_name: str | None = None,
    row_limit: Limit = Limit.ITEMS,
) -> np.ndarray:
    """Memory-map a .npy file, or load the array `name` of a .npz file.

    Without `name`, the candidates are the arrays that match the first of `ndim_choices` that any array matches. Of
    several candidates, the one called `default_name` or `role` is loaded.
    """
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            check_limit(row_limit, len(content) if content.ndim else 0)
            return content
        with content:
            headers = {key: _read_header(content.zip, key) for key in content.files}
            groups = ([key for key, (shape, _) in headers.items() if len(shape) in ndims] for ndims in ndim_choices)
            candidates = [name] if name else next(filter(None, groups), [])
            candidates = [key for key in (default_name, role) if key in candidates][:1] or candidates
            if len(candidates) != 1 or candidates[0] not in headers:
                raise CurlrunError(f"{path} has the arrays {', '.join(headers)}.", Hint("Set {} to one of them.", role))
            shape, dtype = headers[candidates[0]]
            if dtype.hasobject:
                raise CurlrunError(
                    f"The array {candidates[0]} of {path} holds Python objects, and objects are never read: "
                    "save it with .astype(str), or as numbers."
                )
            check_limit(row_limit, shape[0] if shape else 0)
            return content[candidates[0]]
    except CurlrunError:
        raise
    except PermissionError as error:
        raise CurlrunError(f"{path} cannot be read: {error.strerror}.") from error
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile) as error:
        raise CurlrunError(
            f"{path} is not a complete .npy or .npz file of plain arrays (objects are never read: use .astype(str))."
        ) from error


def _read_header(archive: zipfile.ZipFile, name: str) -> tuple[tuple[int, ...], np.dtype]:
    with archive.open(f"{name}.npy") as stream:
        major_version, _ = npy.read_magic(stream)
        shape, _, dtype = (npy.read_array_header_1_0 if major_version == 1 else npy.read_array_header_2_0)(stream)
    return shape, dtype


def read_row_names(path: Path, name: str | None, role: str, row_count: int) -> pl.Series:
    """Return the group or label of each row of `path`, or null for a row that has none.

    `name` is an array of that .npz file; a .npy or text file; or tables with the columns `row` and `role`.
    """
    if name and (queries := list_row_tables(name, role)):
        return _read_row_tables(queries, name, row_count)
    if path.suffix.lower() == ".npz":
        values = read_array(path, name, role, [(1,)])
    elif name is None:
        raise CurlrunError(
            f"{path} has no {role}s.", Hint("Set {} to a .npy or text file with one for each row.", role)
        )
    elif (names_path := require_existing_path(name, role)).suffix.lower() == ".npy":
        values = read_array(names_path, None, role, [(1,)])
    else:
        lines = [line.strip() for line in read_text(names_path, hints=()).removesuffix("\n").split("\n")]
        nonblank_indices = [index for index, line in enumerate(lines) if line] or [0]
        start = nonblank_indices[0]
        end = nonblank_indices[-1] + 1
        has_surrounding_blanks = len(lines) > row_count == end - start
        values = np.array(lines[start:end] if has_surrounding_blanks else lines[: max(row_count, end)], object)
    if values.shape not in ((row_count,), (row_count, 1)):
        raise CurlrunError(f"{path} has {row_count} rows, but its {role}s have the shape {values.shape}.")
    return convert_to_names(values.ravel())


def list_row_tables(name: str, role: str) -> list[TableQuery]:
    """Return a query for each table that the path or pattern `name` matches, or none if it is not a table."""
    suffix = get_content_suffix(Path(name))
    if suffix not in TABLE_READERS:
        return []
    paths = expand_pattern(require_existing_path(name, role, allow_pattern=True))
    queries = [TableQuery(path, {"row": "row", "name": role}) for path in paths]
    return queries if suffix not in DELIMITED_SUFFIXES or any(map(is_delimited_table, queries)) else []


def _read_row_tables(queries: list[TableQuery], name: str, row_count: int) -> pl.Series:
    batches = (batch for query in queries for batch in open_table(query).batches)
    names: dict[int, str] = {}
    for batch in batches:
        for skip_reason, row, value in batch.select("skip_reason", "row", "name").iter_rows():
            if skip_reason or not value:
                continue
            if not (row and row.isdecimal() and int(row) < row_count):
                raise CurlrunError(f"{name} has the row {row!r}; expected an index from 0 to {row_count - 1}.")
            if names.setdefault(int(row), value) != value:
                raise CurlrunError(f"{name} has two values for row {row}: {names[int(row)]!r} and {value!r}.")
    return pl.repeat(None, row_count, dtype=pl.String, eager=True).scatter(list(names), list(names.values()))
