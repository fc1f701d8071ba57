"""Fit a classifier to a few labelled texts, images or vectors, estimate its accuracy, and save it."""

import argparse
import itertools
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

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
    from curlrun.data.sources import ItemSource


class Inputs(NamedTuple):
    labelled: LabelledItems
    unlabelled_items: list[Any] | None
    item_column: str | None
    separator: str | None  # of the tags, with --multi-label


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("curlrun fit", description=__doc__)
    parser.add_argument(
        "input", metavar="INPUT", help="a table, a directory of one subdirectory per class, or an array"
    )
    parser.add_argument("output", metavar="OUT", type=Path, help="the directory to save the classifier in")
    parser.add_argument(
        "--item",
        action=JoinValues,
        help="the column of texts or image paths (default: text), or the array. Several text columns are joined: A,B",
    )
    parser.add_argument(
        "--label", help="the column or array of labels (default: label); or a column of 0 and 1 for each tag: A,B"
    )
    parser.add_argument("--group", help="the column or array that marks related rows, such as one customer's")
    parser.add_argument(
        "--missing-labels", metavar="A,B", help="values that mean no label (default: NA, -1 and similar)"
    )
    parser.add_argument("--unlabelled", metavar="FILE", help="more items, in any form that predict takes")
    parser.add_argument("--unlabelled-sheet", metavar="SHEET", help="the sheet of --unlabelled (default: as --sheet)")
    parser.add_argument("--model", metavar="NAME_OR_RUN", help="a pretrained model, or a run directory")
    parser.add_argument(
        "--classes",
        metavar="A,B|FILE",
        help="class names; a text file of them; or a table with the columns label and description. "
        "With this option, INPUT needs no labels",
    )
    add_multi_label_options(
        parser, "a label is a list of tags, and may be empty (default separator: the first of ; | and , that occurs)"
    )
    parser.add_argument("--fast", action="store_true", help="distil a text classifier into static token embeddings")
    parser.add_argument("--quality", choices=["default", "best"], default="default", help="best has a larger model")
    parser.add_argument("--no-names", action="store_true", help="do not use the class names as examples")
    parser.add_argument("--no-forecast", action="store_true", help="tune once, without cross-validation")
    parser.add_argument("--tune", action=argparse.BooleanOptionalAction, help="default: only text transformers")
    parser.add_argument("--kind", choices=["auto", "text", "image"], default="auto", help="the kind of the items")
    parser.add_argument("--case", choices=["auto", "merge", "keep"], default="auto", help="for labels such as a and A")
    parser.add_argument("--overwrite", action="store_true", help="replace a classifier that is saved in OUT")
    parser.add_argument("--seed", type=int, default=0)
    add_input_options(parser)
    args = parser.parse_args(argv)
    with (
        enter_command(
            "item",
            "label",
            "group",
            "missing_labels",
            "unlabelled",
            "model",
            "tune",
            "kind",
            "case",
            "seed",
            "overwrite",
            "quality",
            "multi_label",
            "fast",
            names="--classes",
        ),
    ):
        _fit_classifier(args)


def _read_inputs(args: argparse.Namespace) -> Inputs:
    from curlrun.data.labelled import (
        LabelledItems,
        has_labels,
        read_labelled_items,
        read_tagged_items,
        read_unlabelled_items,
    )
    from curlrun.data.sources import SourceOptions, open_source
    from curlrun.few_shot.fitting import MAX_UNLABELLED_COUNTS
    from curlrun.limits import Limit

    row_limit = Limit.ITEMS if _is_input_unlabelled_too(args) else Limit.FEW_SHOT_ITEMS
    options = SourceOptions(
        args.kind, args.item, "text", {}, args.encoding, args.sheet, row_limit=row_limit, allow_label_lists=True
    )
    is_labelled = (
        not args.classes or bool(args.label or args.group or args.multi_label) or has_labels(args.input, options)
    )
    columns = ({"label": args.label} if is_labelled else {}) | ({"group": args.group} if args.group else {})
    source = open_source(args.input, replace(options, columns=columns))
    missing_labels = None if args.missing_labels is None else list(filter(None, args.missing_labels.split(",")))
    separator = None
    if args.multi_label:
        requested_separator = None if args.multi_label is True else args.multi_label
        labelled, separator = read_tagged_items(source, args.case, requested_separator, missing_labels)
    elif is_labelled:
        allow_lists = args.multi_label is False
        labelled = read_labelled_items(source, args.case, _is_input_unlabelled_too(args), missing_labels, allow_lists)
    else:
        labelled = LabelledItems(read_unlabelled_items(source, MAX_UNLABELLED_COUNTS[source.kind], args.seed))
        if not labelled.items:
            raise CurlrunError(f"{source.path} has no item.")
        package_logger.info(
            f"{source.path} has no labels, so the classes are learnt from their names and descriptions."
        )
    unlabelled_items = _read_unlabelled_input(args, source, labelled) if args.unlabelled else None
    log_skipped_counts(source.path, source.skipped_counts)
    return Inputs(labelled, unlabelled_items, source.item_column, separator)


def _is_input_unlabelled_too(args: argparse.Namespace) -> bool:
    """Return whether --unlabelled names the file and the sheet of INPUT."""
    input_path = Path(args.input).expanduser().resolve()
    is_same_file = bool(args.unlabelled) and Path(args.unlabelled).expanduser().resolve() == input_path
    return is_same_file and args.unlabelled_sheet in (None, args.sheet)


def _read_unlabelled_input(args: argparse.Namespace, source: ItemSource, labelled: LabelledItems) -> list[Any] | None:
    """Return the items of --unlabelled. `labelled` was read from `source`, which is INPUT."""
    from curlrun.data.labelled import NO_LABEL_REASON, read_unlabelled_items
    from curlrun.data.sources import SourceOptions, open_source
    from curlrun.few_shot.fitting import MAX_UNLABELLED_COUNTS

    max_count = MAX_UNLABELLED_COUNTS[source.kind]
    if not _is_input_unlabelled_too(args):
        options = SourceOptions(
            source.kind,
            default_item=source.item_column,
            encoding=args.encoding,
            sheet=args.unlabelled_sheet,
            default_sheet=args.sheet,
            parameter="unlabelled",
        )
        unlabelled_source = open_source(args.unlabelled, options)
        items = read_unlabelled_items(unlabelled_source, max_count, args.seed)
        log_skipped_counts(unlabelled_source.path, unlabelled_source.skipped_counts)
        return items
    if args.multi_label:
        raise ParameterError(
            "unlabelled", args.unlabelled, "is INPUT, in which an empty label is an item without tags."
        )
    if labelled.labels is None:
        return None
    skipped_counts = source.skipped_counts.copy()  # the second pass skips the same rows again
    items = read_unlabelled_items(source, max_count, args.seed, labelled.missing_labels)
    skipped_counts[NO_LABEL_REASON] -= len(items)
    source.skipped_counts = skipped_counts
    if labelled.missing_labels:
        package_logger.info(f"These values count as no label: {', '.join(labelled.missing_labels)}.")
    return items


def _select_names(
    descriptions: dict[str, str | None] | None, inputs: Inputs, should_use_labels: bool
) -> bool | dict[str, str | None]:
    """Return the estimator's `names`. With `should_use_labels`, a label that `descriptions` lacks is its own name."""
    from curlrun.data.class_names import reject_misspelt_classes

    if descriptions is None:
        return should_use_labels
    labels = [] if inputs.labelled.labels is None else inputs.labelled.labels.tolist()
    distinct_labels = dict.fromkeys(itertools.chain.from_iterable(labels) if inputs.separator else labels)
    reject_misspelt_classes(descriptions, distinct_labels)
    return distinct_labels | descriptions if should_use_labels else descriptions


def _fit_classifier(args: argparse.Namespace) -> None:
    from curlrun.data.class_names import read_class_descriptions
    from curlrun.few_shot.estimator import FewShotClassifier
    from curlrun.inference.classifier import check_output_directory
    from curlrun.serialization.schemas import CLASSIFIER_FILE_NAME

    output_directory = args.output.expanduser()
    check_output_directory(output_directory)
    if (output_directory / CLASSIFIER_FILE_NAME).exists() and not args.overwrite:
        raise CurlrunError(
            f"{args.output} already holds a classifier.", Hint("To replace it, add {}.", "overwrite", True)
        )
    descriptions = None if args.classes is None else read_class_descriptions(args.classes, args.encoding)
    inputs = _read_inputs(args)
    labelled = inputs.labelled

    classifier = FewShotClassifier(
        args.model,
        names=_select_names(descriptions, inputs, not args.no_names),
        tune="auto" if args.tune is None else args.tune,
        forecast=not args.no_forecast,
        device=args.device,
        seed=args.seed,
        verbose=True,
        quality=args.quality,
        multi_label=inputs.separator or False,
        fast=args.fast,
    )
    classifier.fit(labelled.items, labelled.labels, inputs.unlabelled_items, groups=labelled.groups, missing_labels=())
    classifier.column_ = inputs.item_column
    classifier.save(args.output, overwrite=args.overwrite)
    if classifier.teacher_forecast_:
        package_logger.info(f"\nTeacher: {str(classifier.teacher_forecast_).splitlines()[0]}")
    heading = "Student: " if classifier.teacher_forecast_ else "\n"
    package_logger.info(f"{heading}{classifier.forecast_ or 'No forecast was made.'}")
    package_logger.info(f"\nTo use it: python -m curlrun predict {shlex.quote(str(args.output))} INPUT predictions.csv")
