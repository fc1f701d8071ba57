"""The report of all runs under a directory: HTML, Markdown, LaTeX, CSV, the terminal and W&B."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from curlrun.config.metric_keys import format_interval_key, is_interval_key
from curlrun.config.schema import WandbConfig, abbreviate_key, flatten_keys
from curlrun.errors import CurlrunError, format_suggestion
from curlrun.experiment.comparison import flatten_metrics
from curlrun.experiment.results import MEASUREMENT_KEYS, Results
from curlrun.experiment.run_groups import RunGroup
from curlrun.reporting.comparison_plots import iter_comparison_plots, list_swept_keys
from curlrun.reporting.comparison_tables import build_comparison_tables
from curlrun.reporting.document import MetricCell, ReportDocument, ReportSection, Table
from curlrun.reporting.formats import write_document, write_latex_fragment
from curlrun.reporting.run_discovery import find_run_groups
from curlrun.reporting.run_filter import Condition
from curlrun.reporting.run_tables import format_data_title
from curlrun.reporting.summary_tables import (
    Study,
    arrange_studies,
    build_summary_table,
    build_tuning_table,
    select_reference,
)
from curlrun.reporting.terminal import print_table
from curlrun.reporting.tracker import Tracker
from curlrun.serialization.files import write_atomically
from curlrun.serialization.spreadsheets import encode_safe_csv

logger = logging.getLogger(__name__)
CSV_SCHEMA = {"section": str, "table": str, "row": str, "seed": int, "figure": str, "value": float, "plus_minus": float}


@dataclass(frozen=True)
class ReportOptions:
    metric_name: str | None = None  # by default, the runs' `eval.figure`
    reference: str | None = None  # a method's label, or conditions that select one
    conditions: Sequence[Condition] = ()
    plot_keys: Sequence[str] = ()
    output_directory: Path | None = None  # by default, the directory of the runs


def write_report(root: Path, wandb_mode: str | None = None, options: ReportOptions | None = None) -> None:
    """Write report.html, .md, .tex and .csv, and the fragments. `wandb_mode` overrides the first run's `wandb.mode`."""
    options = options or ReportOptions()
    groups_by_title, exclusions = find_run_groups(root, options.conditions)
    _validate_options(options, list(groups_by_title.values()))
    studies = arrange_studies(groups_by_title.values())
    if options.reference:
        select_reference(studies, options.reference)
    summary_tables = [build_summary_table(study, options.metric_name) for study in studies]
    tuning_tables = [table for table in map(build_tuning_table, studies) if table.rows]
    result_sections = [_build_section(title, groups, studies, options) for title, groups in groups_by_title.items()]
    if tuning_tables or any(len(study.groups) > 1 for study in studies):
        descriptions = [_describe_runs(list(column.values())) for study in studies for column in study.columns.values()]
        result_sections.insert(0, ReportSection("Summary", [*summary_tables, *tuning_tables], descriptions))
    sections = list(result_sections)
    if exclusions:
        exclusion_table = Table("Runs left out", ["Folder", "Why"], exclusions, text_column_count=2)
        sections.append(ReportSection("Not in the tables", [exclusion_table]))

    directory = _create_directory(options.output_directory or root)
    title = " where ".join(filter(None, [root.resolve().name, " and ".join(map(str, options.conditions))]))
    png_files = write_document(ReportDocument(f"curlrun report: {title}", sections), directory, "report")
    write_latex_fragment(summary_tables, directory / "paper-table.tex")
    write_latex_fragment(tuning_tables, directory / "paper-appendix.tex")
    _write_csv(sections, groups_by_title, directory / "report.csv")
    for section in sections:
        logger.info(f"\n== {section.title}")
        for table in section.tables:
            print_table(table)
    other_names = "report.md, report.tex, report.csv, paper-table.tex and paper-appendix.tex"
    logger.info(f"\nWrote {directory / 'report.html'}, {other_names}.")
    if groups_by_title:
        settings = next(iter(groups_by_title.values()))[0].first["config"]["wandb"]
        wandb_config = WandbConfig(**settings | {"group": None, "mode": wandb_mode or settings["mode"]})
        tracker = Tracker(wandb_config, directory, f"report-{root.resolve().name}", {})
        tracker.log_sections(result_sections)
        tracker.log_plots([plot for section in sections for plot in section.plots], png_files)
        tracker.finish()


def _validate_options(options: ReportOptions, sections: list[list[RunGroup]]) -> None:
    runs = [run for groups in sections for group in groups for run in group.runs]
    metric_names = {name for run in runs for name in flatten_metrics(run) if not is_interval_key(name)}
    if options.metric_name and options.metric_name not in metric_names:
        suggestion = format_suggestion(options.metric_name, metric_names)
        raise CurlrunError(f"No run has the metric {options.metric_name}: {suggestion}")
    swept_keys = {key for groups in sections for key in list_swept_keys(groups)}
    for key in options.plot_keys:
        if key not in {*swept_keys, *map(abbreviate_key, swept_keys)}:
            suggestion = format_suggestion(key, swept_keys) if swept_keys else "no key is swept."
            raise CurlrunError(f"Cannot plot against {key}, which does not vary on any data set: {suggestion}")


def _build_section(title: str, groups: list[RunGroup], studies: list[Study], options: ReportOptions) -> ReportSection:
    reference = next((group for study in studies for group in study.reference_groups if group in groups), None)
    tables = build_comparison_tables(groups, options.metric_name, reference)
    plots = iter_comparison_plots(groups, options.metric_name, options.plot_keys)
    return ReportSection(title, [*tables, *plots], [_describe_runs(groups)])


def _create_directory(directory: Path) -> Path:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CurlrunError(f"Could not create {directory}: {error.strerror}.") from error
    return directory


def _write_csv(sections: list[ReportSection], groups_by_title: dict[str, list[RunGroup]], path: Path) -> None:
    frame = pl.DataFrame(
        [*_iter_table_records(sections), *_iter_run_records(groups_by_title)], CSV_SCHEMA, orient="row"
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_safe_csv(list(CSV_SCHEMA)) + encode_safe_csv(frame))


def _describe_runs(groups: list[RunGroup]) -> str:
    """Return a caption with the facts that hold for every run. The groups' labels give the other facts."""
    runs = [run for group in groups for run in group.runs]
    common_facts = [facts[0] for facts in zip(*map(_list_facts, runs), strict=True) if len(set(facts)) == 1]
    names = ", ".join(dict.fromkeys(run["config"]["name"] for run in runs))
    seeds = ", ".join(map(str, sorted({run["config"]["seed"] for run in runs})))
    hardware = "; ".join(sorted({run["environment"]["hardware"] for run in runs}))
    versions = "; ".join(sorted({_format_versions(run["environment"]) for run in runs}))
    facts = "; ".join([f"{names} on {format_data_title(runs[0])}", *common_facts])
    return f"{facts}. Seeds {seeds}, on {hardware}, with {versions}."


def _list_facts(run: Results) -> list[str]:
    return [
        f"encoder {run['config']['encoder']['_target_']}",
        f"objective {run['training']['objective']}",
        f"{run['training']['steps']:,} steps",
        f"{run['training']['items_per_step']:,} items a step",
        f"optimiser {run['config']['train']['optimizer']}",
        f"training is told {run['training']['told']}",
    ]


def _format_versions(environment: dict[str, str]) -> str:
    commit = re.sub(r"(?<=^\w{8})\w+", "", environment.get("commit", ""))  # keeps "-dirty"
    return " ".join(filter(None, ["curlrun", environment["curlrun"], commit, "and torch", environment["torch"]]))


def _iter_table_records(sections: list[ReportSection]) -> Iterator[tuple[Any, ...]]:
    """Yield a CSV record for each numeric cell of the tables, unrounded."""
    for section in sections:
        for table in section.tables:
            for row in table.rows:
                label = " | ".join(row[: table.text_column_count])
                for column, cell in zip(table.header, row, strict=True):
                    if isinstance(cell, MetricCell) and cell.value is not None:
                        yield section.title, table.title, label, None, column, cell.value, cell.error


def _iter_run_records(groups_by_title: dict[str, list[RunGroup]]) -> Iterator[tuple[Any, ...]]:
    """Yield a CSV record for each measurement of each run."""
    for title, groups in groups_by_title.items():
        for group in groups:
            for run in group.runs:
                values = flatten_keys({key: value for key, value in run.items() if key in MEASUREMENT_KEYS})
                for key, value in values.items():
                    if type(value) in (int, float) and not is_interval_key(key):
                        half_width = values.get(format_interval_key(key))
                        yield title, "runs", group.format_label(), run["config"]["seed"], key, value, half_width
