"""Scores a fitted classifier on a labelled input of any size, and counts each row that is not scored."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
import polars as pl
from sklearn.preprocessing import MultiLabelBinarizer

from curlrun.data.items import warn_about_lost_tokens
from curlrun.data.label_encoding import normalize_names, strip_zero_decimals
from curlrun.data.labelled import NO_LABEL_REASON
from curlrun.data.sources import DirectorySource, ItemSource
from curlrun.data.tags import format_tags, parse_tags
from curlrun.errors import CurlrunError
from curlrun.evaluation.classification import ClassificationMetrics, compute_classification_metrics
from curlrun.evaluation.multi_label import MultiLabelMetrics, compute_multi_label_metrics
from curlrun.inference.classifier import Answers, FittedClassifier
from curlrun.inference.streaming import apply_to_readable_items, report_image_errors

UNKNOWN_LABEL_REASON = "rows with a label that the model does not have"
UNREADABLE_REASON = "rows with an unreadable image"
TRAINED_REASON = "items that the model was trained on"
WORST_ERROR_COUNT = 20
MAX_ITEM_DESCRIPTION_LENGTH = 500


class Misclassification(TypedDict):
    row: int  # from 1, as in the output of predict
    item: str | None  # the start of a text, or the path of an image
    label: str
    predicted: str
    confidence: float  # in percent


class RowSummary(TypedDict):
    """The content of `curlrun score --json`, besides the metrics."""

    scored: int
    skipped: dict[str, int]  # by reason
    training_items_known: bool  # if False, the scored rows may include items that the model was trained on
    unknown_labels: dict[str, int]
    label_aliases: dict[str, str]  # a spelling in the input, and the class that it was matched to
    worst_errors: list[Misclassification]


class Score(ClassificationMetrics, RowSummary):
    """The score of a single-label classifier."""


class MultiLabelScore(MultiLabelMetrics, RowSummary):
    """The score of a multi-label classifier."""


@dataclass
class Scorer:
    """Predicts the labelled rows of `source`, and records what `RowSummary` reports."""

    classifier: FittedClassifier
    source: ItemSource
    label_counts: Counter[str] = field(default_factory=Counter)
    training_items_known: bool = True
    worst_errors: pl.DataFrame | None = None

    def __post_init__(self) -> None:
        if isinstance(self.source, DirectorySource):
            self.source.reject_split_directories()
        self.classes: list[str] = self.classifier.classes.astype(str).tolist()

    def score_labels(self) -> Score:
        """Compare the predictions with the `label` column. Only a few numbers are kept for each row."""
        class_indices = pl.col("label", "predicted").cast(pl.Enum(self.classes)).to_physical()
        batches = map(self._match_row_labels, self.source.iter_item_batches())
        rows = self._concatenate_rows(
            [chunk.select(class_indices, "confidence") for chunk in self._predict_rows(batches)]
        )
        true_indices, predicted_indices, confidences = (column.to_numpy() for column in rows)
        metrics = compute_classification_metrics(true_indices, predicted_indices, confidences, self.classes)
        return Score(**metrics, **self._summarize_rows(len(rows)))

    def score_tags(self, separator: str) -> MultiLabelScore:
        """As `score_labels`, for a multi-label classifier. A tag that it lacks counts as missed."""
        batches = (self._match_row_tags(batch, separator) for batch in self.source.iter_item_batches())
        rows = self._concatenate_rows([chunk.select("label", "predicted") for chunk in self._predict_rows(batches)])
        tag_lists = [parse_tags(column, separator).to_list() for column in rows]
        tags = list(dict.fromkeys([*self.classes, *itertools.chain.from_iterable(tag_lists[0])]))
        binarizer = MultiLabelBinarizer(classes=tags, sparse_output=True)
        true_tags, predicted_tags = (binarizer.fit_transform(lists).astype(bool).toarray() for lists in tag_lists)
        metrics = compute_multi_label_metrics(true_tags, predicted_tags, tags)
        return MultiLabelScore(**metrics, **self._summarize_rows(len(rows)))

    def _match_row_labels(self, batch: pl.DataFrame) -> pl.DataFrame:
        """Return the rows whose label is one of the classes, with that class as `label`."""
        rows = batch.with_columns(normalize_names(batch["label"]))
        rows = self.source.filter_rows(rows, pl.col("label").is_not_null(), NO_LABEL_REASON)
        self.label_counts.update(rows["label"])
        matches = _match_labels(rows["label"].unique().to_list(), self.classes)
        rows = self.source.filter_rows(rows, pl.col("label").is_in(list(matches)), UNKNOWN_LABEL_REASON)
        return rows.with_columns(pl.col("label").replace(matches))

    def _match_row_tags(self, batch: pl.DataFrame, separator: str) -> pl.DataFrame:
        """Return the rows with their tags in `label`, spelt and ordered as the classifier predicts them."""
        tag_lists = parse_tags(batch["label"], separator).to_list()
        tag_counts = Counter(itertools.chain.from_iterable(tag_lists))
        self.label_counts += tag_counts
        matches = _match_labels(list(tag_counts), self.classes)
        ranks = {tag: rank for rank, tag in enumerate(dict.fromkeys([*self.classes, *tag_counts]))}
        matched_lists = (sorted({matches.get(tag, tag) for tag in tags}, key=ranks.__getitem__) for tags in tag_lists)
        return batch.with_columns(label=format_tags(matched_lists, separator))

    def _predict_rows(self, batches: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Yield chunks with the fields of `Misclassification`, without the items that the model was trained on."""
        classifier = self.classifier
        source = self.source
        token_statistics = Counter[str]()

        def predict_items(items: Any) -> tuple[Answers, np.ndarray | None]:
            return classifier.predict(items, token_statistics=token_statistics), classifier.find_training_items(items)

        image_errors: list[str] = []
        item_count = 0
        for batch in batches:
            item_count += len(batch)
            for rows, (answers, is_trained) in apply_to_readable_items(predict_items, source, batch, image_errors):
                predictions = rows.select(
                    "row",
                    _describe_items(source, rows).alias("item"),
                    "label",
                    predicted=classifier.format_labels(answers.label),
                    confidence=pl.Series(answers.confidence, dtype=pl.Float64),
                )
                if is_trained is None:
                    self.training_items_known = False
                else:
                    predictions = source.filter_rows(predictions, pl.Series(~is_trained), TRAINED_REASON)
                self._update_worst_errors(predictions)
                yield predictions
        source.skipped_counts += Counter({UNREADABLE_REASON: len(image_errors)})
        report_image_errors(image_errors, item_count)
        warn_about_lost_tokens(token_statistics)

    def _update_worst_errors(self, predictions: pl.DataFrame) -> None:
        errors = predictions.filter(pl.col("label") != pl.col("predicted"))
        errors = errors if self.worst_errors is None else pl.concat([self.worst_errors, errors])
        self.worst_errors = errors.sort("confidence", descending=True, maintain_order=True).head(WORST_ERROR_COUNT)

    def _concatenate_rows(self, chunks: list[pl.DataFrame]) -> pl.DataFrame:
        """Raise `CurlrunError` if there is no row."""
        if sum(map(len, chunks)):
            return pl.concat(chunks)
        summary = self._summarize_rows(0)
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in summary["skipped"].items()) or "it is empty"
        labels = list(summary["unknown_labels"])[:5]
        examples = f" Its labels include {labels}; the model's, {self.classes[:5]}." if labels else ""
        raise CurlrunError(f"{self.source.path} has no row to score: {reasons}.{examples}")

    def _summarize_rows(self, scored_count: int) -> RowSummary:
        matches = _match_labels(list(self.label_counts), self.classes)
        errors = self.worst_errors
        error_rows: list[Any] = [] if errors is None else errors.with_columns(pl.col("confidence") * 100).to_dicts()
        return RowSummary(
            scored=scored_count,
            skipped=dict(self.source.skipped_counts),
            training_items_known=self.training_items_known,
            unknown_labels={label: count for label, count in self.label_counts.most_common() if label not in matches},
            label_aliases={label: name for label, name in matches.items() if label != name},
            worst_errors=error_rows,
        )


def _match_labels(labels: list[str], classes: list[str]) -> dict[str, str]:
    """Return the class of each label that has one: the same name, or the only one that differs by case or by ".0"."""

    def list_keys(names: list[str]) -> list[str]:
        return strip_zero_decimals(normalize_names(pl.Series(names, dtype=pl.String))).str.to_lowercase().to_list()

    class_keys = list_keys(classes)
    key_counts = Counter(class_keys)
    by_key = {key: name for key, name in zip(class_keys, classes, strict=True) if key_counts[key] == 1}
    matches = {label: by_key[key] for label, key in zip(labels, list_keys(labels), strict=True) if key in by_key}
    return matches | {label: label for label in set(labels).intersection(classes)}


def _describe_items(source: ItemSource, rows: pl.DataFrame) -> pl.Expr:
    if isinstance(source, DirectorySource):
        return pl.col("name")
    if rows["item"].dtype == pl.Struct:
        return pl.col("item").struct.field("path")
    return pl.col("item").str.head(MAX_ITEM_DESCRIPTION_LENGTH) if source.kind == "text" else pl.lit(None, pl.String)
