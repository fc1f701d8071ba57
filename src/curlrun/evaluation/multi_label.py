"""The metrics of multi-label predictions, from boolean matrices of rows by tags. Each rate is in percent."""

from typing import Any, TypedDict

import numpy as np
import scipy.special

from curlrun.evaluation.classification import ClassMetrics


class MultiLabelMetrics(TypedDict):
    micro_f1: float
    low: float  # of the 95% interval of `micro_f1`
    high: float
    micro_precision: float
    micro_recall: float
    macro_f1: float  # of the tags that occur or are predicted
    exact_match: float  # the fraction of rows with exactly the right tags
    constant_baseline: float  # the highest micro-F1 of predicting the same tags for every row
    classes: list[ClassMetrics]


def compute_multi_label_metrics(
    true_tags: np.ndarray,
    predicted_tags: np.ndarray,
    labels: list[Any],
    row_weights: np.ndarray | None = None,
    group_ids: np.ndarray | None = None,
) -> MultiLabelMetrics:
    """`labels` names the columns. For the interval, the rows with equal `group_ids` are one observation."""
    row_weights = np.ones(len(true_tags)) if row_weights is None else row_weights
    group_ids = np.arange(len(true_tags)) if group_ids is None else group_ids
    hits = true_tags & predicted_tags
    hit_counts, true_counts, predicted_counts = (
        np.einsum("r,rt->t", row_weights, matrix) for matrix in (hits, true_tags, predicted_tags)
    )
    classes = [
        ClassMetrics(
            label=label,
            precision=_compute_percentage(hit_count, predicted_count),
            recall=_compute_percentage(hit_count, true_count),
            f1=_compute_percentage(2 * hit_count, true_count + predicted_count),
            support=round(true_count),
        )
        for label, hit_count, true_count, predicted_count in zip(
            labels, hit_counts, true_counts, predicted_counts, strict=True
        )
    ]
    low, high = _compute_f1_interval(
        np.bincount(group_ids, row_weights * hits.sum(1)),
        np.bincount(group_ids, row_weights * (true_tags | predicted_tags).sum(1)),
    )
    constant_hit_counts = np.sort(true_counts)[::-1].cumsum()
    constant_predicted_counts = row_weights.sum() * np.arange(1, len(labels) + 1)
    return MultiLabelMetrics(
        micro_f1=_compute_percentage(2 * hit_counts.sum(), true_counts.sum() + predicted_counts.sum()) or 0.0,
        low=low,
        high=high,
        micro_precision=_compute_percentage(hit_counts.sum(), predicted_counts.sum()) or 0.0,
        micro_recall=_compute_percentage(hit_counts.sum(), true_counts.sum()) or 0.0,
        macro_f1=float(np.mean([row["f1"] for row in classes if row["f1"] is not None] or [0])),
        exact_match=100 * float(np.average((true_tags == predicted_tags).all(1), weights=row_weights)),
        constant_baseline=200 * float(np.max(constant_hit_counts / (constant_predicted_counts + true_counts.sum()))),
        classes=classes,
    )


def _compute_f1_interval(intersection_sizes: np.ndarray, union_sizes: np.ndarray) -> list[float]:
    """Return a 95% interval, from the sizes of the intersection and union of each group's true and predicted tags.

    F1 is 2J / (1 + J) for the Jaccard index J, which is a proportion. Its Clopper–Pearson interval is taken at the
    effective sample size of a clustered sample (Korn and Graubard 1998).
    """
    if not union_sizes.any():
        return [0.0, 100.0]
    jaccard = intersection_sizes.sum() / union_sizes.sum()
    variance = np.square(intersection_sizes - jaccard * union_sizes).sum() / union_sizes.sum() ** 2
    count = np.count_nonzero(union_sizes)
    if variance > 1e-12:
        count = min(jaccard * (1 - jaccard) / variance, union_sizes.sum())
    hit_count = jaccard * count
    low = scipy.special.betaincinv(hit_count, count - hit_count + 1, 0.025) if jaccard > 0 else 0
    high = scipy.special.betaincinv(hit_count + 1, count - hit_count, 0.975) if jaccard < 1 else 1
    return [200 * float(bound / (1 + bound)) for bound in (low, high)]


def _compute_percentage(numerator: float, denominator: float) -> float | None:
    return 100 * float(numerator / denominator) if denominator else None
