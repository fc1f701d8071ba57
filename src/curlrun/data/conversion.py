"""Converts Python objects to `Items`."""

import os
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
import polars as pl
import torch
from PIL import Image

from curlrun.data.images import SixteenBitScaling, decode_images, has_image_suffix
from curlrun.data.items import Arrays, Items, Kind, Texts
from curlrun.data.label_encoding import is_missing_value
from curlrun.data.pixels import ImageResize
from curlrun.errors import CurlrunError

KIND_SAMPLE_SIZE = 100
DEFAULT_IMAGE_SHAPE = (32, 32, 3)
VALIDATION_CHUNK_SIZE = 2**14


def infer_item_kind(values: Any) -> Kind:
    """Return the kind of a sequence of items. Strings are images if most of the first ones have an image suffix."""
    sample = list(values[:KIND_SAMPLE_SIZE])
    if not sample or isinstance(sample[0], str):
        image_count = sum(has_image_suffix(str(value)) for value in sample)
        return "image" if 2 * image_count > len(sample) else "text"
    return "image" if isinstance(sample[0], os.PathLike | Image.Image | bytes) or np.ndim(sample[0]) > 1 else "vector"


def convert_items(
    values: Any,
    kind: Kind | None = None,
    shape: Sequence[int] | None = None,
    sixteen_bit_scaling: SixteenBitScaling = "adaptive",
    resize: ImageResize | None = None,
) -> Items:
    """Convert strings, images in any form, or vectors to `Items`.

    `kind` defaults to `infer_item_kind(values)`. `shape` is that of one item: images are resized to it, and vectors
    must match it. For images it defaults to the shape of the first array, or else to `DEFAULT_IMAGE_SHAPE`.
    """
    values = convert_to_sequence(values)
    values = values if isinstance(values, np.ndarray) else list(values)
    kind = kind or infer_item_kind(values)
    if kind == "text":
        return _convert_texts(list(values))
    if kind == "vector":
        return _convert_vectors(values, shape)
    if shape is None:
        shape = getattr(values[0], "shape", DEFAULT_IMAGE_SHAPE)
    return Arrays(np.concatenate(list(decode_images(values, shape[0], shape[1], sixteen_bit_scaling, resize))))


def convert_to_sequence(values: Any) -> Any:
    """Return an object that iterates over the items in order. A data frame would iterate over its columns."""
    if isinstance(values, Mapping | Set):
        raise CurlrunError(f"A {type(values).__name__} has no rows: pass the items as a list.")
    if isinstance(values, torch.Tensor):
        return values.detach().to("cpu", torch.float32 if values.dtype == torch.bfloat16 else None).numpy()
    if isinstance(values, np.ndarray) and values.dtype.kind in "OU" and values.shape[1:] == (1,):
        cells = values  # one column, as a ColumnTransformer passes it on
    elif hasattr(values, "columns") and hasattr(values, "to_numpy"):
        cells = values.to_numpy()
    else:
        return values
    if not any(isinstance(cell, str | os.PathLike | Image.Image | np.ndarray | list) for cell in cells[:1].flat):
        return cells
    if cells.shape[1] != 1:
        raise CurlrunError(f"The data frame has {cells.shape[1]} columns, not all numeric: pass the items' column.")
    return list(cells[:, 0])


def join_text_frame(values: Any) -> Any:
    """Return a text for each row of a data frame of several text columns, and any other `values` unchanged."""
    if len(getattr(values, "columns", ())) < 2 or (texts := _convert_text_columns(values.to_numpy())) is None:
        return values
    return join_text_columns(texts).fill_null("").to_list()


def join_text_columns(columns: pl.DataFrame) -> pl.Series:
    """Return each row's non-empty cells as one text, with a line for each; or null if all are empty."""
    cells = pl.all().str.strip_chars().replace("", None)
    return columns.select(pl.concat_str(cells, separator="\n", ignore_nulls=True).replace("", None)).to_series()


def _convert_text_columns(cells: np.ndarray) -> pl.DataFrame | None:
    """Return the matrix `cells` as a frame if it has texts, and no other values except missing ones."""
    if cells.dtype != object or not any(isinstance(cell, str) for cell in cells.flat):
        return None
    if not all(isinstance(cell, str) or is_missing_value(cell) for cell in cells.flat):
        return None
    columns = [[cell if isinstance(cell, str) else "" for cell in column] for column in cells.T]
    if "image" in map(infer_item_kind, columns):
        return None
    return pl.DataFrame([_convert_texts(column).texts.alias(str(index)) for index, column in enumerate(columns)])


def validate_vectors(vectors: np.ndarray, source_name: str) -> None:
    """Raise `CurlrunError` unless `vectors` is a numeric matrix that is finite in float32."""
    if vectors.ndim != 2 or not vectors.size or vectors.dtype.kind not in "fiub":
        raise CurlrunError(
            f"{source_name} must hold numbers as (rows, features); got {vectors.dtype} of shape {vectors.shape}."
        )
    for start in range(0, len(vectors), VALIDATION_CHUNK_SIZE):
        is_finite = (np.abs(vectors[start : start + VALIDATION_CHUNK_SIZE]) <= np.finfo(np.float32).max).all(1)
        if not is_finite.all():
            raise CurlrunError(f"{source_name} holds NaN or infinity, first in row {start + int(is_finite.argmin())}.")


def _convert_texts(texts: list[Any]) -> Texts:
    if invalid_values := [text for text in texts if not isinstance(text, str)]:
        raise CurlrunError(f"This encoder takes strings, but was given a {type(invalid_values[0]).__name__}.")
    try:
        return Texts(pl.Series(texts, dtype=pl.String))
    except UnicodeError as error:
        raise CurlrunError(f"A text is not valid Unicode: {error}.") from error


def _convert_vectors(values: Any, shape: Sequence[int] | None) -> Arrays:
    try:
        vectors = np.asarray(values if isinstance(values, np.ndarray) else list(map(convert_to_sequence, values)))
        if vectors.dtype == object:  # from a data frame whose columns differ in dtype
            vectors = np.array(vectors.tolist(), np.float64)
    except (TypeError, ValueError) as error:
        raise CurlrunError("The vectors differ in length, or have a missing or non-numeric value.") from error
    validate_vectors(vectors, "The input")
    if shape is not None and vectors.shape[1] != shape[0]:
        raise CurlrunError(f"This encoder takes vectors of {shape[0]} features, not {vectors.shape[1]}.")
    return Arrays(vectors)
