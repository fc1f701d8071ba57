"""Write a directory from which a classifier predicts with onnxruntime, without torch and curlrun."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from curlrun.cli.arguments import JoinValues, add_input_options, add_run_arguments, enter_command, log_skipped_counts
from curlrun.console import package_logger

MAX_CHECK_ITEM_COUNT = 20_000  # a larger file is subsampled


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("curlrun export", description=__doc__)
    add_run_arguments(parser, "CLASSIFIER", "the directory that curlrun fit wrote")
    parser.add_argument("directory", metavar="DIRECTORY", type=Path, help="a new or empty directory")
    parser.add_argument("--int8", action="store_true", help="quantise the weights to 8 bits; requires --check")
    parser.add_argument("--check", metavar="FILE", help="items; the export must keep 98%% of their predicted labels")
    parser.add_argument("--item", action=JoinValues, help="the column or array of --check (default: as in fit)")
    add_input_options(parser)
    args = parser.parse_args(argv)
    with enter_command("item", "int8", "check"):
        from curlrun.data.labelled import read_unlabelled_items
        from curlrun.data.sources import SourceOptions, open_source
        from curlrun.inference.classifier import FittedClassifier
        from curlrun.inference.export import export_classifier

        classifier = FittedClassifier.load(Path(args.run).expanduser(), args.device, args.encoder_class)
        check_items = None
        if args.check:
            options = SourceOptions(
                classifier.encoder.kind,
                args.item,
                classifier.item_column,
                encoding=args.encoding,
                sheet=args.sheet,
                parameter="check",
            )
            source = open_source(args.check, options)
            check_items = read_unlabelled_items(source, MAX_CHECK_ITEM_COUNT, seed=0)
            log_skipped_counts(source.path, source.skipped_counts)
        export_classifier(classifier, args.directory.expanduser(), args.int8, check_items)
        package_logger.info(f"Wrote {args.directory}. Its README.md says how to use it.")
