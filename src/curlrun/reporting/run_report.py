"""The outputs of one run: its W&B run, its log, its page and its summary in the terminal."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image

from curlrun.config.schema import WandbConfig, flatten_keys, validate_settings
from curlrun.data.items import Arrays, Items, Texts
from curlrun.devices import translate_memory_errors
from curlrun.experiment.diagnostics import NeighbourRows
from curlrun.experiment.recorder import Recorder, record_run
from curlrun.experiment.results import MEASUREMENT_KEYS, Results
from curlrun.experiment.run_directory import RunDirectory
from curlrun.reporting.caveats import describe_training_caveats
from curlrun.reporting.document import Gallery, ReportDocument, ReportSection, Table, Tile
from curlrun.reporting.formats import write_html
from curlrun.reporting.run_plots import iter_run_plots
from curlrun.reporting.run_summary import describe_comparison, explain_missing_metrics
from curlrun.reporting.run_tables import build_run_tables, format_data_title, list_columns
from curlrun.reporting.terminal import print_run_summary, print_table
from curlrun.reporting.tracker import Tracker

MAX_TEXT_LENGTH = 200
THUMBNAIL_SIZE = (96, 96)


@contextmanager
def track_run(run_directory: RunDirectory, config: dict[str, Any]) -> Iterator[tuple[Recorder, Tracker]]:
    """Record a run in `run_directory` and in W&B. An exception marks both as failed."""
    with record_run(run_directory, config) as recorder, translate_memory_errors():
        wandb_config = validate_settings(WandbConfig, config["wandb"], "wandb")
        run_id = str(run_directory.read_status().wandb_id)
        name = wandb_config.name or f"{config['name']}-{run_id[:4]}"
        tracker = Tracker(wandb_config, run_directory.path, name, config, run_id)
        recorder.on_point = tracker.log_step
        try:
            yield recorder, tracker
        except BaseException:
            tracker.finish(failed=True)
            raise
        tracker.finish()


def report_run(
    results: Results, items: Items, neighbours: NeighbourRows, run_directory: RunDirectory, tracker: Tracker
) -> Results:
    """Write every table to the log and the page, finish the W&B run, print the summary, and return `results`."""
    for table in build_run_tables(results):
        print_table(table, logging.DEBUG)
    tracker.log_summary({key: value for key, value in results.items() if key in MEASUREMENT_KEYS})
    for key, accuracies in [("table", results["metrics"]), ("unseen_classes_table", results.get("unseen_classes"))]:
        if accuracies:
            columns = list_columns(accuracies.values())
            rows = [[results["data"]["name"], task, *map(row.get, columns)] for task, row in accuracies.items()]
            tracker.log_table(key, ["data", "metric", *columns], rows)
    write_html(build_run_page(results, items, neighbours), run_directory.page_file)
    tracker.finish()  # before the summary, so that the output ends with the result
    print_run_summary(results, run_directory.path)
    return results


def build_run_page(results: Results, items: Items, neighbours: NeighbourRows) -> ReportDocument:
    """Return the content of run.html."""
    embedding_parts = _build_confusion_table(results), _build_gallery(items, neighbours)
    sections = [
        ReportSection("Results", [*build_run_tables(results)]),
        ReportSection("Plots", [*iter_run_plots(results)], [f"Training was told {results['training']['told']}."]),
        ReportSection("Embeddings", [part for part in embedding_parts if part.rows]),
        ReportSection("Record", [_build_config_table(results)]),
    ]
    title = f"{results['config']['name']}: {format_data_title(results)}"
    summary = [
        *describe_training_caveats(results),
        *describe_comparison(results, "RUN_DIR"),
        *explain_missing_metrics(results),
    ]
    return ReportDocument(title, [section for section in sections if section.parts], summary)


def _build_config_table(results: Results) -> Table:
    durations = {f"seconds: {name}": round(seconds, 1) for name, seconds in results["seconds"].items()}
    values = {**flatten_keys(results["config"]), **results["environment"], **durations}
    rows = [[key, str(value)] for key, value in values.items()]
    return Table("Config and environment", ["", ""], rows, text_column_count=2)


def _build_confusion_table(results: Results) -> Table:
    confusions = results.get("confusions", [])
    rows = [[entry["class"], entry["taken_for"], f"{entry['count']} of {entry['of']}"] for entry in confusions]
    return Table("Most confused classes, by μ", ["Class", "Taken for", "Test items"], rows, text_column_count=2)


def _build_gallery(items: Items, neighbours: NeighbourRows) -> Gallery:
    rows = [[_build_tile(items, index, caption) for index, caption in row] for row in neighbours]
    return Gallery("Nearest neighbours", rows, ["Each row is a held-out item and the held-out items nearest to it."])


def _build_tile(items: Items, index: int, caption: str) -> Tile:
    if isinstance(items, Texts):
        text = items.texts[index]
        return Tile(caption, text=text if len(text) <= MAX_TEXT_LENGTH else text[:MAX_TEXT_LENGTH] + "…")
    if isinstance(items, Arrays) and items.kind == "image":
        image = Image.fromarray(np.asarray(items.array[index]))
        image.thumbnail(THUMBNAIL_SIZE)
        image.save(buffer := io.BytesIO(), "png")
        return Tile(caption, png=buffer.getvalue())
    return Tile(caption, text=f"item {index}")
