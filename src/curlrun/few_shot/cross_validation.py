"""Cross-validation, and what is estimated from it: the forecast and the calibration."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy.special
import scipy.stats

from curlrun.few_shot.examples import Examples
from curlrun.few_shot.head import FittedHead, compute_balanced_weights, compute_log_losses, fit_logit_scale
from curlrun.inference.forecast import Forecast, OutOfFoldPredictions

FOLD_COUNT = 5
NO_FOLD = -1
SIGNIFICANCE_LEVEL = 0.1  # of the one-sided test that rejects fine-tuning
LOG_LOSS_TOLERANCE = 0.01
MAX_CONFUSION_COUNT = 5
MIN_FORECAST_ITEM_COUNT = 16
MAX_UNTESTABLE_FRACTION = 0.5  # of the labelled items, in classes of which no item can be tested
INTERVAL_INFLATION = 1.45  # folds share training items, which up to doubles the binomial variance
LEARNING_CURVE_EXPONENT = 1.5  # a class's odds of a correct prediction grow at most as this power of its size


@dataclass(frozen=True)
class CrossValidationResult:
    """The index, true class, group, class scores and nearest-label similarity of each validation item."""

    item_indices: np.ndarray
    class_indices: np.ndarray
    group_ids: np.ndarray
    scores: np.ndarray
    similarities: np.ndarray

    @property
    def is_correct(self) -> np.ndarray:
        return self.scores.argmax(1) == self.class_indices

    def standardise_scores(self) -> Self:
        return replace(self, scores=self.scores / max(self.scores.std(), 1e-9))

    def fit_logit_scale(self) -> float:
        """Return the inverse temperature. Each group of related items is one observation."""
        row_weights = 1 / np.bincount(self.group_ids)[self.group_ids]
        return fit_logit_scale(self.scores, self.class_indices, row_weights)

    def compute_balanced_loss(self) -> float:
        """Return the calibrated log loss, with equal weight for each class."""
        losses = compute_log_losses(self.fit_logit_scale() * self.scores, self.class_indices)
        return float(losses @ compute_balanced_weights(self.class_indices))

    def is_significantly_worse(self, baseline: Self) -> bool:
        """Return the outcome of a paired test of the balanced accuracies, on the items that both results contain."""
        _, rows, baseline_rows = np.intersect1d(self.item_indices, baseline.item_indices, return_indices=True)
        differences = self.is_correct[rows].astype(int) - baseline.is_correct[baseline_rows]
        totals = np.bincount(self.group_ids[rows], differences * compute_balanced_weights(self.class_indices[rows]))
        return bool(totals.sum() < scipy.special.ndtri(SIGNIFICANCE_LEVEL) * np.linalg.norm(totals))

    def is_no_worse(self, baseline: Self) -> bool:
        """Return whether neither the balanced accuracy nor the balanced log loss is worse, on the same items."""
        row_weights = compute_balanced_weights(self.class_indices)
        accuracy_change = (self.is_correct.astype(int) - baseline.is_correct) @ row_weights
        loss_change = self.compute_balanced_loss() - baseline.compute_balanced_loss()
        return bool(accuracy_change > -1e-9 and loss_change <= LOG_LOSS_TOLERANCE)


def assign_folds(examples: Examples, seed: int) -> np.ndarray:
    """Return a stratified fold index for each labelled item, which is equal for the items of a group.

    A group has `NO_FOLD` if the encoder was trained on one of its items, or if a class would have no training item.
    """
    class_indices = examples.class_indices[examples.labelled_indices]
    group_ids = examples.group_ids
    group_sizes = np.bincount(group_ids)
    by_class_size = np.argsort(examples.class_sizes[class_indices], kind="stable")
    _, rarest_rows = np.unique(group_ids[by_class_size], return_index=True)
    rarest_classes = class_indices[by_class_size][rarest_rows]
    random_keys = np.random.default_rng(seed).random(len(group_sizes))
    order = np.lexsort([random_keys, group_sizes, rarest_classes])
    is_untrained = np.bincount(group_ids, examples.is_trained) == 0
    order = order[is_untrained[order]]
    group_folds = np.full(len(group_sizes), NO_FOLD)
    group_folds[order] = np.arange(len(order)) % FOLD_COUNT
    labelled_classes, first_rows = np.unique(class_indices, return_index=True)
    for fold_index in range(FOLD_COUNT):
        training_counts = np.bincount(class_indices, group_folds[group_ids] != fold_index)
        unfitted_rows = first_rows[training_counts[labelled_classes] == 0]
        group_folds[group_ids[unfitted_rows]] = NO_FOLD
    return group_folds[group_ids]


def estimate_accuracy_gain(examples: Examples, final_head: FittedHead, fold_heads: list[FittedHead]) -> float:
    """Return how much leave-one-out accuracy rises from a fold's training items to all items, shrunk by its noise."""
    gains = []
    variances = []
    for fold_head in fold_heads:
        row_ids, rows, fold_rows = np.intersect1d(final_head.row_ids, fold_head.row_ids, return_indices=True)
        class_indices = row_ids % examples.class_count
        row_weights = examples.class_sizes[class_indices] / np.bincount(class_indices)[class_indices]
        differences = final_head.is_correct[rows].astype(int) - fold_head.is_correct[fold_rows]
        terms = differences * row_weights / examples.class_sizes.sum()
        gains.append(terms.sum())
        variances.append(np.square(terms).sum() / len(fold_heads))
    gain = float(np.mean(gains))
    return gain**3 / (gain**2 + float(np.mean(variances))) if gain > 0 else 0.0


def compute_out_of_fold_predictions(result: CrossValidationResult | None, logit_scale: float) -> OutOfFoldPredictions:
    if result is None:
        return OutOfFoldPredictions(np.zeros(0), np.zeros(0, bool), np.zeros(0))
    order = np.random.default_rng(0).permutation(len(result.group_ids))
    rows = order[np.unique(result.group_ids[order], return_index=True)[1]]
    scores = result.scores[rows]
    confidences = scipy.special.softmax(logit_scale * scores, 1).max(1)
    return OutOfFoldPredictions(confidences, result.is_correct[rows], result.similarities[rows], scores.argmax(1))


def compute_forecast(
    examples: Examples, folds: np.ndarray, result: CrossValidationResult | None, accuracy_gain: float
) -> Forecast:
    """Estimate the accuracy on new items that have the class frequencies of the labelled items."""
    labels = examples.classes.tolist()
    class_fractions = examples.class_sizes / examples.class_sizes.sum()
    testable_counts = np.bincount(
        examples.class_indices[examples.labelled_indices],
        examples.item_weights * (folds != NO_FOLD),
        examples.class_count,
    )
    untestable_fraction = class_fractions[testable_counts == 0].sum()
    forecast = Forecast(
        tested=len(np.unique(examples.duplicate_ids[result.item_indices])) if result else 0,
        confusions=_count_confusions(result, labels) if result else [],
        majority_baseline=100 * float(class_fractions.max()),
        trained_count=int(examples.is_trained.sum()),
    )
    if not result or forecast.tested < MIN_FORECAST_ITEM_COUNT or untestable_fraction > MAX_UNTESTABLE_FRACTION:
        return replace(forecast, reason=_explain_missing_forecast(examples, forecast))

    item_weights = examples.item_weights[result.item_indices]
    row_weights = item_weights * class_fractions[result.class_indices] / testable_counts[result.class_indices]
    accuracy = np.average(result.is_correct, weights=row_weights)
    low, high = _compute_interval(min(accuracy + accuracy_gain, 1), row_weights, result.group_ids)
    odds_ratio = _bound_small_class_odds_ratio(examples, class_fractions)
    high = odds_ratio * high / (1 - high + odds_ratio * high)

    tested_classes, class_ranks = np.unique(result.class_indices, return_inverse=True)
    balanced_weights = item_weights / np.bincount(class_ranks, item_weights)[class_ranks]
    recalls = np.bincount(class_ranks, balanced_weights * result.is_correct).clip(max=1)
    balanced_low, _ = _compute_interval(recalls.mean(), balanced_weights, result.group_ids)
    return replace(
        forecast,
        accuracy=100 * float(accuracy),
        low=100 * float(min(low, accuracy) * (1 - untestable_fraction)),
        high=100 * float(high + (1 - high) * untestable_fraction),
        balanced_accuracy=100 * float(recalls.mean()),
        recalls={labels[index]: 100 * float(recall) for index, recall in zip(tested_classes, recalls, strict=True)},
        is_above_chance=bool(balanced_low > 1 / np.count_nonzero(testable_counts)),
    )


def _compute_interval(accuracy: float, row_weights: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Return an inflated 95% Clopper–Pearson interval, for Kish's effective number of groups."""
    group_weights = np.bincount(group_ids, row_weights / row_weights.sum())
    count = 1 / np.square(group_weights).sum()
    correct_count = accuracy * count
    low = scipy.special.betaincinv(correct_count, count - correct_count + 1, 0.025) if accuracy > 0 else 0
    high = scipy.special.betaincinv(correct_count + 1, count - correct_count, 0.975) if accuracy < 1 else 1
    return np.clip(accuracy + INTERVAL_INFLATION * (np.array([low, high]) - accuracy), 0, 1)


def _bound_small_class_odds_ratio(examples: Examples, class_fractions: np.ndarray) -> float:
    """Return the most that a fold loses in classes that are too small for `estimate_accuracy_gain` to measure it."""
    sizes = examples.class_sizes.round().clip(2)
    log_ratios = np.where(sizes < FOLD_COUNT, np.log(sizes / (sizes - 1)), 0)
    return float(np.exp(LEARNING_CURVE_EXPONENT * log_ratios @ class_fractions))


def _explain_missing_forecast(examples: Examples, forecast: Forecast) -> str:
    if not examples.are_training_items_known:
        return "the encoder does not record the items that it was trained on, so no labelled item can be tested"
    if forecast.trained_count:
        return (
            f"the encoder was trained on {forecast.trained_count:,} of the {len(examples.labelled_indices):,} labelled "
            f"items, and the others are too few or cover too few classes. Label at least {MIN_FORECAST_ITEM_COUNT} "
            "new items, of all classes"
        )
    if forecast.tested < MIN_FORECAST_ITEM_COUNT:
        return (
            f"there are too few labels. {forecast.tested} distinct items can be tested, and at least "
            f"{MIN_FORECAST_ITEM_COUNT} are required"
        )
    return "most items are in classes that have only one item or one group, which cannot be tested"


def _count_confusions(result: CrossValidationResult, labels: list[Any]) -> list[tuple[Any, Any, int]]:
    """Return the most frequently confused pairs of labels. Ties are broken by the most negative margin."""
    true_scores = result.scores[np.arange(len(result.scores)), result.class_indices]
    order = np.argsort(true_scores - result.scores.max(1))
    error_rows = order[~result.is_correct[order]]
    class_pairs = np.stack([result.class_indices, result.scores.argmax(1)], 1)
    pairs = np.sort(class_pairs)[error_rows]
    pair_counts = Counter(map(tuple, pairs.tolist())).most_common(MAX_CONFUSION_COUNT)
    return [(labels[first], labels[second], count) for (first, second), count in pair_counts]
