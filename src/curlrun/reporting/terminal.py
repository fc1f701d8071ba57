"""Tables and a run's summary as terminal text."""

import logging
import shlex
from pathlib import Path

import numpy as np
import rich.box
import rich.table
from rich.console import Console

from curlrun.config.metric_keys import MetricKey
from curlrun.config.schema import Config
from curlrun.console import sanitize_text
from curlrun.data.dataset import Dataset
from curlrun.data.items import format_token_statistics
from curlrun.evaluation.geometry import GEOMETRY_METRICS
from curlrun.experiment.comparison import is_compared_on_unseen_classes
from curlrun.experiment.results import Results
from curlrun.reporting import run_tables
from curlrun.reporting.caveats import describe_training_caveats
from curlrun.reporting.document import Table
from curlrun.reporting.paper import is_paper_recipe
from curlrun.reporting.run_summary import describe_comparison, explain_missing_metrics
from curlrun.theory.types import Certificate

logger = logging.getLogger(__name__)
UNWRAPPED_LINE_LENGTH = 400  # so that rich never truncates a number


def print_table(table: Table, level: int = logging.INFO) -> None:
    """Log `table` with its title and notes. At `logging.DEBUG` it reaches only run.log."""
    logger.log(level, "\n".join(["", table.title, *_format_rows(table), *table.notes]))


def print_run_summary(results: Results, run_directory: Path) -> None:
    """Print the path of the run's page, the comparison with the baselines, the guarantees, and last the main table."""
    path = shorten_path(run_directory)
    lines = [
        f"All tables and plots: {path / 'run.html'}",
        *describe_training_caveats(results),
        *describe_comparison(results, shlex.quote(str(path))),
    ]
    if theory := results.get("theory"):
        lines += [*_describe_loss_bounds(theory), *_describe_guarantees(results, theory)]
    table = scores = run_tables.build_score_table(results)
    if results["metrics"] and not is_compared_on_unseen_classes(results):
        table = run_tables.build_accuracy_table(results)
    elif "unseen_classes" in results:
        table = run_tables.build_unseen_class_table(results)
    score_texts = [f"{name}: {value}" for name, value, *_ in scores.rows if name not in GEOMETRY_METRICS]
    if score_texts and table is not scores:
        lines.append("; ".join(score_texts))
    if table.rows:
        caveats = [note for note in table.notes if note != run_tables.INTERVAL_NOTE]
        lines += [*caveats, table.title, *_format_rows(table, has_header_rule=False)]  # to fit one screen
    logger.info("\n".join([*lines, *explain_missing_metrics(results)]))


def _describe_loss_bounds(theory: Certificate) -> list[str]:
    """Return the mean classifier's loss with both of its bounds, if the held-out groups are the task's classes."""
    if not theory["on_task"] or "bound_collisions" not in theory:
        return []
    return [
        f"Loss of μ on 2 groups: {theory['l_sup_mu']:.3f} "
        f"(bound {theory['bound']:.3f}; collision bound {theory['bound_collisions']:.3f})."
    ]


def _describe_guarantees(results: Results, theory: Certificate) -> list[str]:
    """Return the non-vacuous guarantees on distinct groups, beside their measurements, for one population.

    That is the population of the main table, unless all its guarantees are vacuous.
    """
    certificates = theory.get("distinct_groups", {})
    main_population = "new_groups" if is_compared_on_unseen_classes(results) else "new_items"
    for population in sorted(certificates, key=lambda name: name != main_population):
        cells = [
            f"{task.removeprefix('avg-')} groups {guarantee['guaranteed']:.1f} ({guarantee['measured']:.1f})"
            for task, guarantee in run_tables.get_distinct_group_guarantees(results, theory, population).items()
            if not guarantee["vacuous"]
        ]
        if cells:
            key = MetricKey(shot_count=certificates[population]["shots"], is_unseen=True)
            return [
                f"Guaranteed at 95% confidence (and measured), on {run_tables.POPULATION_TITLES[population]}:",
                f"{run_tables.format_column_title(key.column)}: {', '.join(cells)}",
            ]
    return []


def shorten_path(path: Path) -> Path:
    """Return `path` relative to the working directory if it is inside it."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _format_rows(table: Table, has_header_rule: bool = True) -> list[str]:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(table.header):
        grid.add_column(sanitize_text(title), justify="left" if index < table.text_column_count else "right")
    for row in table.rows:
        grid.add_row(*map(sanitize_text, row))
    console = Console(markup=False, highlight=False, emoji=False, width=UNWRAPPED_LINE_LENGTH, color_system=None)
    with console.capture() as capture:
        console.print(grid)
    lines = [line.rstrip() for line in capture.get().splitlines()]
    return lines if has_header_rule else [lines[0], *lines[2:]]


def describe_dataset(config: Config, dataset: Dataset, supervision: str, items_per_block: int = 0) -> str:
    """Return the lines for the terminal, and log further counts at DEBUG level.

    `items_per_block` is 0 unless the sampler draws blocks from groups.
    """
    sizes = dataset.train.sizes
    logger.debug(f"Training groups have {sizes.min():,} to {sizes.max():,} items (median {np.median(sizes):g}).")
    lines = [
        f"Read {dataset.name}: {len(dataset.items):,} {dataset.items.kind} items (training {len(dataset.train.index):,}"
        f" in {len(sizes):,} groups; {config.eval.split} {len(dataset.held_out.index):,})."
    ]
    if "tokens" in dataset.unread:
        lines.append(f"  {format_token_statistics(dataset.unread)}")
    counts = {f"Left out: {reason}": count for reason, count in dataset.left_out.items()}
    counts["Labelled items that only evaluation sees"] = dataset.evaluation_only
    counts["Columns that are constant in training, and so ignored"] = dataset.unread.get("constant_columns", 0)
    if items_per_block:
        counts["Groups of one item, which give no block"] = int((sizes < 2).sum())
        logger.debug(f"Groups that give a shorter block: {((sizes >= 2) & (sizes < items_per_block)).sum():,}")
    lines += [f"  {title}: {count:,}" for title, count in counts.items() if count]
    _log_class_counts(dataset, config.eval.shots)
    if dataset.benchmark == config.name and not is_paper_recipe(config.to_dict(), dataset.benchmark):
        lines.append(f"This is none of the recipes for {dataset.name}: the quick one is +experiment={config.name}_cpu.")
    return "\n".join([*lines, f"Training is told {supervision}."])


def _log_class_counts(dataset: Dataset, shot_count: int) -> None:
    for title, task in (("Classes", dataset.task), ("Unseen classes", dataset.unseen)):
        if task:
            label_counts = np.bincount(task.fit.labels, minlength=len(task.classes))
            test_counts = np.bincount(task.test.labels, minlength=len(task.classes))[label_counts > 0]
            logger.debug(
                f"{title}: {task.class_count:,}, of which {(label_counts[label_counts > 0] < shot_count).sum():,} have "
                f"fewer than {shot_count} labelled items, and {(test_counts <= shot_count).sum():,} have too few test "
                f"items for {MetricKey(shot_count=shot_count, is_unseen=True)}."
            )
