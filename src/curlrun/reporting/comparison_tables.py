"""The tables that compare groups of runs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from curlrun.config.metric_keys import MetricKey
from curlrun.experiment.comparison import UNSEEN_CLASSES_PREFIX, get_primary_metric, is_lower_better
from curlrun.experiment.run_groups import PairedDifference, RunGroup, TableKey, compute_paired_differences
from curlrun.reporting import paper
from curlrun.reporting.caveats import list_comparison_caveats
from curlrun.reporting.document import MetricCell, Table, format_metric
from curlrun.reporting.run_summary import explain_missing_metrics
from curlrun.reporting.run_tables import (
    DISTINCT_GROUP_NOTES,
    DISTINCT_GROUP_TITLE,
    FEW_SHOT_NOTES,
    FEW_SHOT_TITLE,
    POPULATION_TITLES,
    format_column_title,
    format_paper_cell,
    format_paper_header,
    list_columns,
    list_main_columns,
)
from curlrun.theory.types import FEW_SHOT_WAYS

MAX_DETAILED_GROUP_COUNT = 4  # with more groups, only the first and the last task are shown
BLOCK_SIZE_KEY = "objective.block_size"
STD_NOTE = "Mean ± standard deviation over seeds."
DIFFERENCE_NOTE = (
    "A − B is the mean over shared seeds, ± Student's 95% interval. It covers the seeds, on these test items. Each row "
    "stands alone: of twenty between equal methods, expect one to be called different."
)


class SweepRow(NamedTuple):
    job_index: int
    overrides: list[str]
    state: str
    run_directory: str
    error: str | None
    group: RunGroup | None  # of the job's run alone, if it has results


def build_comparison_tables(
    groups: list[RunGroup], requested_metric: str | None = None, reference: RunGroup | None = None
) -> list[Table]:
    """Return every comparison table that has rows."""
    metric_tables = [
        build_difference_table(groups, requested_metric, reference),
        _build_block_size_table(groups),
        _build_accuracy_table(groups, "metrics", "Accuracy (%)"),
        _build_accuracy_table(groups, "unseen_classes", "Accuracy (%) on classes that training never saw"),
        _build_score_table(groups),
        _build_guarantee_table(groups),
        _build_few_shot_table(groups, "distinct_groups", "avg-{}", DISTINCT_GROUP_TITLE, DISTINCT_GROUP_NOTES),
        _build_few_shot_table(groups, "few_shot", "{}-way", FEW_SHOT_TITLE, FEW_SHOT_NOTES),
    ]
    caveats = list_comparison_caveats(groups)
    tables = [table and replace(table, notes=[*table.notes, *caveats]) for table in metric_tables]
    tables += [_build_supervision_table(groups), _build_code_table(groups), _build_missing_metrics_table(groups)]
    return [table for table in tables if table and table.rows]


def list_tasks(group: RunGroup, table: TableKey, only_first_and_last: bool) -> list[str]:
    tasks = list(group.first.get(table, {}))
    return list(dict.fromkeys(tasks[:1] + tasks[-1:])) if only_first_and_last else tasks


def select_best_column(row: dict[str, float]) -> str:
    """Return the strongest classifier that was evaluated."""
    return "tr" if "tr" in row else "mu"


def select_metric_name(groups: list[RunGroup], requested_metric: str | None) -> str:
    """Return `requested_metric`, or else the `eval.figure` of the first group that has metrics."""
    metrics = (get_primary_metric(group.first, group.first["config"]["eval"]["figure"]) for group in groups)
    return requested_metric or next((name for name, _ in filter(None, metrics)), "")


def format_metric_title(metric_name: str) -> str:
    """Return "top-1/mu-5" as "top-1 μ-5"."""
    key = _parse_accuracy_key(metric_name)
    suffix = " on unseen classes" if metric_name.startswith(UNSEEN_CLASSES_PREFIX) else ""
    return f"{key.task} {format_column_title(key.column)}{suffix}" if key else metric_name


def format_metric_with_unit(metric_name: str) -> str:
    return format_metric_title(metric_name) + (" (%)" if _parse_accuracy_key(metric_name) else "")


def get_digit_count(metric_name: str) -> int:
    return 1 if _parse_accuracy_key(metric_name) else 2


def _parse_accuracy_key(metric_name: str) -> MetricKey | None:
    return MetricKey.parse(metric_name.removeprefix(UNSEEN_CLASSES_PREFIX))


def build_difference_table(
    groups: list[RunGroup], requested_metric: str | None = None, reference: RunGroup | None = None
) -> Table:
    name = select_metric_name(groups, requested_metric)
    rows = [
        [
            difference.a.format_label(siblings=groups),
            difference.b.format_label(siblings=groups),
            _describe_difference(difference, name),
            format_metric(difference.seed_count, digits=0),
            format_metric(*difference.estimate, digits=2, sign="+"),
        ]
        for difference in compute_paired_differences(groups, name, reference)
    ]
    title = format_metric_title(name)
    header = ["A", "B", "Finding", "Seeds", "A − B"]
    return Table(f"Paired differences in {title} (points)", header, rows, [DIFFERENCE_NOTE], text_column_count=3)


def _describe_difference(difference: PairedDifference, metric_name: str) -> str:
    if not difference.is_significant:
        return "not told apart"
    return "A is better" if (difference.estimate.value < 0) == is_lower_better(metric_name) else "B is better"


def _build_accuracy_table(groups: list[RunGroup], table: TableKey, title: str) -> Table:
    all_columns = (column for group in groups for column in list_main_columns(group.first, group.first.get(table, {})))
    columns = list(dict.fromkeys(all_columns))
    header = ["Setting", "Metric", "Seeds", *map(format_column_title, columns)]
    references = [paper.get_table_1_accuracies(group.first) if table == "metrics" else {} for group in groups]
    if any(references):
        header.append(format_paper_header(references))
        if all(paper.uses_paper_test_data(group.first) for group in groups):
            header.append("Difference")
    rows = [
        [
            group.format_label(),
            task,
            format_metric(len(group.runs), digits=0),
            *(format_metric(*group.summarize_value(table, task, column)) for column in columns),
            format_paper_cell(reference, task),
            _format_paper_gaps(group, task, reference.get(task, {})),
        ][: len(header)]
        for group, reference in zip(groups, references, strict=True)
        for task in list_tasks(group, table, len(groups) > MAX_DETAILED_GROUP_COUNT)
    ]
    return Table(title, header, rows, [STD_NOTE, *_list_caveats(groups)], text_column_count=2)


def _format_paper_gaps(group: RunGroup, task: str, reference: dict[str, float]) -> str:
    means = {column: group.summarize_value("metrics", task, column).mean for column in reference}
    gaps = [None if mean is None else mean - reference[column] for column, mean in means.items()]
    return " / ".join(format_metric(gap, sign="+") for gap in gaps) or format_metric(None)


def _list_caveats(groups: list[RunGroup]) -> list[str]:
    return list(dict.fromkeys(note for group in groups for note in paper.list_caveats(group.first)))


def _build_block_size_table(groups: list[RunGroup]) -> Table | None:
    """Use the layout of the paper's Table 2."""
    groups = [group for group in groups if BLOCK_SIZE_KEY in group.varied and group.first["metrics"]]
    if not groups:
        return None
    sizes = sorted({group.keys[BLOCK_SIZE_KEY] for group in groups})
    task, first_row = next(iter(groups[0].first["metrics"].items()))
    column = select_best_column(first_row)
    sweeps: dict[str, dict[int, RunGroup]] = defaultdict(dict)
    for group in groups:
        sweeps[group.format_label(BLOCK_SIZE_KEY)][group.keys[BLOCK_SIZE_KEY]] = group
    rows = []
    for label, sweep in sweeps.items():
        cells = {size: format_metric(*group.summarize_value("metrics", task, column)) for size, group in sweep.items()}
        rows.append([label, *(cells.get(size, format_metric(None)) for size in sizes)])
        references = [paper.get_table_2_accuracy(sweep[size].first) if size in sweep else None for size in sizes]
        if any(references):
            rows.append(["the paper", *map(format_metric, references)])
    header = ["Setting", *(f"b = {size}" for size in sizes)]
    confounds = dict.fromkeys(note for sweep in sweeps.values() for note in _iter_confounds(list(sweep.values())))
    notes = [STD_NOTE, *confounds, *_list_caveats(groups)]
    return Table(f"{format_column_title(column)} on {task} (%) by block size", header, rows, notes)


def _iter_confounds(sweep: list[RunGroup]) -> Iterator[str]:
    """Yield a note for each other quantity that changes with the block size."""
    trainings = [group.first["training"] for group in sweep]
    keys = sweep[0].keys
    if len(sweep) > 1 and keys.get("dataset.blocks") and not keys.get("dataset.block_items"):
        counts = _format_counts(training["blocks"] * (training["block_size"] + 1) for training in trainings)
        yield f"The data changes too: the blocks have {counts} places. dataset.block_items holds that equal."
    if len(sweep) > 1 and keys.get("objective.k") == "all":
        counts = _format_counts(
            training["items_per_step"] // (training["block_size"] + 1) - 1 for training in trainings
        )
        yield f"The negatives change too: k=all is {counts}. A number for objective.k holds that equal."


def _format_counts(counts: Iterable[int]) -> str:
    return ", ".join(f"{count:,}" for count in counts)


def _build_score_table(groups: list[RunGroup]) -> Table:
    groups = [group for group in groups if "scores" in group.first]
    names = list_columns(group.first["scores"] for group in groups)
    rows = [
        [group.format_label(), *(format_metric(*group.summarize_value("scores", name), digits=2) for name in names)]
        for group in groups
    ]
    return Table("Other scores", ["Setting", *names], rows, [STD_NOTE])


def _build_guarantee_table(groups: list[RunGroup]) -> Table:
    paths = [(), ("best_scale", "avg-2"), ("label_free",)]
    rows = [
        [
            group.format_label(),
            format_metric(*group.summarize_value("theory", "measured")),
            *(_format_guarantee(group, path, class_count=2) for path in paths),
        ]
        for group in groups
        if group.first.get("theory")
    ]
    header = ["Setting", "Measured", "Guaranteed", "Best scale, on half the rows", "From blocks alone"]
    return Table("The mean classifier on a random binary task (%)", header, rows, [STD_NOTE])


def _build_few_shot_table(
    groups: list[RunGroup], key: Literal["distinct_groups", "few_shot"], task_format: str, title: str, notes: list[str]
) -> Table:
    """Tabulate the guarantees under `theory[key]`. `task_format` gives a task's key from its number of ways."""
    tasks = {k: task_format.format(k) for k in FEW_SHOT_WAYS}
    measured_tasks = list(tasks.values()) if key == "distinct_groups" else []
    rows = [
        [
            group.format_label(),
            POPULATION_TITLES[population],
            format_metric(certificate["shots"], digits=0),
            *(_format_guarantee(group, (key, population, "ways", task), k) for k, task in tasks.items()),
            *(
                format_metric(*group.summarize_value("theory", key, population, "ways", task, "measured"))
                for task in measured_tasks
            ),
        ]
        for group in groups
        if (theory := group.first.get("theory"))
        for population, certificate in theory.get(key, {}).items()
    ]
    header = ["Setting", "On", "Shots", *tasks.values(), *(f"{task}, measured" for task in measured_tasks)]
    return Table(title, header, rows, [STD_NOTE, *notes], text_column_count=2)


def _format_guarantee(group: RunGroup, path: tuple[str, ...], class_count: int) -> str:
    """Format the guarantee at `path` under `theory`. It is vacuous unless its mean exceeds chance."""
    mean, std = group.summarize_value("theory", *path, "guaranteed")
    return MetricCell("vacuous") if mean is not None and mean <= 100 / class_count else format_metric(mean, std)


def _build_supervision_table(groups: list[RunGroup]) -> Table | None:
    """List the supervision of each group, if their samplers differ."""
    if len({group.first["training"]["sampler"] for group in groups}) < 2:
        return None
    rows = []
    for group in groups:
        training = group.first["training"]
        item_count = training["steps"] * training["items_per_step"]
        rows.append(
            [group.format_label(), training["told"] if item_count else "nothing", format_metric(item_count, digits=0)]
        )
    return Table("What training is told", ["Setting", "Told", "Items encoded"], rows, text_column_count=2)


def _build_code_table(groups: list[RunGroup]) -> Table:
    """List when each version of the code ran, if the same components ran in several versions."""
    rows = [
        [group.format_label(), max(run.get("finished_at", "") for run in group.runs)[:19].replace("T", " ")]
        for group in groups
        if "code" in group.varied
    ]
    notes = ["Runs of different code are never averaged. To omit a version, add --where code!=HASH."]
    return Table("Versions of the code", ["Setting", "Last run (UTC)"], rows, notes, text_column_count=2)


def _build_missing_metrics_table(groups: list[RunGroup]) -> Table:
    rows = [
        [group.format_label(), str(run["config"]["seed"]), " ".join(reasons)]
        for group in groups
        for run in group.runs
        if (reasons := explain_missing_metrics(run))
    ]
    return Table("Runs with no metrics", ["Setting", "Seed", "Reason"], rows, text_column_count=3)


def build_sweep_table(jobs: list[SweepRow]) -> Table:
    groups = [job.group for job in jobs if job.group]
    all_columns = (column for group in groups for column in list_main_columns(group.first, group.first["metrics"]))
    columns = list(dict.fromkeys(all_columns))
    rows = []
    for job in jobs:
        metrics = job.group.first["metrics"] if job.group else {}
        task = "top-1" if "top-1" in metrics else next(iter(metrics), "")
        row = [str(job.job_index), _format_job_settings(job, jobs), job.state, Path(job.run_directory).name]
        row += [job.group.first["data"]["name"] if job.group else "", task]
        rows.append([*row, *(format_metric(metrics.get(task, {}).get(column)) for column in columns)])
    notes = [*list_comparison_caveats(groups), *(f"Job {job.job_index}: {job.error}" for job in jobs if job.error)]
    header = ["Job", "Settings", "State", "Folder", "Data", "Metric", *map(format_column_title, columns)]
    return Table("Sweep", header, rows, notes, text_column_count=6)


def _format_job_settings(job: SweepRow, jobs: list[SweepRow]) -> str:
    """Return the overrides that are swept or were tuned, and the run's status."""
    tuned_keys = job.group.tuned_keys if job.group else []
    overrides = [
        override
        for override in job.overrides
        if override.partition("=")[0] in tuned_keys or any(override not in other.overrides for other in jobs)
    ]
    return " ".join([*overrides, job.group.format_status() if job.group else ""]).strip()
