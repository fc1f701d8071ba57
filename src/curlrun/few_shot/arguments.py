"""Validates the per-row arguments of `FewShotClassifier.fit`: missing labels, tags, groups and sample weights."""

import itertools
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
import scipy.sparse
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from curlrun.data.class_names import reject_misspelt_classes
from curlrun.data.conversion import convert_to_sequence, infer_item_kind
from curlrun.data.label_encoding import is_missing_value
from curlrun.data.labelled import infer_missing_labels
from curlrun.data.tags import SEPARATORS, TagFormat, detect_separator, parse_tags, reject_tag_lists
from curlrun.errors import CurlrunError, Hint
from curlrun.evaluation.labels import convert_labels, validate_labels
from curlrun.limits import LIMITS, Limit, check_limit

MAX_REPEAT_COUNT = 10
SORT_FEATURE_COUNT = 32
TAG_COLLECTION_TYPES = (list, tuple, set, frozenset, np.ndarray, pl.Series)


class LabelledRows(NamedTuple):
    """Each field has one entry for each row."""

    items: Any
    labels: np.ndarray  # or, for multi-label classification, a boolean matrix
    group_ids: np.ndarray | None
    weights: np.ndarray | None

    def drop_zero_weights(self) -> Self:
        return self if self.weights is None else self.select_rows(np.flatnonzero(self.weights))

    def select_rows(self, indices: np.ndarray) -> Self:
        items = self.items if isinstance(self.items, np.ndarray) else list(self.items)
        return type(self)(
            items[indices] if isinstance(items, np.ndarray) else [items[index] for index in indices],
            self.labels[indices],
            None if self.group_ids is None else self.group_ids[indices],
            None if self.weights is None else self.weights[indices],
        )


@dataclass(frozen=True)
class FitArguments:
    """The arguments of `fit`, and the estimator's parameters that affect their meaning."""

    items: Any
    y: Any
    unlabelled: Any  # it is `items` if the caller passed `X` twice
    sample_weight: Any
    groups: Any
    missing_labels: Collection[Any] | None
    names: Any
    multi_label: bool | str | None

    @property
    def is_multi_label(self) -> bool:
        return has_tag_structure(self.y) if self.multi_label is None else bool(self.multi_label)

    def split_labelled_rows(self) -> tuple[LabelledRows, Any]:
        """Return the rows that have a label and a positive weight, and the unlabelled items."""
        if self.y is None:
            return LabelledRows([], np.array([], str), None, None), self._collect_unlabelled_items()
        y = column_or_1d(convert_labels(convert_to_sequence(self.y)), warn=True)
        labels = validate_labels(y, "y", len(self.items))
        check_classification_targets(labels)
        if self.multi_label is None and labels.dtype.kind == "U":
            reject_tag_lists(set(labels.tolist()))
        rows = self._build_rows(labels)
        unlabelled = self.unlabelled
        is_missing = _mask_missing_labels(labels, self.missing_labels, self.unlabelled is self.items)
        if labels.dtype.kind == "U" and (is_empty := ~is_missing & (np.char.strip(labels) == "")).any():
            raise CurlrunError(f"y has a missing label (an empty string) in row {is_empty.argmax()}.")
        if is_missing.any():
            unlabelled = [*itertools.compress(self.items, is_missing), *self._get_other_items()]
            rows = rows.select_rows(np.flatnonzero(~is_missing))
        rows = rows.drop_zero_weights()
        check_limit(Limit.FEW_SHOT_ITEMS, len(rows.labels))
        if not isinstance(self.names, bool):
            reject_misspelt_classes(self.names, set(rows.labels.tolist()))
        return _canonicalize_vectors(rows) if infer_item_kind(self.items) == "vector" else rows, unlabelled

    def encode_tagged_rows(self) -> tuple[LabelledRows, np.ndarray, TagFormat]:
        """Return the rows that have a positive weight, the tag of each label column, and the format of `y`."""
        if self.y is None or self.missing_labels or self.unlabelled is self.items:
            raise CurlrunError("A multi-label classifier requires the tags of every item in X, which may be none.")
        if self.unlabelled is not None:
            warnings.warn("A multi-label classifier does not use unlabelled items.", stacklevel=3)
        separator = self.multi_label if isinstance(self.multi_label, str) else None
        column_names = self.names if isinstance(self.names, list | tuple) else None
        indicators, tags, tag_format = encode_tags(self.y, len(self.items), separator, column_names)
        if not isinstance(self.names, bool):
            reject_misspelt_classes(self.names, set(tags.tolist()))
            if not tag_format.is_indicator:
                indicators, tags = add_named_tags(indicators, tags, self.names)
            elif unknown_names := set(self.names).difference(tags.tolist()):
                raise CurlrunError(f"names has {unknown_names.pop()!r}, which is not a column of y.")
        rows = self._build_rows(indicators).drop_zero_weights()
        if not rows.labels.any():
            raise CurlrunError("No item has a tag.")
        return rows, tags, tag_format

    def _build_rows(self, labels: np.ndarray) -> LabelledRows:
        weights = validate_sample_weights(self.sample_weight, len(labels))
        return LabelledRows(self.items, labels, _encode_groups(self.groups, len(labels)), weights)

    def _collect_unlabelled_items(self) -> list[Any]:
        """Return all items of a fit without labels."""
        if isinstance(self.names, bool):
            raise CurlrunError(
                "fit requires y to be passed, but the target y is None.",
                Hint("To fit without labels, list the classes in {}.", "names"),
            )
        if self.sample_weight is not None or self.groups is not None:
            raise CurlrunError("sample_weight and groups apply to labelled items, but y is None.")
        return [*self.items, *self._get_other_items()]

    def _get_other_items(self) -> Any:
        return () if self.unlabelled is None or self.unlabelled is self.items else convert_to_sequence(self.unlabelled)


def _canonicalize_vectors(rows: LabelledRows) -> LabelledRows:
    """Sort vectors by their first features, and replace small integer weights by repeated rows, which share a group.

    scikit-learn requires that a fit with integer weights equals a fit to repeated rows in any order.
    """
    rows = rows.select_rows(np.lexsort(rows.items[:, :SORT_FEATURE_COUNT].T))
    weights = rows.weights
    if weights is None or (weights % 1).any():
        return rows
    if weights.max() > MAX_REPEAT_COUNT or weights.sum() > LIMITS[Limit.FEW_SHOT_ITEMS]:
        return rows
    indices = np.arange(len(weights))
    rows = rows._replace(group_ids=indices if rows.group_ids is None else rows.group_ids, weights=None)
    return rows.select_rows(indices.repeat(weights.astype(int)))


def has_tag_structure(y: Any) -> bool:
    """Return whether `y` is a matrix of several columns, or has a collection other than of one label in a row."""
    if len(getattr(y, "shape", ())) == 2:
        return y.shape[1] > 1
    return isinstance(y, Collection) and any(isinstance(row, TAG_COLLECTION_TYPES) and len(row) != 1 for row in y)


def encode_tags(
    y: Any, row_count: int, separator: str | None, column_names: Sequence[Any] | None
) -> tuple[np.ndarray, np.ndarray, TagFormat]:
    """Return a boolean matrix of shape (row_count, tag_count), the tag of each column, and the format of `y`.

    `y` is an indicator matrix; or it has, for each row, a collection of tags or a string of tags between `separator`.
    `column_names` are the tags of a matrix that is not a data frame. They default to the column indices.
    """
    matrix = _convert_indicator_matrix(y)
    if matrix is None:
        tag_lists, separator = _convert_tag_lists(y, separator)
        tags, tag_indices = np.unique(convert_labels([tag for row in tag_lists for tag in row]), return_inverse=True)
        check_tag_limits(len(tag_lists), len(tags))
        indicators = np.zeros((len(tag_lists), len(tags)), bool)
        indicators[np.arange(len(tag_lists)).repeat(list(map(len, tag_lists))), tag_indices] = True
    else:
        indicators = matrix
        tags = np.array(list(getattr(y, "columns", column_names or range(matrix.shape[1]))))
        if len(set(tags.tolist())) != matrix.shape[1]:
            raise CurlrunError(
                f"y has {matrix.shape[1]} columns, but {len(set(tags.tolist()))} distinct tags are named."
            )
    if len(indicators) != row_count:
        raise CurlrunError(f"y must hold the tags of each of the {row_count} rows; got {len(indicators)} rows.")
    return indicators, tags, TagFormat(separator or SEPARATORS[0], matrix is not None)


def check_tag_limits(row_count: int, tag_count: int) -> None:
    check_limit(Limit.FEW_SHOT_CLASSES, tag_count)
    check_limit(Limit.TAG_CELLS, row_count * tag_count)


def _convert_indicator_matrix(y: Any) -> np.ndarray | None:
    """Return `y` as a boolean matrix, or None if it is lists of tags. Equally long lists of 0 and 1 are a matrix."""
    if len(getattr(y, "shape", ())) != 2:
        is_nested = isinstance(y, list) and all(isinstance(row, list | tuple) for row in y)
        is_matrix = is_nested and len(set(map(len, y))) == 1 and all(row and set(row) <= {0, 1} for row in y)
        return np.array(y, bool) if is_matrix else None
    check_tag_limits(*y.shape)
    cells = y.toarray() if scipy.sparse.issparse(y) else np.asarray(convert_to_sequence(y))
    if cells.ndim != 2 or cells.dtype.kind == "U":
        return None
    if cells.dtype == object:
        cells = np.where(np.vectorize(is_missing_value)(cells), np.nan, cells)
    if len(invalid_cells := cells[(cells != 0) & (cells != 1)].tolist()):
        raise CurlrunError(f"y is an indicator matrix, whose cells must be 0 or 1; got {invalid_cells[0]!r}.")
    return cells.astype(bool)


def _convert_tag_lists(y: Any, separator: str | None) -> tuple[list[list[Any]], str]:
    """Return the tags of each row, and the separator. A missing value is a row without tags."""
    if hasattr(y, "columns") and len(y.columns) > 1:
        raise CurlrunError("y is an indicator matrix, whose cells must be 0 or 1; got strings.")
    rows = list(convert_to_sequence(y))
    strings = pl.Series([row if isinstance(row, str) else None for row in rows], dtype=pl.String)
    separator = separator or detect_separator(strings)
    tag_lists = parse_tags(strings, separator).to_list()
    for row, tags in zip(rows, tag_lists, strict=True):
        if not isinstance(row, str):
            values = row if isinstance(row, TAG_COLLECTION_TYPES) else [row]
            tags += [value for value in values if not is_missing_value(value) and value != ""]
    return tag_lists, separator


def add_named_tags(indicators: np.ndarray, tags: np.ndarray, names: Collection[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrix and the sorted tags, with an empty column for each of `names` that no row has."""
    all_tags, columns = np.unique(convert_labels([*tags.tolist(), *names], "names"), return_inverse=True)
    check_tag_limits(len(indicators), len(all_tags))
    extended_indicators = np.zeros((len(indicators), len(all_tags)), bool)
    extended_indicators[:, columns[: len(tags)]] = indicators
    return extended_indicators, all_tags


def _encode_groups(groups: Any, row_count: int) -> np.ndarray | None:
    """Return an id from 0 for each row."""
    if groups is None:
        return None
    values = np.asarray(convert_to_sequence(groups), object)
    if values.shape not in [(row_count,), (row_count, 1)]:
        raise CurlrunError(f"groups must hold one value for each of the {row_count} rows; got shape {values.shape}.")
    return np.unique(validate_labels(values.ravel(), "groups", row_count), return_inverse=True)[1]


def validate_sample_weights(sample_weight: Any, row_count: int) -> np.ndarray | None:
    """Return a finite, non-negative float64 weight for each row."""
    if sample_weight is None:
        return None
    weights = np.asarray(convert_to_sequence(sample_weight), np.float64)
    if weights.shape != (row_count,):
        raise CurlrunError(
            f"sample_weight must hold one number for each of the {row_count} rows; got shape {weights.shape}."
        )
    if len(invalid_rows := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        row = invalid_rows[0]
        raise CurlrunError(f"sample_weight must be finite and non-negative; got {weights[row]} in row {row}.")
    if not weights.any():
        raise CurlrunError("sample_weight is zero in every row.")
    return weights


def _mask_missing_labels(labels: np.ndarray, missing_labels: Collection[Any] | None, is_expected: bool) -> np.ndarray:
    """Return which `labels` mean "no label". A conventional marker that the caller did not announce is an error."""
    if missing_labels is not None:
        return np.array([label in missing_labels for label in labels.tolist()], bool)
    texts = labels.astype(str)
    markers = infer_missing_labels(Counter(texts.tolist()), is_expected)
    is_missing = np.isin(texts, markers)
    if markers and not is_expected:
        raise CurlrunError(
            f"y has {is_missing.sum():,} labels that conventionally mean no label: {', '.join(markers)}.",
            Hint(
                "To use their items as unlabelled items, pass {}.",
                "missing_labels",
                np.unique(labels[is_missing]).tolist(),
            ),
            Hint("If they are classes, pass {}.", "missing_labels", []),
        )
    return is_missing
