"""The tables for a paper: methods as rows and data sets as columns, and the tuned values for an appendix."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from curlrun.config.schema import abbreviate_key
from curlrun.errors import CurlrunError
from curlrun.experiment.comparison import is_lower_better
from curlrun.experiment.results import is_fine_tuning_undone
from curlrun.experiment.run_groups import RunGroup, compute_paired_differences, format_value, get_objective_name
from curlrun.reporting.caveats import list_comparison_caveats
from curlrun.reporting.comparison_tables import (
    STD_NOTE,
    format_metric_title,
    format_metric_with_unit,
    get_digit_count,
    select_metric_name,
)
from curlrun.reporting.document import MetricCell, Table, format_metric
from curlrun.reporting.run_filter import Condition

type Column = dict[str, RunGroup]  # by method label


@dataclass
class Study:
    """The runs of one `study`: on test data if it has any, and otherwise on validation data."""

    name: str | None
    split: str
    columns: dict[str, Column]  # by data set name
    reference: str | None = None  # a method label

    @property
    def methods(self) -> list[str]:
        """The method labels, with the reference first."""
        labels = [label for column in self.columns.values() for label in column]
        return list(dict.fromkeys([self.reference, *labels] if self.reference else labels))

    @property
    def groups(self) -> list[RunGroup]:
        return [group for column in self.columns.values() for group in column.values()]

    @property
    def reference_groups(self) -> list[RunGroup]:
        return [column[self.reference] for column in self.columns.values() if self.reference in column]


def arrange_studies(sections: Iterable[list[RunGroup]]) -> list[Study]:
    """`sections` each have the groups of one study, data set and split."""
    columns: dict[tuple[str | None, str], dict[str, Column]] = defaultdict(dict)
    for groups in sections:
        data = groups[0].first["data"]
        columns[groups[0].keys["study"], data["split"]][data["name"]] = _label_methods(groups)
    return [
        Study(name, split, study_columns)
        for (name, split), study_columns in columns.items()
        if split == "test" or (name, "test") not in columns
    ]


def _label_methods(groups: list[RunGroup]) -> Column:
    """Omit each setting that lost on validation data to another setting of its method."""
    selected = {(group.keys["name"], get_objective_name(group.first)) for group in groups if group.is_selected}
    groups = [
        group
        for group in groups
        if not group.is_rejected or (group.keys["name"], get_objective_name(group.first)) not in selected
    ]
    labels = [_format_method(group, groups) for group in groups]
    return {
        label if labels.count(label) == 1 else f"{get_objective_name(group.first)}: {group.format_label()}": group
        for label, group in zip(labels, groups, strict=True)
    }


def _format_method(group: RunGroup, groups: list[RunGroup]) -> str:
    """Return a label without what depends on the data set: the tuned values, and the name of its recipe."""
    objective_name = get_objective_name(group.first)
    variants = [other for other in groups if get_objective_name(other.first) == objective_name]
    tuned_keys = {key for other in groups for key in other.tuned_keys}
    keys = [
        key
        for key, value in group.varied.items()
        if key not in group.tuned_keys
        and (
            any(other.keys.get(key) != value for other in variants if other.keys["name"] == group.keys["name"])
            or not (key.startswith("objective.") or key in tuned_keys)
        )
    ]
    name = group.keys["name"]
    recipe_prefix = group.keys["dataset._target_"]
    if name.startswith(recipe_prefix):
        recipe_names = {other.keys["name"] for other in variants if other.keys["name"].startswith(recipe_prefix)}
        name = name.removeprefix(recipe_prefix).strip("_") if len(recipe_names) > 1 else ""
    elif all(other.keys["name"] == name for other in groups):
        name = ""
    words = ["" if name.startswith(objective_name) else objective_name, name, *group.format_settings(keys)]
    return " ".join(filter(None, [*words, group.format_status()]))


def select_reference(studies: list[Study], reference: str) -> None:
    """Set the reference of each study that has it. `reference` is a method's label, or conditions that select one."""
    for study in studies:
        labels = [reference] if reference in study.methods else _find_matching_methods(study, reference)
        if len(labels) > 1:
            raise CurlrunError(f"The reference {reference} matches several rows: choose from {'; '.join(labels)}.")
        study.reference = labels[0] if labels else None
    if not any(study.reference for study in studies):
        labels = list(dict.fromkeys(label for study in studies for label in study.methods))
        raise CurlrunError(f"The reference {reference} matches no row: choose from {'; '.join(labels)}.")


def _find_matching_methods(study: Study, reference: str) -> list[str]:
    if not reference.split() or not all("=" in word for word in reference.split()):
        return []
    conditions = [Condition.parse(word) for word in reference.split()]
    labels = (
        label
        for column in study.columns.values()
        for label, group in column.items()
        if all(condition.matches(group.first) for condition in conditions)
    )
    return list(dict.fromkeys(labels))


def build_summary_table(study: Study, requested_metric: str | None) -> Table:
    metric_names = {
        data_name: select_metric_name(list(column.values()), requested_metric)
        for data_name, column in study.columns.items()
    }
    metric_titles = list(dict.fromkeys(map(format_metric_with_unit, metric_names.values())))
    columns: dict[str, dict[str, MetricCell]] = {}
    for data_name, column in study.columns.items():
        metric_name = metric_names[data_name]
        title = data_name if len(metric_titles) == 1 else f"{data_name}, {format_metric_title(metric_name)}"
        columns[title] = _format_metric_cells(column, metric_name)
        if study.reference in column:
            columns[f"Δ {data_name}"] = _format_difference_cells(column, study.reference, metric_name)
    rows = [[label, *(cells.get(label, format_metric(None)) for cells in columns.values())] for label in study.methods]
    title = f"{' and '.join(metric_titles)} on {'test' if study.split == 'test' else 'validation'} data"
    return Table(_prefix_study(study, title), ["Method", *columns], rows, _list_summary_notes(study))


def _format_metric_cells(column: Column, metric_name: str) -> dict[str, MetricCell]:
    """Mark the best mean, and each that is equal to it after rounding. Undone fine-tuning does not compete."""
    digit_count = get_digit_count(metric_name)
    cells = {label: format_metric(*group.summarize_metric(metric_name), digit_count) for label, group in column.items()}
    means = {
        label: round(cell.value, digit_count)
        for label, cell in cells.items()
        if cell.value is not None and not any(map(is_fine_tuning_undone, column[label].runs))
    }
    select_best = min if is_lower_better(metric_name) else max
    for label, mean in means.items():
        cells[label].is_best = len(cells) > 1 and mean == select_best(means.values())
    return cells


def _format_difference_cells(column: Column, reference: str, metric_name: str) -> dict[str, MetricCell]:
    reference_mean = column[reference].summarize_metric(metric_name).mean
    digit_count = get_digit_count(metric_name)
    cells = {}
    for label, group in column.items():
        mean = group.summarize_metric(metric_name).mean
        if paired := next(compute_paired_differences([group], metric_name, column[reference]), None):
            cells[label] = format_metric(*paired.estimate, digit_count, "+")
        elif label != reference and mean is not None and reference_mean is not None:
            cells[label] = format_metric(mean - reference_mean, None, digit_count, "+")
    return cells


def _list_summary_notes(study: Study) -> list[str]:
    seed_counts = " or ".join(map(str, sorted({len(group.runs) for group in study.groups})))
    notes = [STD_NOTE, f"Seeds for each figure: {seed_counts}.", "The best of each column is in bold."]
    if study.reference:
        notes.append(f"Δ is the difference from {study.reference}, ± Student's 95% interval over shared seeds.")
    for data_name, column in study.columns.items():
        if any(group.first["data"]["stand_in"] for group in column.values()):
            notes.append(f"{data_name} is a stand-in, not the benchmark.")
    return [*notes, *list_comparison_caveats(study.groups)]


def build_tuning_table(study: Study) -> Table:
    """Return a row for each tuned key of each cell of the summary table."""
    rows = [
        [
            label,
            data_name,
            abbreviate_key(key),
            format_value(key, group.keys[key]) + ("†" if key in grid.edge_keys else ""),
            ", ".join(format_value(key, value) for value in grid.values[key]),
            format_metric_title(grid.metric_name),
        ]
        for label in study.methods
        for data_name, column in study.columns.items()
        if (group := column.get(label)) and (grid := group.grid) and grid.is_best
        for key in group.tuned_keys
    ]
    header = ["Method", "Data", "Key", "Selected", "Tried", "Selected by"]
    notes = ["† is at an edge of its grid."] if any(row[3].endswith("†") for row in rows) else []
    return Table(_prefix_study(study, "Values tuned on validation data"), header, rows, notes, len(header))


def _prefix_study(study: Study, title: str) -> str:
    return f"{study.name}: {title}" if study.name else title
