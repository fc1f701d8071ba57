"""A classifier's score on a test set, as terminal tables and a confusion plot."""

import io
import logging
import warnings
from collections import Counter
from collections.abc import Iterator

import numpy as np

from curlrun.evaluation.classification import ClassMetrics
from curlrun.inference.scoring import MultiLabelScore, RowSummary, Score
from curlrun.reporting.document import Table, format_metric
from curlrun.reporting.formats import MATPLOTLIB_SETTINGS
from curlrun.reporting.terminal import print_table

logger = logging.getLogger(__name__)

MAX_DISPLAYED_CLASS_COUNT = 30
MAX_DISPLAYED_ERROR_COUNT = 10
MAX_LABEL_LENGTH = 28
MAX_ITEM_LENGTH = 60


def print_score(score: Score) -> None:
    """Print the tables, and last the summary."""
    _print_tables(_build_class_table(score["classes"]), _build_calibration_table(score), _build_error_table(score))
    lines = [
        *_describe_rows(score, "Not scored"),
        f"Accuracy: {score['accuracy']:.1f}% on {score['scored']:,} items ({_format_interval(score)}).",
        f"Always predicting the commonest class gives {score['majority_baseline']:.1f}%.",
        f"Balanced accuracy: {score['balanced_accuracy']:.1f}%. Macro F1: {score['macro_f1']:.1f}%.",
    ]
    logger.info("\n".join(["", *lines]))


def print_multi_label_score(score: MultiLabelScore) -> None:
    """Print the tables, and last the summary."""
    _print_tables(_build_class_table(score["classes"]), _build_error_table(score))
    lines = [
        *_describe_rows(score, "Counted as missed"),
        f"Micro-F1: {score['micro_f1']:.1f}% on {score['scored']:,} items ({_format_interval(score)}).",
        f"Always predicting the most frequent tags gives {score['constant_baseline']:.1f}%.",
        f"Precision: {score['micro_precision']:.1f}%. Recall: {score['micro_recall']:.1f}%. "
        f"Macro-F1: {score['macro_f1']:.1f}%. Items with exactly their tags: {score['exact_match']:.1f}%.",
    ]
    logger.info("\n".join(["", *lines]))


def _print_tables(*tables: Table) -> None:
    for table in tables:
        if table.rows:
            print_table(table)


def _format_interval(score: Score | MultiLabelScore) -> str:
    return f"95% confidence interval: {score['low']:.1f}% to {score['high']:.1f}%"


def _describe_rows(score: RowSummary, unknown_label_treatment: str) -> Iterator[str]:
    if labels := [f"{label!r} ({count:,})" for label, count in score["unknown_labels"].items()]:
        listing = ", ".join(labels[:MAX_DISPLAYED_CLASS_COUNT])
        remainder = ", ..." if len(labels) > MAX_DISPLAYED_CLASS_COUNT else "."
        yield f"{unknown_label_treatment}, since the model lacks them: {listing}{remainder}"
    if aliases := [f"{label!r} as {name!r}" for label, name in score["label_aliases"].items()]:
        yield f"Labels were read as the model spells them: {', '.join(aliases[:MAX_DISPLAYED_CLASS_COUNT])}."
    if not score["training_items_known"]:
        yield "This model does not record its training items. If the input has any, the figures are too high."


def _build_class_table(classes: list[ClassMetrics]) -> Table:
    classes = sorted(classes, key=lambda row: np.inf if row["f1"] is None else row["f1"])
    rows = [
        [row["label"], *map(format_metric, (row["precision"], row["recall"], row["f1"])), f"{row['support']:,}"]
        for row in classes[:MAX_DISPLAYED_CLASS_COUNT]
    ]
    notes = [f"--json lists all {len(classes):,} classes."] if len(classes) > len(rows) else []
    return Table("Classes, lowest F1 first", ["Class", "Precision", "Recall", "F1", "Items"], rows, notes)


def _build_calibration_table(score: Score) -> Table:
    rows = [
        [format_metric(row["confidence"]), format_metric(row["accuracy"]), f"{row['count']:,}"]
        for row in score["calibration"]
    ]
    note = f"Calibration error, the mean gap between the first two columns: {score['calibration_error']:.1f} points."
    return Table("Calibration", ["Confidence", "Accuracy", "Items"], rows, [note], text_column_count=0)


def _build_error_table(score: RowSummary) -> Table:
    rows = [
        [
            str(error["row"]),
            _truncate_text(error["item"] or "", MAX_ITEM_LENGTH),
            error["label"],
            error["predicted"],
            format_metric(error["confidence"]),
        ]
        for error in score["worst_errors"][:MAX_DISPLAYED_ERROR_COUNT]
    ]
    return Table("Most confident errors", ["Row", "Item", "Label", "Predicted", "Confidence"], rows, [], 4)


def _truncate_text(text: str, max_length: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= max_length else f"{line[: max_length - 1]}…"


def render_confusion_plot(score: Score, file_format: str) -> bytes:
    """Return the content of a "png", "svg" or "pdf" file. Of many classes, it shows those with the most errors."""
    import matplotlib
    from matplotlib.figure import Figure

    supports = {row["label"]: row["support"] for row in score["classes"]}
    error_counts = Counter(dict.fromkeys(supports, 0))
    for entry in score["confusion"]:
        if entry["label"] != entry["predicted"]:
            error_counts.update({entry["label"]: entry["count"], entry["predicted"]: entry["count"]})
    displayed_labels = dict(error_counts.most_common(MAX_DISPLAYED_CLASS_COUNT))
    labels = [label for label in supports if label in displayed_labels]
    counts = np.zeros((len(labels), len(labels)), np.int64)
    for entry in score["confusion"]:
        if entry["label"] in displayed_labels and entry["predicted"] in displayed_labels:
            counts[labels.index(entry["label"]), labels.index(entry["predicted"])] = entry["count"]
    percentages = 100 * counts / np.array([[max(supports[label], 1)] for label in labels])
    names = [_truncate_text(label, MAX_LABEL_LENGTH) for label in labels]
    title = "Confusion matrix"
    if len(labels) < len(supports):
        title += f": the {len(labels)} of {len(supports):,} classes with the most errors"

    with matplotlib.rc_context(MATPLOTLIB_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(3.5 + 0.3 * len(labels), 2.8 + 0.3 * len(labels)), dpi=130)
        axes = figure.add_subplot(title=title, xlabel="predicted", ylabel="label")
        image = axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100)
        figure.colorbar(image, label="% of the label's items", shrink=0.6)
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
        for row, column in np.argwhere(counts).tolist():
            color = "white" if percentages[row, column] > 50 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=color, size=7)
        figure.savefig(buffer := io.BytesIO(), format=file_format, bbox_inches="tight")
    return buffer.getvalue()
