"""The tables of one run: accuracies, baselines and guarantees."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from curlrun.config.metric_keys import MetricKey, format_interval_key, is_interval_key
from curlrun.evaluation.results import Accuracies
from curlrun.experiment.results import Results
from curlrun.reporting import paper
from curlrun.reporting.document import Table, format_metric
from curlrun.theory.types import Certificate, DistinctGroupGuarantee, FewShotGuarantee, Guarantee, LabelFreeGuarantee

INTERVAL_NOTE = "± is a 95% interval."
POPULATION_TITLES = {"new_groups": "new groups", "new_items": "new items of the same groups"}
DISTINCT_GROUP_TITLE = "Guaranteed accuracy (%) on distinct groups"
DISTINCT_GROUP_NOTES = [
    "The mean classifier on k distinct held-out groups, from unseen examples. Each bound holds at 95% confidence.",
    "It applies to a label column only if the labels are the groups.",
]
FEW_SHOT_TITLE = "Guaranteed accuracy (%) on groups drawn with replacement, from blocks alone"
FEW_SHOT_NOTES = [
    "The mean classifier on k groups drawn with replacement, which is not avg-k. Each bound holds at 95% confidence.",
    "The bound counts a match with another block of the same group as an error, so it is low if there are few groups.",
]
QUANTITY_TITLES = {
    "tau": "τ",
    "l_un": "L_un",
    "l_neq": "L≠",
    "l_eq": "L=",
    "s": "s(f)",
    "l_sup_mu": "L_sup μ",
    "bound": "bound (L_un − τ)/(1 − τ)",
    "bound_collisions": "bound L≠ + 2τ/(1 − τ)·s(f)",
    "bound_pairs": "bound (L_un − τ)/(1 − τ) for pairs",
    "l_un_held_out": "L_un of held-out blocks of the training's size",
    "gap": "its gap to L_un of the training blocks",
    "gen_m": "Gen_M",
}
VACUOUS_THRESHOLDS = {"bound": 0.5, "bound_collisions": 0.5, "bound_pairs": 0.5, "gen_m": 1.0}


def build_run_tables(results: Results) -> list[Table]:
    """Return every table of the run that has rows."""
    tables = [
        build_accuracy_table(results),
        build_unseen_class_table(results),
        build_score_table(results),
        _build_baseline_table(results),
    ]
    if theory := results.get("theory"):
        tables += [
            _build_distinct_group_table(results, theory),
            _build_few_shot_table(results, theory),
            _build_guarantee_table(results, theory),
            _build_quantity_table(results, theory),
        ]
    return [table for table in tables if table.rows]


def format_column_title(column: str) -> str:
    """Return a column's name in the paper's notation: "mu-5" as "μ-5"."""
    return {"tr": "Tr", "knn": "kNN"}.get(column, column.replace("mu", "μ"))


def format_data_title(results: Results) -> str:
    return f"{results['data']['name']}, {results['data']['split']} split"


def list_columns(rows: Iterable[Mapping[str, float]]) -> list[str]:
    """Return the distinct keys of `rows` in order, without the interval keys."""
    return list(dict.fromkeys(key for row in rows for key in row if not is_interval_key(key)))


def list_main_columns(results: Results, *tables: Accuracies) -> list[str]:
    """Return the columns of `tables`, except those of `eval.more_shots`, which are plotted instead."""
    few_shot = MetricKey(shot_count=results["config"]["eval"]["shots"])
    columns = list_columns(row for table in tables for row in table.values())
    main_columns = ("tr", "mu", few_shot.column, few_shot._replace(is_unseen=True).column, "knn")
    return [column for column in main_columns if column in columns]


def format_paper_header(references: Iterable[Accuracies]) -> str:
    columns = list_columns(row for reference in references for row in reference.values())
    return "Paper: " + " / ".join(map(format_column_title, columns))


def format_paper_cell(reference: Accuracies, task: str) -> str:
    return " / ".join(map(format_metric, reference.get(task, {}).values())) or format_metric(None)


def build_accuracy_table(results: Results) -> Table:
    table = _build_metrics_table(f"Accuracy (%) on {format_data_title(results)}", results, results["metrics"])
    if reference := paper.get_table_1_accuracies(results):
        table.header.append(format_paper_header([reference]))
        for row in table.rows:
            row.append(format_paper_cell(reference, row[0]))
    table.notes.extend(paper.list_caveats(results))
    return table


def build_unseen_class_table(results: Results) -> Table:
    class_count = results["data"]["unseen_classes"]
    title = f"Accuracy (%) on {class_count} classes that training never saw: {format_data_title(results)}"
    return _build_metrics_table(title, results, results.get("unseen_classes", {}))


def build_score_table(results: Results) -> Table:
    columns = {"Trained": results.get("scores", {})}
    if untrained := results.get("baselines", {}).get("untrained", {"metrics": {}}).get("scores"):
        columns["Untrained"] = untrained
    names = list_columns([columns["Trained"]])
    rows = [[name, *(_format_estimate(scores, name, digits=2) for scores in columns.values())] for name in names]
    return Table(f"Other scores on {format_data_title(results)}", ["", *columns], rows)


def get_distinct_group_guarantees(
    results: Results, theory: Certificate, population: str
) -> dict[str, DistinctGroupGuarantee]:
    """Return the guarantees for `population` by task. `measured` is the accuracy table's, where that has the task."""
    certificates = theory["distinct_groups"]
    column = MetricKey(shot_count=certificates[population]["shots"], is_unseen=True).column
    accuracies = results["metrics"] if theory["on_task"] and len(certificates) == 1 else {}
    return {
        task: {**guarantee, "measured": accuracies.get(task, {}).get(column, guarantee["measured"])}
        for task, guarantee in certificates[population]["ways"].items()
    }


def _build_distinct_group_table(results: Results, theory: Certificate) -> Table:
    rows = [
        [
            POPULATION_TITLES[population],
            f"{task}, {certificate['shots']}-shot",
            format_metric(certificate["groups"], digits=0),
            format_metric(guarantee["measured"]),
            _format_guarantee(guarantee),
        ]
        for population, certificate in theory.get("distinct_groups", {}).items()
        for task, guarantee in get_distinct_group_guarantees(results, theory, population).items()
    ]
    title = f"{DISTINCT_GROUP_TITLE}: {results['data']['name']}"
    header = ["On", "Task", "Groups", "Measured", "Guaranteed"]
    return Table(title, header, rows, DISTINCT_GROUP_NOTES, text_column_count=2)


def _build_quantity_table(results: Results, theory: Certificate) -> Table:
    values: dict[str, Any] = {**theory, **theory.get("generalisation", {})}
    rows = [
        [
            title,
            f"{values[name]:.3g}" + (" (vacuous)" if values[name] >= VACUOUS_THRESHOLDS.get(name, math.inf) else ""),
        ]
        for name, title in QUANTITY_TITLES.items()
        if name in values
    ]
    notes = [
        f"The bounds are on L_sup μ. They and their terms are computed on the same {theory['rows']:,} held-out items.",
        "Exact." if theory["exact"] else f"Sampled: the first bound is within ±{theory['bound_ci95']:.2g}.",
    ]
    title = f"Theory on {results['data']['name']}: {theory['loss']} loss, blocks of {theory['block_size']}"
    return Table(title, ["", "Value"], rows, notes)


def _build_metrics_table(title: str, results: Results, accuracies: Accuracies) -> Table:
    columns = list_main_columns(results, accuracies)
    rows = [[task, *(_format_estimate(row, column) for column in columns)] for task, row in accuracies.items()]
    return Table(title, ["", *map(format_column_title, columns)], rows, [INTERVAL_NOTE])


def _build_baseline_table(results: Results) -> Table:
    tables = {}
    for name, scores in results.get("baselines", {}).items():
        tables[name] = scores.get("metrics", {})
        tables[f"{name}, unseen classes"] = scores.get("unseen_classes", {})
    columns = list_main_columns(results, *tables.values())
    rows = [
        [name, task, *(format_metric(row.get(column)) for column in columns)]
        for name, accuracies in tables.items()
        for task, row in accuracies.items()
    ]
    header = ["", "", *map(format_column_title, columns)]
    notes = ["Raw features are classified by the cosine to each class's mean."]
    if sample_size := results.get("baselines", {}).get("untrained", {"metrics": {}}).get("test_sample_size"):
        notes.append(f"The untrained encoder is evaluated on a sample of {sample_size:,} test examples.")
    return Table(f"Baselines (%) on {format_data_title(results)}", header, rows, notes, text_column_count=2)


def _build_guarantee_table(results: Results, theory: Certificate) -> Table:
    is_balanced = theory["tau"] * theory["classes"] < 1.001  # only then are tasks drawn by ρ those of avg-k
    accuracies = results["metrics"] if theory["on_task"] and is_balanced else {}
    measured = {task: row.get("mu") for task, row in accuracies.items()} | {"avg-2": theory["measured"]}
    rows = [
        [
            f"{task.removeprefix('avg-')} classes",
            format_metric(measured.get(task)),
            _format_guarantee(guarantee),
            _format_guarantee(theory.get("best_scale", {}).get(task)),
        ]
        for task, guarantee in [("avg-2", theory), *theory["ways"].items()]
    ]
    if label_free := theory.get("label_free"):
        missing = format_metric(None)
        rows.append(["2 classes, from blocks alone", missing, missing, _format_guarantee(label_free)])
    header = ["True class means", "Measured", "Guaranteed", "Best scale, on half the rows"]
    notes = ["The classes are the held-out groups, drawn in proportion to their sizes."]
    return Table(f"The paper's guarantees (%): {results['data']['name']}", header, rows, notes)


def _build_few_shot_table(results: Results, theory: Certificate) -> Table:
    rows = [
        [
            POPULATION_TITLES[population],
            f"{task}, {certificate['shots']}-shot",
            _format_guarantee(guarantee),
            _format_requirement(population, guarantee),
        ]
        for population, certificate in theory.get("few_shot", {}).items()
        for task, guarantee in certificate["ways"].items()
    ]
    header = ["On", "Task", "Guaranteed"]
    if any(row[-1] for row in rows):
        header.append("A useful bound needs")
    title = f"{FEW_SHOT_TITLE}: {results['data']['name']}"
    return Table(title, header, [row[: len(header)] for row in rows], FEW_SHOT_NOTES, text_column_count=2)


def _format_estimate(row: dict[str, float], key: str, digits: int = 1) -> str:
    return format_metric(row.get(key), row.get(format_interval_key(key)), digits)


def _format_guarantee(
    guarantee: Guarantee | LabelFreeGuarantee | FewShotGuarantee | DistinctGroupGuarantee | None,
) -> str:
    if guarantee is None:
        return format_metric(None)
    return "vacuous" if guarantee["vacuous"] else format_metric(guarantee["guaranteed"])


def _format_requirement(population: str, guarantee: FewShotGuarantee) -> str:
    """Describe the additional data that a useful bound requires."""
    if (block_count := guarantee["more_blocks"]) is None:
        return "an accuracy above chance"
    unit = "groups held out whole" if population == "new_groups" else "blocks of held-out items"
    return f"about {block_count:,} more {unit}" if block_count else ""
