"""Measure a classifier on labelled items that it was not trained on."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from curlrun.cli.arguments import JoinValues, add_input_options, add_run_arguments, enter_command, log_skipped_counts
from curlrun.console import package_logger
from curlrun.errors import ParameterError

PLOT_FORMATS = ("png", "svg", "pdf")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("curlrun score", description=__doc__)
    add_run_arguments(parser, "CLASSIFIER", "the directory that curlrun fit wrote")
    parser.add_argument("input", metavar="INPUT", help="labelled items, in any form that fit takes")
    parser.add_argument(
        "--item", action=JoinValues, help="the table's column, or the .npz file's array (default: as in fit)"
    )
    parser.add_argument("--label", help="the column or array of labels (default: label)")
    parser.add_argument("--json", metavar="FILE", type=Path, help="write every figure to this file")
    parser.add_argument(
        "--plot",
        metavar="FILE",
        type=Path,
        help="the confusion plot, a .png, .svg or .pdf file (default: CLASSIFIER-confusion.png, here)",
    )
    add_input_options(parser)
    args = parser.parse_args(argv)
    with enter_command("item", "label", "json", "plot"):
        _score_classifier(args)


def _score_classifier(args: argparse.Namespace) -> None:
    from curlrun.data.sources import SourceOptions, open_source
    from curlrun.inference.classifier import FittedClassifier
    from curlrun.inference.scoring import Scorer
    from curlrun.reporting.score import print_multi_label_score, print_score, render_confusion_plot
    from curlrun.serialization.files import check_writable, reject_input_as_output, write_atomically, write_json

    model_path = Path(args.run).expanduser()
    plot_path = args.plot or Path(f"{model_path.resolve().name}-confusion.png")
    plot_format = plot_path.suffix[1:].lower()
    if plot_format not in PLOT_FORMATS:
        raise ParameterError("plot", plot_path, "must end in .png, .svg or .pdf.")
    if args.json == plot_path:
        raise ParameterError("json", args.json, "is also the path of the plot.")
    classifier = FittedClassifier.load(model_path, args.device, args.encoder_class)
    if classifier.is_multi_label and args.plot:
        raise ParameterError(
            "plot", args.plot, "does not apply to a multi-label classifier, which has no confusion matrix."
        )
    item_column = classifier.item_column or "text"
    options = SourceOptions(
        classifier.encoder.kind,
        args.item,
        item_column,
        {"label": args.label},
        args.encoding,
        args.sheet,
        allow_label_lists=classifier.is_multi_label,
    )
    source = open_source(args.input, options)
    input_paths = [*source.file_paths, model_path, *model_path.glob("*.safetensors")]
    for output_path in filter(None, [None if classifier.is_multi_label else plot_path, args.json]):
        reject_input_as_output(output_path, input_paths)
        check_writable(output_path)

    scorer = Scorer(classifier, source)
    if classifier.tag_format:
        tag_score = scorer.score_tags(classifier.tag_format.separator)
        if args.json:
            write_json(args.json, tag_score)
        print_multi_label_score(tag_score)
        log_skipped_counts(source.path, source.skipped_counts)
        return
    score = scorer.score_labels()
    if args.json:
        write_json(args.json, score)
    with write_atomically(plot_path) as temporary_path:
        temporary_path.write_bytes(render_confusion_plot(score, plot_format))
    print_score(score)
    log_skipped_counts(source.path, source.skipped_counts)
    package_logger.info(f"Confusion plot: {plot_path}")
