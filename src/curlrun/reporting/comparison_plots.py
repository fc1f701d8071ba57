"""The plots that compare groups of runs: accuracy against a swept key, the label count and the training time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from curlrun.config.metric_keys import MetricKey
from curlrun.config.schema import abbreviate_key
from curlrun.experiment.comparison import UNSEEN_CLASSES_PREFIX
from curlrun.experiment.run_groups import RunGroup, TableKey, format_value, get_sort_key
from curlrun.reporting.comparison_tables import (
    MAX_DETAILED_GROUP_COUNT,
    format_metric_title,
    format_metric_with_unit,
    list_tasks,
    select_best_column,
    select_metric_name,
)
from curlrun.reporting.document import Plot, Series
from curlrun.reporting.run_plots import plot_probe_losses
from curlrun.reporting.run_tables import format_data_title

AXIS_TITLES = {  # the paper's axes: the first that varies is plotted for two tasks, with the strongest classifier
    "dataset.noise": "the share of items in a wrong group",
    "dataset.train_classes": "classes in training",
    "dataset.blocks": "blocks a class",
    "objective.block_size": "block size",
    "objective.k": "negatives",
}
MAX_TIME_SERIES_COUNT = 8
MAX_DEFAULT_SERIES_COUNT = 10  # in a plot that was not requested
TIME_NOTE = (
    "The mean classifier on a fixed sample of held-out items, averaged over seeds. The time to measure it is left out."
)

type PointsByLabel = dict[str, list[tuple[float, float | None, float | None]]]  # x, mean, standard deviation


def iter_comparison_plots(
    groups: list[RunGroup], requested_metric: str | None = None, plot_keys: Sequence[str] = ()
) -> Iterator[Plot]:
    """Yield each plot for which `groups` have data. `plot_keys` replace the default: each numeric swept key."""
    data_name = groups[0].first["data"]["name"]
    metric_name = select_metric_name(groups, requested_metric)
    if plot_keys:
        keys = [key for key in list_swept_keys(groups) if key in plot_keys or abbreviate_key(key) in plot_keys]
        plots = [_plot_against_key([group for group in groups if key in group.keys], key, metric_name) for key in keys]
    else:
        plots = list(_iter_default_plots(groups, metric_name, is_metric_requested=bool(requested_metric)))
    yield from (plot for plot in plots if plot.series)
    yield from _iter_label_count_plots(groups, data_name)
    probed_groups = [
        group for group in groups if group.first["curves"]["probes"] and group.first["training"]["draws"] == "blocks"
    ]
    if len(probed_groups) <= MAX_DETAILED_GROUP_COUNT:
        for group in probed_groups:
            yield plot_probe_losses(group.first, f"Losses through training, {group.format_label()}: {data_name}")
    series = [
        Series(group.format_label(siblings=groups), *curve)
        for group in groups
        if (curve := group.average_accuracy_curves())
    ]
    if 0 < len(series) <= MAX_TIME_SERIES_COUNT:
        title = f"avg-2 against training time: {data_name}"
        yield Plot(title, "seconds of training", "μ, avg-2 (%)", series, notes=[TIME_NOTE])


def list_swept_keys(groups: list[RunGroup]) -> list[str]:
    """Return the keys that have more than one value in `groups`."""
    keys = dict.fromkeys(key for group in groups for key in group.keys)
    return [key for key in keys if len({str(group.keys[key]) for group in groups if key in group.keys}) > 1]


def _iter_default_plots(groups: list[RunGroup], metric_name: str, is_metric_requested: bool) -> Iterator[Plot]:
    paper_key = None if is_metric_requested else _select_paper_key(groups)
    if paper_key:
        table: TableKey = "unseen_classes" if paper_key == "dataset.train_classes" else "metrics"
        prefix = UNSEEN_CLASSES_PREFIX if table == "unseen_classes" else ""
        for task in list_tasks(groups[0], table, only_first_and_last=True):
            name = f"{prefix}{task}/{select_best_column(groups[0].first[table][task])}"
            yield _plot_against_key(_select_swept_groups(groups, paper_key), paper_key, name)
    for key in list_swept_keys(groups):
        if key not in (paper_key, "dataset.labels"):
            plot = _plot_against_key(_select_swept_groups(groups, key), key, metric_name)
            curves = [series for series in plot.series if len(series.x) > 1]
            if len(curves) <= MAX_DEFAULT_SERIES_COUNT:
                yield replace(plot, series=curves)


def _select_paper_key(groups: list[RunGroup]) -> str | None:
    """A tuned key is excluded: on test data, each method has only its selected value."""
    tuned_keys = {key for group in groups for key in group.tuned_keys}
    key = next((key for key in AXIS_TITLES if key not in tuned_keys and _select_swept_groups(groups, key)), None)
    if key == "objective.k" and any("objective._target_" in group.varied for group in groups):
        return None  # only some of the objectives have this key
    return key


def _plot_against_key(groups: list[RunGroup], key: str, metric_name: str) -> Plot:
    """Plot a series for each setting of the other keys. The axis is categorical unless all values are numbers."""
    values = sorted((group.keys[key] for group in groups), key=get_sort_key)
    categories = None if all(map(_is_number, values)) else list(dict.fromkeys(format_value(key, x) for x in values))
    points: PointsByLabel = defaultdict(list)
    for group in groups:
        x = categories.index(format_value(key, group.keys[key])) if categories else group.keys[key]
        points[group.format_label(key, groups)].append((x, *group.summarize_metric(metric_name)))
    x_label = AXIS_TITLES.get(key, key.removesuffix("._target_"))
    data_title = format_data_title(groups[0].first) if groups else ""
    title = f"{format_metric_title(metric_name)} against {x_label}: {data_title}"
    plot = _plot_points(title, x_label, format_metric_with_unit(metric_name), points)
    is_linear = categories or key == "dataset.noise" or any(value <= 0 for value in values)
    return replace(plot, log_axes="" if is_linear else "x", x_categories=categories)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _iter_label_count_plots(groups: list[RunGroup], data_name: str) -> Iterator[Plot]:
    for task in list_tasks(groups[0], "metrics", only_first_and_last=True):
        if points := _collect_label_count_points(groups, task):
            title = f"{task} against labels a class: {data_name}"
            plot = _plot_points(title, "labels a class", f"μ, {task} (%)", points)
            plot.notes.append("An encoder that was trained without labels has unseen shots wherever there are enough.")
            yield plot


def _select_swept_groups(groups: list[RunGroup], key: str) -> list[RunGroup]:
    return [group for group in groups if _is_number(group.varied.get(key))]


def _collect_label_count_points(groups: list[RunGroup], task: str) -> PointsByLabel:
    """Return a series for each group with `eval.more_shots`, and for each sweep over `dataset.labels`."""
    points: PointsByLabel = defaultdict(list)
    for group in (group for group in groups if task in group.first["metrics"]):
        config = group.first["config"]["eval"]
        labels_per_class = round(group.first["data"]["labelled"] / group.first["data"]["classes"])
        columns = {labels_per_class: "mu"}
        if "dataset.labels" not in group.varied:
            if not config["more_shots"]:
                continue
            for count in (count for count in (config["shots"], *config["more_shots"]) if count < labels_per_class):
                has_unseen = MetricKey(shot_count=count, is_unseen=True).column in group.first["metrics"][task]
                columns[count] = MetricKey(shot_count=count, is_unseen=has_unseen).column
        points[group.format_label("dataset.labels")] += [
            (count, *group.summarize_value("metrics", task, column)) for count, column in columns.items()
        ]
    return points


def _plot_points(title: str, x_label: str, y_label: str, points_by_label: PointsByLabel) -> Plot:
    series = []
    for label, points in points_by_label.items():
        measured = sorted((x, mean, std or 0.0) for x, mean, std in points if mean is not None)
        x, y, errors = ([point[index] for point in measured] for index in range(3))
        if measured:
            series.append(Series(label, x, y, errors if any(errors) else None))
    notes = ["Bars are standard deviations over seeds."] if any(line.error for line in series) else []
    return Plot(title, x_label, y_label, series, "x", notes)
