"""Write the rows to label next, or the rows that are probably mislabelled."""

import argparse
import shlex
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from curlrun.cli.arguments import (
    JoinValues,
    add_input_options,
    add_multi_label_options,
    enter_command,
    log_skipped_counts,
)
from curlrun.console import package_logger
from curlrun.errors import CurlrunError, Hint, ParameterError

if TYPE_CHECKING:
    from curlrun.data.labelled import LabelledItems
    from curlrun.data.sources import ItemSource, SourceOptions
    from curlrun.inference.classifier import FittedClassifier


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("curlrun suggest", description=__doc__)
    parser.add_argument(
        "input", metavar="INPUT", help="a table, a text file of one item per line, a directory, or an array"
    )
    parser.add_argument("output", metavar="OUTPUT", type=Path, help="a .csv, .parquet or .jsonl file")
    parser.add_argument("--count", type=int, default=40, help="the number of rows to write (default: 40)")
    parser.add_argument(
        "--pool-size", type=int, default=5000, help="of a larger INPUT, sample this many rows (default: 5000)"
    )
    parser.add_argument("--classifier", metavar="DIRECTORY", help="a classifier of the labels so far")
    parser.add_argument(
        "--mislabelled",
        action="store_true",
        help="check the labels of INPUT (default: only with --classifier, if no row is left to label)",
    )
    parser.add_argument(
        "--item", action=JoinValues, help="the column of texts or image paths (default: text), or the array"
    )
    parser.add_argument("--label", help="the column of labels, in INPUT and in OUTPUT (default: label)")
    parser.add_argument("--group", help="the column or array of related rows, which share a fold of --mislabelled")
    parser.add_argument(
        "--missing-labels", metavar="A,B", help="values that mean no label (default: NA, -1 and similar)"
    )
    add_multi_label_options(
        parser, "for --mislabelled, a label is a list of tags (default: as the classifier was fitted)"
    )
    parser.add_argument("--model", metavar="NAME_OR_RUN", help="a pretrained model, or a run directory")
    parser.add_argument("--kind", choices=["auto", "text", "image"], default="auto", help="the kind of the items")
    parser.add_argument("--case", choices=["auto", "merge", "keep"], default="auto", help="for labels such as a and A")
    parser.add_argument("--overwrite", action="store_true", help="replace OUTPUT if it exists")
    parser.add_argument("--seed", type=int, default=0)
    add_input_options(parser)
    args = parser.parse_args(argv)
    with enter_command(*vars(args)):
        _write_suggestions(args)


def _write_suggestions(args: argparse.Namespace) -> None:
    from curlrun.data.sources import SourceOptions, open_source
    from curlrun.few_shot.suggestion import check_selection_arguments
    from curlrun.inference.classifier import FittedClassifier
    from curlrun.inference.streaming import get_output_format
    from curlrun.serialization.files import check_writable, reject_input_as_output

    check_selection_arguments(args.count, args.pool_size, args.seed)
    if args.classifier and args.model and not args.mislabelled:
        raise ParameterError(
            "model",
            args.model,
            "cannot select rows for a classifier, which has its own encoder.",
            Hint("To check labels with this model, add {}.", "mislabelled", True),
        )
    cell_format = get_output_format(args.output).cell_format
    check_writable(args.output)
    options = SourceOptions(
        args.kind, args.item, "text", encoding=args.encoding, sheet=args.sheet, allow_label_lists=True
    )
    classifier = None
    if args.classifier:
        classifier = FittedClassifier.load(Path(args.classifier).expanduser(), args.device)
        options = replace(options, kind=classifier.encoder.kind, default_item=classifier.item_column or "text")
    source = open_source(args.input, options)
    reject_input_as_output(args.output, [*source.file_paths, *filter(None, [args.label, args.group])])
    if args.output.exists() and not args.overwrite:
        raise CurlrunError(
            f"{args.output} exists, and may hold labels.", Hint("To replace it, add {}.", "overwrite", True)
        )
    options = replace(options, kind=source.kind, include_all_columns=True, cell_format=cell_format)
    if not args.mislabelled:
        if _write_rows_to_label(args, options, classifier):
            return
        if not classifier:
            raise CurlrunError(
                f"Every item of {args.input} has a label.",
                Hint("To check those labels, add {}.", "mislabelled", True),
                Hint("To collect other labels, name a new column with {}.", "label"),
            )
        package_logger.info(f"Every item of {args.input} has a label, so its labels are checked.")
    _write_mislabelled_rows(args, options, classifier)


def _write_rows_to_label(args: argparse.Namespace, options: SourceOptions, classifier: FittedClassifier | None) -> bool:
    """Return whether any row is left to label. If none is, nothing is written."""
    import polars as pl

    from curlrun.data.sources import ArraySource
    from curlrun.few_shot.suggestion_tables import LABELLED_REASON, open_pool, select_rows, write_rows

    source = open_pool(args.input, options, args.label)
    missing_labels = _get_missing_labels(args, source, classifier, expects_unlabelled=True)
    rows, candidate_count = select_rows(
        source,
        missing_labels,
        args.count,
        classifier,
        pool_size=args.pool_size,
        model=args.model,
        device=args.device,
        seed=args.seed,
    )
    if not candidate_count:
        return False
    is_array = isinstance(source, ArraySource)
    label_column = "label" if is_array else args.label or "label"
    write_rows(source, rows, {label_column: pl.lit(None, pl.String)}, args.output)
    log_skipped_counts(source.path, source.skipped_counts)
    package_logger.info(f"Wrote {len(rows):,} of {candidate_count:,} candidates to {args.output}, most useful first.")
    if not classifier and not source.skipped_counts[LABELLED_REASON]:
        command = shlex.join(["python", "-m", "curlrun", "fit", *_list_fit_arguments(args, source)])
        package_logger.info(f"Fill in its column {label_column}, and run: {command}")
    return True


def _list_fit_arguments(args: argparse.Namespace, source: ItemSource) -> list[str]:
    from curlrun.data.sources import ArraySource, DirectorySource

    output = str(args.output)
    options = {"--item": args.item, "--label": args.label, "--model": args.model}
    if isinstance(source, ArraySource):
        options |= {"--label": output, "--unlabelled": args.input}
    elif source.kind == "image" and not args.item:
        options["--item"] = "file" if isinstance(source, DirectorySource) else source.item_column or "image"
    elif args.kind == "text":
        options["--kind"] = "text"
    option_arguments = [argument for option in options.items() if option[1] for argument in option]
    return [args.input if isinstance(source, ArraySource) else output, "classifier", *option_arguments]


def _write_mislabelled_rows(
    args: argparse.Namespace, options: SourceOptions, classifier: FittedClassifier | None
) -> None:
    import polars as pl

    from curlrun.data.sources import TableSource, open_source
    from curlrun.data.tags import format_tags
    from curlrun.few_shot.label_errors import find_label_errors
    from curlrun.few_shot.suggestion_tables import write_rows

    columns = {"label": args.label} | ({"group": args.group} if args.group else {})
    source = open_source(args.input, replace(options, columns=columns))
    labelled, separator = _read_labels(args, source, classifier)
    assert labelled.rows is not None
    errors = find_label_errors(
        labelled.items,
        labelled.labels,
        args.model or args.classifier,
        groups=labelled.groups,
        multi_label=bool(separator),
        device=args.device,
        seed=args.seed,
    )
    suggestions = errors.suggested_labels[: args.count]
    cells = format_tags(suggestions, separator) if separator else pl.Series(suggestions, dtype=pl.String)
    added_columns = {
        "label": pl.col("label"),
        "suggested_label": pl.lit(cells),
        "confidence": pl.lit(pl.Series(errors.confidences[: args.count])),
    }
    if isinstance(source, TableSource):
        added_columns["row_number"] = pl.col("row")
    rows = labelled.rows[errors.indices[: args.count]]
    write_rows(source, rows, added_columns, args.output)
    log_skipped_counts(source.path, source.skipped_counts)
    package_logger.info(
        f"{len(errors.indices):,} of {len(labelled.rows):,} labels differ from their out-of-fold prediction. "
        f"Wrote {len(rows):,} of those rows to {args.output}, most probable error first."
    )


def _read_labels(
    args: argparse.Namespace, source: ItemSource, classifier: FittedClassifier | None
) -> tuple[LabelledItems, str | None]:
    """Return the labelled items, and the separator of the tags if they are multi-label."""
    from curlrun.data.labelled import read_labelled_items, read_tagged_items

    multi_label = args.multi_label
    if multi_label is None and classifier:
        multi_label = classifier.tag_format.separator if classifier.tag_format else False
    missing_labels = _get_missing_labels(args, source, classifier, expects_unlabelled=False)
    if multi_label:
        return read_tagged_items(source, args.case, None if multi_label is True else multi_label, missing_labels)
    return read_labelled_items(source, args.case, True, missing_labels, allow_lists=multi_label is False), None


def _get_missing_labels(
    args: argparse.Namespace, source: ItemSource, classifier: FittedClassifier | None, expects_unlabelled: bool
) -> Collection[str]:
    """Return the values that mean "no label": as for `fit`, but never a class of `classifier`."""
    from curlrun.data.labelled import count_items_by_label, infer_missing_labels

    if args.missing_labels is not None:
        return list(filter(None, args.missing_labels.split(",")))
    if "label" not in source.options.columns:
        return []
    markers = infer_missing_labels(count_items_by_label(source, allow_unlabelled=True), expects_unlabelled)
    missing_labels = sorted(set(markers).difference(classifier.classes.astype(str) if classifier else ()))
    if missing_labels:
        package_logger.info(f"These values count as no label: {', '.join(missing_labels)}.")
    return missing_labels
