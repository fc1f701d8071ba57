"""Streams named columns of a table file as polars frames. Cells are strings, so `007`, `7` and `NA` stay distinct."""

import csv
import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import polars as pl

from curlrun.data.dataset import ExclusionReason
from curlrun.data.text_files import get_content_suffix, open_text
from curlrun.errors import CurlrunError, Hint, get_first_line

type Row = Sequence[str]
type CellFormat = Literal["text", "json", "native"]  # "native" keeps Parquet's types, and is otherwise "text"

HEADER_SEARCH_ROW_COUNT = 50
BATCH_ROW_COUNT = 16_384
SEPARATORS = ",;\t|"
SAMPLE_LINE_COUNT = 4 * HEADER_SEARCH_ROW_COUNT
MIN_REGULAR_ROW_FRACTION = 0.8  # of lines that have as many cells as the header, for text to count as rows
MIN_PROSE_HEADER_ROW_COUNT = 5
KEY_SEARCH_RECORD_COUNT = 1000
PARQUET_SUFFIXES = (".parquet", ".pq")
IMAGE_DTYPE = pl.Struct({"bytes": pl.Binary, "path": pl.String})
IMAGE_BATCH_ROW_COUNT = 512
WORKBOOK_EPOCH_PATTERN = r"^(1899-12|1900)-"  # a time or a duration is stored as an offset from the end of 1899
QUOTED_NAMES_PATTERN = re.compile(r'"[^"]*"( "[^"]*")+\s*')  # the header that R's write.table writes


@dataclass(frozen=True)
class TableQuery:
    """The file and the columns to read. `columns` maps a role, such as "item" or "label", to a column name."""

    path: Path
    columns: Mapping[str, str]
    encoding: str | None = None
    sheet: str | None = None
    include_all_columns: bool = False
    cell_format: CellFormat = "text"  # of the columns that `include_all_columns` adds
    default_sheet: str | None = None  # replaces a missing `sheet` if the workbook has it
    allow_label_lists: bool = False  # whether a list in the column of labels is read as JSON text, or is an error


class Table(NamedTuple):
    """The header of a file, and its rows as frames.

    A frame has `skip_reason`, which is empty for a data row, and a stripped column for each role of the query. With
    `include_all_columns`, the unstripped columns "0", "1", ... follow, one for each of `column_names`.
    """

    column_names: Row
    batches: Iterator[pl.DataFrame]


def create_table(query: TableQuery, column_names: Row, rows: Iterable[Row]) -> Table:
    """Batch `rows`, whose cells are in the column order that `Table` describes."""
    positions = range(len(column_names) if query.include_all_columns else 0)
    schema = dict.fromkeys(["skip_reason", *query.columns, *map(str, positions)], pl.String)
    # Flat batches: with a list for each row, garbage collection takes a third of the time.
    batches = itertools.batched(itertools.chain.from_iterable(rows), BATCH_ROW_COUNT * len(schema))
    frames = (
        pl.DataFrame([cells[i :: len(schema)] for i in range(len(schema))], schema, orient="col") for cells in batches
    )
    columns = [
        format_column(pl.col(str(index)), pl.String(), query.cell_format).alias(str(index)) for index in positions
    ]
    return Table(column_names, (frame.with_columns(columns) for frame in frames))


def _find_header(path: Path, samples: Mapping[str, Sequence[Row]], names: Collection[str]) -> dict[str, int]:
    """Return the index of the first row that has all `names`, for each sample that has such a row.

    A sample is the top of the file under one separator or in one sheet. The earliest, widest header comes first.
    """
    required_names = set(map(normalize_name, names))
    header_indices: dict[str, int] = {}
    for key, sample in samples.items():
        for index, row in enumerate(sample[:HEADER_SEARCH_ROW_COUNT]):
            if required_names <= set(map(normalize_name, row)):
                header_indices.setdefault(key, index)
    if header_indices:
        return dict(sorted(header_indices.items(), key=lambda match: (match[1], -len(samples[match[0]][match[1]]))))

    sample_rows = (row for sample in samples.values() for row in sample[:HEADER_SEARCH_ROW_COUNT])
    rows = [[cell for cell in row if cell.strip()] for row in sample_rows]
    if not any(rows):
        raise CurlrunError(f"{path} is empty.")
    # The likeliest header has the most of the names; on a tie, it is the first row of the commonest length.
    lengths = [len(row) for row in rows if len(row) > 1]
    header = max(
        rows, key=lambda row: (len(required_names & set(map(normalize_name, row))), lengths.count(len(row)), bool(row))
    )
    missing_name = next(name for name in names if normalize_name(name) not in map(normalize_name, header))
    actual_names = ", ".join(repr(cell[:40]) for cell in header[:30])
    raise CurlrunError(f"{path} has no column {missing_name!r}; its columns are {actual_names}.")


def _find_column_index(path: Path, header: Row, name: str) -> int:
    """Return the index of the only column called `name`. An exact match takes precedence over a normalised one."""
    matches = [index for index, cell in enumerate(header) if cell.strip() == name]
    matches = matches or [index for index, cell in enumerate(header) if normalize_name(cell) == normalize_name(name)]
    if len(matches) != 1:
        raise CurlrunError(f"{path} has {len(matches)} columns named {name!r}; expected one.")
    return matches[0]


def _select_cells(query: TableQuery, header: Row, numbered_rows: Iterable[tuple[int, Row]]) -> Iterator[Row]:
    """Convert the (line number, cells) below `header` to rows for `create_table`. Trailing blank lines are dropped."""
    indices = [_find_column_index(query.path, header, name) for name in query.columns.values()]
    blank_row = [ExclusionReason.EMPTY_ROW, *[""] * (len(indices) + (len(header) if query.include_all_columns else 0))]
    blank_count = 0
    for line_number, row in numbered_rows:
        if not row:
            blank_count += 1
            continue
        if blank_count:
            yield from [blank_row] * blank_count
            blank_count = 0
        if len(row) != len(header):
            if "".join(row[len(header) :]).strip():
                raise CurlrunError(
                    f"Line {line_number} of {query.path} has {len(row)} cells, but the header has {len(header)}: "
                    "a cell that contains the separator must be quoted."
                )
            row = [*row, *[""] * len(header)]
        cells = [row[index].strip() for index in indices]
        skip_reason = ""
        if row == header:  # as in concatenated files
            skip_reason = ExclusionReason.REPEATED_HEADER
        elif not (any(cells) or "".join(row).strip()):
            skip_reason = ExclusionReason.EMPTY_ROW
        yield [skip_reason, *cells, *(row[: len(header)] if query.include_all_columns else ())]


@lru_cache(1024)
def normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


class StrayQuoteError(CurlrunError):
    """A quote is unclosed, or encloses several rows."""


def _read_delimited(query: TableQuery) -> Table:
    """Read CSV or TSV, with the separator under which the header has the requested columns."""
    separator, header_index, sample = _detect_separator(query)
    has_row_names = header_index == 0 and _has_row_names(query, separator)
    column_count = len(sample[header_index]) + has_row_names
    is_r_table = separator == " " or (has_row_names and _read_sample_lines(query)[0].startswith('"'))
    is_quoted = is_r_table or separator != "\t" or _has_quoted_cells(query, column_count)
    rows = _parse_delimited_rows(query, separator, column_count, is_quoted, is_r_table)
    _, header = next(itertools.islice(rows, header_index, None))
    header = ["", *header] if has_row_names else header
    return create_table(query, header, _select_cells(query, header, rows))


def _has_row_names(query: TableQuery, separator: str) -> bool:
    """Return whether each row starts with a quoted name or a number that has no header, as R's write.table writes."""
    lines = _read_sample_lines(query)
    header, *rows = filter(
        None, csv.reader(map(_double_escaped_quotes, lines), delimiter=separator, skipinitialspace=True)
    )
    long_rows = [row for row in rows if len(row) == len(header) + 1]
    if not any(row[-1].strip() for row in long_rows) or len(long_rows) < MIN_REGULAR_ROW_FRACTION * len(rows):
        return False
    names = [row[0] for row in long_rows]
    is_quoted = all(line.startswith('"') for line in lines[:2])
    return len(set(names)) == len(names) and (is_quoted or all(map(str.isdigit, names)))


def is_delimited_table(query: TableQuery) -> bool:
    """Return whether a text file is a table with the requested columns, as Excel's "Unicode text" is.

    A sentence such as "call, text, or email" can match a column name, so the following lines must match its shape.
    """
    try:
        separator, header_index, sample = _detect_separator(query)
    except CurlrunError:
        return False
    header, *rows = filter(None, sample[header_index:])
    is_prose = f"{separator} " in _read_sample_lines(query)[header_index]
    min_row_count = max(MIN_REGULAR_ROW_FRACTION * len(rows), MIN_PROSE_HEADER_ROW_COUNT if is_prose else 1)
    has_regular_rows = len(header) > 1 and sum(len(row) == len(header) for row in rows) >= min_row_count
    return has_regular_rows or (header_index == 0 and _has_row_names(query, separator))


def _read_sample_lines(query: TableQuery) -> list[str]:
    with open_text(query.path, query.encoding) as lines:
        return list(itertools.islice(lines, SAMPLE_LINE_COUNT))


def _detect_separator(query: TableQuery) -> tuple[str, int, list[list[str]]]:
    """Return the separator, the index of the header, and the first rows of the file."""
    csv.field_size_limit(2**30)
    lines = _read_sample_lines(query)
    samples = {sign: list(csv.reader(lines, delimiter=sign, skipinitialspace=True)) for sign in SEPARATORS}
    if lines and QUOTED_NAMES_PATTERN.fullmatch(lines[0]):
        samples[" "] = list(csv.reader(map(_double_escaped_quotes, lines), delimiter=" "))
    separator, header_index = next(iter(_find_header(query.path, samples, query.columns.values()).items()))
    return separator, header_index, samples[separator]


def _double_escaped_quotes(line: str) -> str:
    """R's write.table puts a backslash before a quote, but not before a backslash."""
    return line.replace('\\"', '""')


def _parse_delimited_rows(
    query: TableQuery, separator: str, column_count: int, is_quoted: bool, is_r_table: bool = False
) -> Iterator[tuple[int, Row]]:
    """Yield the number of each row's first line, and its cells."""
    dialect: dict[str, Any] = {"skipinitialspace": True} if is_quoted else {"quoting": csv.QUOTE_NONE}
    line_number = 1
    with open_text(query.path, query.encoding) as lines:
        csv_lines = map(_double_escaped_quotes, lines) if is_r_table else lines
        reader = csv.reader(_strip_trailing_spaces(csv_lines), delimiter=separator, strict=True, **dialect)
        try:
            for row in reader:
                if reader.line_num > line_number and _encloses_rows(row, separator, column_count):
                    raise StrayQuoteError(
                        f"Line {line_number} of {query.path} opens a quote that line {reader.line_num} closes, but "
                        "the lines look like separate rows. Remove those quotes, or double them in a quoted cell."
                    )
                yield line_number, row
                line_number = reader.line_num + 1
        except csv.Error as error:
            raise StrayQuoteError(
                f"The row on line {line_number} of {query.path} has a stray or unclosed quote."
            ) from error


def _has_quoted_cells(query: TableQuery, column_count: int) -> bool:
    """Return whether a TSV file uses CSV quoting. Spreadsheets write it; most other programs do not."""
    has_multiline_cell = False
    try:
        for _, row in _parse_delimited_rows(query, "\t", column_count, is_quoted=True):
            has_multiline_cell = has_multiline_cell or any("\n" in cell for cell in row)
    except StrayQuoteError:
        return has_multiline_cell  # after a valid multi-line cell, the stray quote is an error in a quoted file
    return True


def _encloses_rows(row: Row, separator: str, column_count: int) -> bool:
    """Return whether a multi-line cell is really several rows between two stray quotes."""
    lines = [line for line in separator.join(row).split("\n") if line.strip()]
    is_regular = [line.count(separator) == column_count - 1 for line in lines]
    if column_count < 2 or len(lines) < 2 or not (is_regular[0] and is_regular[-1]):
        return False
    # In prose a separator is at the edge of a line or before a space, as in "Hello,". In rows it rarely is.
    prose_count = sum(f"{separator} " in f"{line} " or line.startswith(separator) for line in lines)
    return sum(is_regular) >= MIN_REGULAR_ROW_FRACTION * len(lines) and (len(lines) > 2 * prose_count or len(lines) > 8)


def _strip_trailing_spaces(lines: Iterable[str]) -> Iterator[str]:
    """Strip spaces at the end of a row. After a closing quote, the strict parser would reject them."""
    quote_count = 0
    for line in lines:
        quote_count += line.count('"')
        yield line if quote_count % 2 else line.rstrip(" \n") + "\n"


def _read_workbook(query: TableQuery) -> Table:
    """Read the sheet of an Excel or LibreOffice workbook that has the requested columns."""
    import fastexcel

    try:
        workbook = fastexcel.read_excel(query.path)
        if query.sheet not in (None, *workbook.sheet_names):
            raise CurlrunError(f"{query.path} has no sheet {query.sheet}; it has {', '.join(workbook.sheet_names)}.")
        selected_sheet = query.sheet or (query.default_sheet if query.default_sheet in workbook.sheet_names else None)
        sheets = {
            name: workbook.load_sheet(name, header_row=None, dtypes="string").to_polars().fill_null("")
            for name in workbook.sheet_names
            if selected_sheet in (None, name)
        }
    except fastexcel.FastExcelError as error:
        raise CurlrunError(f"{query.path} is not a readable spreadsheet: {get_first_line(error)}") from error
    samples = {name: sheet.head(HEADER_SEARCH_ROW_COUNT).rows() for name, sheet in sheets.items()}
    header_indices = _find_header(query.path, samples, query.columns.values())
    if len(header_indices) > 1:
        message = f"The sheets {', '.join(header_indices)} of {query.path} all have the columns."
        raise CurlrunError(message, Hint("Select one with {}.", "sheet"))
    name, header_index = header_indices.popitem()
    header = samples[name][header_index]
    cells = sheets[name]
    if query.include_all_columns:
        numbers = workbook.load_sheet(name, header_row=None, dtypes="float").to_polars()
        durations = workbook.load_sheet(name, header_row=None, dtypes="duration").to_polars()
        cells = pl.DataFrame(list(map(_restore_workbook_values, cells, numbers, durations)))
    rows = enumerate(cells.slice(header_index + 1).iter_rows(), header_index + 2)
    return create_table(query, header, _select_cells(query, header, rows))


def _restore_workbook_values(texts: pl.Series, numbers: pl.Series, durations: pl.Series) -> pl.Series:
    """Undo fastexcel's formatting: it rounds to nine decimals, adds a date to a time, and adds midnight to a date."""
    text = pl.col("text")
    duration = pl.col("duration")
    has_date = duration.is_not_null()
    hours = duration.dt.total_hours().cast(pl.String).str.zfill(2)
    value = (
        pl.when(text.cast(pl.Float64, strict=False) != pl.col("number"))
        .then(pl.col("number").cast(pl.String))
        .when(has_date & text.str.contains(WORKBOOK_EPOCH_PATTERN))
        .then(hours + text.str.slice(len("1899-12-31 09")))
        .when(has_date & (~has_date | text.str.ends_with(" 00:00:00")).all())
        .then(text.str.strip_suffix(" 00:00:00"))
        .otherwise(text)
    )
    frame = pl.DataFrame({"text": texts, "number": numbers, "duration": durations})
    return frame.select(value.alias(texts.name)).to_series()


class NumberLiteral(str):
    """The source text of a JSON number."""


JSON_DECODER = json.JSONDecoder(parse_int=NumberLiteral, parse_float=NumberLiteral, parse_constant=lambda _: None)


def _read_json_records(query: TableQuery) -> Table:
    """Read JSON Lines, or one JSON document that holds a table. Numbers keep their spelling."""
    # To include all columns, every record is searched: a key may first occur in the last one.
    sample = itertools.islice(_parse_records(query), None if query.include_all_columns else KEY_SEARCH_RECORD_COUNT)
    keys = list(dict.fromkeys(key for _, record in sample for key in record))
    _find_header(query.path, {"": [keys]}, [query.columns["item"]])  # a misspelt name fails before the long read
    return create_table(replace(query, cell_format="text"), keys, _select_record_cells(query, keys))


def _select_record_cells(query: TableQuery, keys: Row) -> Iterator[Row]:
    all_keys: dict[str, Any] = {}
    format_cell = _encode_json if query.cell_format == "json" else _format_json_cell
    for location, record in _parse_records(query):
        all_keys |= record
        cells = [
            record[name] if name in record else _find_record_value(record, name) for name in query.columns.values()
        ]
        nested_roles = [role for role, cell in zip(query.columns, cells, strict=True) if isinstance(cell, list | dict)]
        if nested_roles and not (
            query.allow_label_lists and nested_roles == ["label"] and dict not in map(type, cells)
        ):
            raise CurlrunError(f"{location} of {query.path} has a list or an object where text is expected.")
        all_cells = [format_cell(record.get(key)) for key in keys] if query.include_all_columns else []
        yield ["", *(_format_json_cell(cell).strip() for cell in cells), *all_cells]
    _find_header(query.path, {"": [list(all_keys)]}, query.columns.values())


def _find_record_value(record: dict[str, Any], name: str) -> Any:
    return {normalize_name(key): value for key, value in record.items()}.get(normalize_name(name))


def _parse_records(query: TableQuery) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the location of each record, for error messages, and the record."""
    for location, record in _parse_json_values(query):
        if not isinstance(record, dict):
            raise CurlrunError(f"{location} of {query.path} is not a JSON object.")
        yield location, record


def _parse_json_values(query: TableQuery) -> Iterator[tuple[str, Any]]:
    with open_text(query.path, query.encoding) as lines:
        numbered_lines = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
        first_number, first_line = next(numbered_lines, (0, ""))
        if not first_line:
            return
        if first_line.lstrip().startswith("[") or not first_line.rstrip().endswith("}"):
            document = _decode_json(first_line + "".join(lines), first_number, query.path)
        else:
            document = _decode_json(first_line, first_number, query.path)
            if second_line := next(numbered_lines, None):
                yield f"Line {first_number}", document
                for line_number, line in itertools.chain([second_line], numbered_lines):
                    yield f"Line {line_number}", _decode_json(line, line_number, query.path)
                return
    records = _extract_records(document, query)
    yield from ((f"Element {number}", record) for number, record in enumerate(records, 1))


def _decode_json(text: str, line_number: int, path: Path) -> Any:
    try:
        return JSON_DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        raise CurlrunError(f"Line {line_number + error.lineno - 1} of {path} is invalid JSON: {error.msg}.") from None


def _extract_records(document: Any, query: TableQuery) -> list[Any]:
    """Return the rows of an array, of an array inside an object, or of any layout of pandas's `to_json`."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    item_name = query.columns["item"]
    items = _find_record_value(document, item_name)
    try:
        if isinstance(items, dict) and all(isinstance(column, dict) for column in values):
            row_keys = dict.fromkeys(key for column in values for key in column)
            return [{name: column.get(key) for name, column in document.items()} for key in row_keys]
        if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
            return [
                row if isinstance(row, dict) else dict(zip(document["columns"], row, strict=True))
                for row in document["data"]
            ]
        arrays = {key: value for key, value in document.items() if _has_records(value, item_name)}
        if isinstance(items, list) and not arrays and all(isinstance(column, list) for column in values):
            return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    except TypeError, ValueError:
        raise CurlrunError(f"The rows or columns of {query.path} differ in length.") from None
    if isinstance(items, str):  # JSON Lines of one record
        return [document]
    if len(arrays) > 1:
        raise CurlrunError(f"The arrays {', '.join(arrays)} of {query.path} all have the column: save one of them.")
    return next(iter(arrays.values()), values if _has_records(values, item_name) else [document])


def _has_records(value: Any, item_name: str) -> bool:
    records = value[:KEY_SEARCH_RECORD_COUNT] if isinstance(value, list) else []
    return any(isinstance(record, dict) and _find_record_value(record, item_name) is not None for record in records)


def _format_json_cell(value: Any) -> str:
    if value is None:
        return ""
    return _encode_json(value) if isinstance(value, list | dict) else _replace_surrogates(str(value))


def _replace_surrogates(text: str) -> str:
    """A text that was truncated inside an emoji has a lone surrogate, which is not valid Unicode."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _encode_json(value: Any) -> str:
    """Like `json.dumps`, but write a `NumberLiteral` without quotes."""
    if isinstance(value, list):
        return f"[{', '.join(map(_encode_json, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_encode_json(key)}: {_encode_json(child)}' for key, child in value.items())}}}"
    return value if isinstance(value, NumberLiteral) else _replace_surrogates(json.dumps(value, ensure_ascii=False))


def _read_parquet(query: TableQuery) -> Table:
    """Read Parquet. An item column may hold images as Hugging Face's `struct<bytes, path>`."""
    with _translate_parquet_errors(query.path):
        frame = pl.scan_parquet(query.path, glob=False)
        schema = frame.collect_schema()
    header = schema.names()
    dtypes = schema.dtypes()
    _find_header(query.path, {"": [header]}, query.columns.values())
    columns = [pl.lit("").alias("skip_reason")]
    for role, name in query.columns.items():
        index = _find_column_index(query.path, header, name)
        cells = pl.nth(index)  # pl.col would read a name such as ^t$ as a pattern
        if role in ("item", "other") and _is_image(dtypes[index]):
            cells = pl.struct(cells.struct.field(field.name).cast(field.dtype) for field in IMAGE_DTYPE.fields)
        elif query.allow_label_lists and role == "label" and isinstance(dtypes[index], pl.List | pl.Array):
            cells = pl.when(cells.is_not_null()).then(format_column(cells, dtypes[index], "text"))
        elif dtypes[index].is_nested():
            raise CurlrunError(f"The column {name!r} of {query.path} has the type {dtypes[index]}; expected text.")
        else:
            cells = (cells.fill_nan(None) if dtypes[index].is_float() else cells).cast(pl.String).str.strip_chars()
        columns.append(cells.alias(role))
    if query.include_all_columns:
        columns += [
            format_column(pl.nth(index), dtype, query.cell_format).alias(str(index))
            for index, dtype in enumerate(dtypes)
        ]
    batch_size = IMAGE_BATCH_ROW_COUNT if any(map(_is_image, dtypes)) else BATCH_ROW_COUNT
    return Table(header, _read_parquet_batches(query.path, frame, columns, batch_size))


def _read_parquet_batches(
    path: Path, frame: pl.LazyFrame, columns: list[pl.Expr], batch_size: int
) -> Iterator[pl.DataFrame]:
    with _translate_parquet_errors(path):
        row_count = frame.select(pl.len()).collect().item()
        for start in range(0, row_count, batch_size):
            batch = frame.slice(start, batch_size).select(columns).collect()
            if len(batch) != min(batch_size, row_count - start):
                raise CurlrunError(f"{path} declares {row_count:,} rows, but {start + len(batch):,} can be read.")
            yield batch


@contextmanager
def _translate_parquet_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise CurlrunError(f"{path} cannot be read as Parquet with text columns: {get_first_line(error)}") from error


def _is_image(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.Struct) and dtype.to_schema().keys() == {"bytes", "path"}


def format_column(cells: pl.Expr, dtype: pl.DataType, cell_format: CellFormat) -> pl.Expr:
    """Format a column of any type. Binary data is base64. As text, an image is its path and a nested value is JSON."""
    if cell_format == "native":
        return cells
    if cell_format == "text" and _is_image(dtype):
        return cells.struct.field("path").cast(pl.String)
    cells = _encode_binary(cells, dtype)
    if cell_format == "json" or dtype.is_nested():
        return pl.struct(v=cells).struct.json_encode().str.strip_prefix('{"v":').str.strip_suffix("}")
    return cells.dt.to_string() if dtype == pl.Duration else cells.cast(pl.String)


def _encode_binary(cells: pl.Expr, dtype: Any) -> pl.Expr:
    """Replace binary values at any depth by base64, because polars cannot write them as JSON."""
    if isinstance(dtype, pl.Struct):
        fields = (
            _encode_binary(cells.struct[i], field.dtype).alias(field.name) for i, field in enumerate(dtype.fields)
        )
        return pl.when(cells.is_not_null()).then(pl.struct(fields))
    if isinstance(dtype, pl.List | pl.Array):
        return cells.cast(pl.List(dtype.inner)).list.eval(_encode_binary(pl.element(), dtype.inner))
    return cells.bin.encode("base64") if dtype == pl.Binary else cells


TABLE_READERS: dict[str, Callable[[TableQuery], Table]] = {
    **dict.fromkeys([".csv", ".tsv", ".tab"], _read_delimited),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], _read_json_records),
    **dict.fromkeys(PARQUET_SUFFIXES, _read_parquet),
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], _read_workbook),
}


def open_table(query: TableQuery) -> Table:
    """Open the file with the reader for its suffix. A file with any other suffix is read as delimited text."""
    return TABLE_READERS.get(get_content_suffix(query.path), _read_delimited)(query)
