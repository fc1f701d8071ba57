"""The metrics by which a run is compared: with other runs (`eval.figure`), and with its baselines."""

import math
from typing import Literal, NamedTuple

from curlrun.config.metric_keys import MetricKey, format_interval_key
from curlrun.evaluation.geometry import GEOMETRY_METRICS
from curlrun.evaluation.results import Accuracies, Scores
from curlrun.evaluation.scoring import Estimate
from curlrun.experiment.results import Results

RETRIEVAL_METRIC = "recall@1"
LOWER_IS_BETTER_METRICS = ("alignment", "uniformity")
UNSEEN_CLASSES_PREFIX = "unseen_classes/"


class BaselineComparison(NamedTuple):
    """A run against its best baseline. `outcome` is "inconclusive" if the gap is within the combined 95% interval."""

    outcome: Literal["better", "worse", "inconclusive"]
    value: float
    baseline_name: str
    baseline_value: float


def flatten_metrics(results: Results) -> dict[str, float]:
    """Return the run's metrics by names such as "top-1/mu-5", "recall@1" and "unseen_classes/top-1/mu-5"."""
    unseen_table = results.get("unseen_classes", {})
    accuracies = _flatten_accuracies(results["metrics"] or unseen_table)
    return accuracies | results.get("scores", {}) | _flatten_accuracies(unseen_table, UNSEEN_CLASSES_PREFIX)


def _flatten_accuracies(table: Accuracies, prefix: str = "") -> dict[str, float]:
    return {f"{prefix}{task}/{column}": value for task, row in table.items() for column, value in row.items()}


def is_lower_better(metric_name: str) -> bool:
    return metric_name in LOWER_IS_BETTER_METRICS


def get_primary_metric(results: Results, requested_name: str = "auto") -> tuple[str, float] | None:
    """Return the name and value of a metric. "auto" is few-shot top-1 accuracy, or the closest available metric."""
    metrics = flatten_metrics(results)
    names = [requested_name]
    if requested_name == "auto":
        keys = [*_list_few_shot_keys(results), MetricKey()]
        if results["data"]["benchmark"] == "imdb":
            keys.insert(0, MetricKey(classifier="tr"))
        names = [str(key._replace(task=task)) for task in ("top-1", *results["metrics"]) for key in keys]
        names += [name for name in metrics if name not in GEOMETRY_METRICS]  # a useless encoder can excel at those
    return next(((name, metrics[name]) for name in names if name in metrics), None)


def compare_with_baselines(results: Results) -> BaselineComparison | None:
    """Compare few-shot top-1 accuracy, or `RETRIEVAL_METRIC` if there is no task. None if either side lacks it."""
    estimate = _select_estimate(results, results)
    baselines = {
        name: baseline
        for name, scores in results.get("baselines", {}).items()
        if (baseline := _select_estimate(results, scores))
    }
    if not estimate or not baselines:
        return None
    name, best = max(baselines.items(), key=lambda entry: entry[1].value)
    if abs(estimate.value - best.value) <= math.hypot(estimate.ci95, best.ci95):
        return BaselineComparison("inconclusive", estimate.value, name, best.value)
    return BaselineComparison("better" if estimate.value > best.value else "worse", estimate.value, name, best.value)


def is_compared_on_unseen_classes(results: Results) -> bool:
    """Return whether the unseen classes are the run's main task, which holds unless the user supplied labels."""
    return "unseen_classes" in results and not has_user_labels(results)


def has_user_labels(results: Results) -> bool:
    return any(results["config"]["dataset"].get(key) for key in ("label", "labelled"))


def _list_few_shot_keys(results: Results) -> list[MetricKey]:
    """Unseen shots come first, because shots that the encoder was trained on overestimate its accuracy."""
    return [MetricKey(shot_count=results["config"]["eval"]["shots"], is_unseen=unseen) for unseen in (True, False)]


def _select_estimate(results: Results, scores: Scores) -> Estimate | None:
    """Return the compared metric from `scores`, which belongs to the run or to one of its baselines."""
    names = [key.column for key in _list_few_shot_keys(results)]
    if is_compared_on_unseen_classes(results):
        row = scores.get("unseen_classes", {}).get("top-1", {})
        names = names[1:]  # the encoder was trained on no item of these classes
    elif results["metrics"]:
        row = scores["metrics"].get("top-1", {})
    else:
        row = scores.get("scores", {})
        names = [RETRIEVAL_METRIC]
    return next((Estimate(row[name], row.get(format_interval_key(name), 0)) for name in names if name in row), None)
