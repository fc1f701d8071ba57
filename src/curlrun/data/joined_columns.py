"""Roles that name several columns of a table: the texts of one item, or a column of 0 and 1 for each tag."""

import json
from contextlib import suppress
from dataclasses import replace

import polars as pl

from curlrun.data.conversion import join_text_columns
from curlrun.data.tables import TableQuery, open_table
from curlrun.errors import CurlrunError, ParameterError

TRUE_PATTERN = r"(?i)^(1([.,]0+)?|true|yes|x)$"
FALSE_PATTERN = r"(?i)^(0([.,]0+)?|false|no|)$"


def split_role(query: TableQuery, role: str) -> TableQuery:
    """Return a query with a role for each comma-separated column of `role`, unless one column has that whole name."""
    first_name, *other_names = (name.strip() for name in query.columns.get(role, "").split(","))
    if not other_names:
        return query
    with suppress(CurlrunError):
        open_table(replace(query, columns={role: query.columns[role]}, include_all_columns=False))
        return query
    roles = {f"{role} {index}": name for index, name in enumerate(other_names)}
    return replace(query, columns={**query.columns, role: first_name, **roles})


def get_role_columns(query: TableQuery, role: str) -> dict[str, str]:
    """Return the column name of `role`, and of each role that `split_role` derived from it."""
    return {key: name for key, name in query.columns.items() if key.partition(" ")[0] == role}


def join_item_columns(rows: pl.DataFrame, query: TableQuery, allows_texts: bool) -> pl.DataFrame:
    columns = get_role_columns(query, "item")
    if len(columns) < 2:
        return rows
    if not allows_texts or rows["item"].dtype != pl.String:
        raise ParameterError("item", ",".join(columns.values()), "names several columns, which must hold texts.")
    return rows.with_columns(item=join_text_columns(rows.select(*columns))).drop(columns.keys() - {"item"})


def join_tag_columns(rows: pl.DataFrame, query: TableQuery) -> pl.DataFrame:
    """Replace several label columns by one, with a JSON list of the names of the columns that are true."""
    columns = get_role_columns(query, "label")
    if len(columns) < 2:
        return rows
    quoted_tags = []
    for role, name in columns.items():
        cells = rows[role].fill_null("").str.strip_chars()
        is_true = cells.str.contains(TRUE_PATTERN)
        is_invalid = ~is_true & ~cells.str.contains(FALSE_PATTERN) & rows["skip_reason"].is_null()
        if is_invalid.any():
            raise CurlrunError(
                f"With several label columns, each is a tag, and must hold 0 or 1; "
                f"the column {name!r} of {query.path} has {cells.filter(is_invalid)[0][:80]!r}."
            )
        quoted_tags.append(pl.when(is_true).then(pl.lit(json.dumps(name, ensure_ascii=False))))
    tag_lists = pl.format("[{}]", pl.concat_str(quoted_tags, separator=", ", ignore_nulls=True))
    return rows.with_columns(label=tag_lists).drop(columns.keys() - {"label"})
