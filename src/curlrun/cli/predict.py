"""Write a label and a confidence for every row of the input, followed by the row's cells."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from curlrun.cli.arguments import JoinValues, add_input_options, add_run_arguments, enter_command, log_skipped_counts
from curlrun.cli.standard_streams import INPUT_NAME, OUTPUT_NAME, STREAM_ARGUMENT, open_input_path, open_output_path

INPUT_FORMATS = ("txt", "csv", "tsv", "jsonl", "json", "parquet", "npy", "npz")
OUTPUT_FORMATS = ("csv", "jsonl", "parquet")
COUNT_DESCRIPTIONS = {
    "empty": "have no item",
    "unreadable": "have an unreadable image",
    "out_of_scope": "are out of scope",
    "unanswered": "are unanswered",
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("curlrun predict", description=__doc__)
    add_run_arguments(parser, "CLASSIFIER", "the directory that curlrun fit wrote")
    parser.add_argument(
        "input",
        metavar="INPUT",
        help="a table, a text file of one item per line, a directory, or an array; - is standard input",
    )
    parser.add_argument(
        "output",
        metavar="OUTPUT",
        help="a .csv file for spreadsheets; or .parquet or .jsonl, with cells unchanged; - is standard output",
    )
    parser.add_argument(
        "--item",
        "--column",
        action=JoinValues,
        help="the table's column, or the .npz file's array (default: as in fit)",
    )
    parser.add_argument("--precision", type=float, help="label only the rows that together reach this, such as 0.95")
    parser.add_argument("--runner-up", action="store_true", help="add the second most probable label")
    parser.add_argument("--examples", metavar="FILE", help="add the nearest of these labelled items, and its label")
    parser.add_argument("--label", help="the column or array of labels in --examples (default: label)")
    parser.add_argument("--input-format", choices=INPUT_FORMATS, help="of standard input (default: txt; vectors: npy)")
    parser.add_argument("--output-format", choices=OUTPUT_FORMATS, help="of standard output (default: csv)")
    add_input_options(parser)
    args = parser.parse_args(argv)
    if args.input_format and args.input != STREAM_ARGUMENT:
        parser.error("--input-format requires - as INPUT; a file's suffix gives its format")
    if args.output_format and args.output != STREAM_ARGUMENT:
        parser.error("--output-format requires - as OUTPUT; a file's suffix gives its format")
    if args.label and not args.examples:
        parser.error("--label requires --examples")
    with (
        enter_command("item", "precision", "examples", "label"),
        open_output_path(args.output, args.output_format or "csv") as output_path,
    ):
        _write_predictions(args, output_path)


def _write_predictions(args: argparse.Namespace, output_path: Path) -> None:
    from curlrun.data.items import format_token_statistics
    from curlrun.data.sources import SourceOptions, open_source
    from curlrun.inference.classifier import FittedClassifier
    from curlrun.inference.explanations import LabelledExamples
    from curlrun.inference.streaming import RowPredictor, get_output_format
    from curlrun.serialization.files import reject_input_as_output

    cell_format = get_output_format(output_path).cell_format
    classifier = FittedClassifier.load(Path(args.run).expanduser(), args.device, args.encoder_class)
    kind = classifier.encoder.kind
    options = SourceOptions(kind, args.item, classifier.item_column, encoding=args.encoding, sheet=args.sheet)
    examples = None
    if args.examples:
        example_options = replace(
            options,
            item=None,
            default_item=classifier.item_column or args.item or "text",
            columns={"label": args.label},
            sheet=None,
            default_sheet=args.sheet,
            parameter="examples",
        )
        example_source = open_source(args.examples, example_options)
        reject_input_as_output(output_path, example_source.file_paths)
        examples = LabelledExamples.from_source(classifier.encoder, example_source)
        log_skipped_counts(example_source.path, example_source.skipped_counts)

    predictor = RowPredictor(classifier, args.precision, args.runner_up, examples)
    with open_input_path(args.input, args.input_format or ("npy" if kind == "vector" else "txt")) as input_path:
        source = open_source(input_path, replace(options, include_all_columns=True, cell_format=cell_format))
        if args.input == STREAM_ARGUMENT:
            source.path = Path(INPUT_NAME)  # its parent, against which image paths resolve, is the working directory
        predictor.predict_file(source, output_path)
    log_skipped_counts(source.path, source.skipped_counts)
    counts = predictor.counts
    remarks = [f"{counts[name]:,} {text}." for name, text in COUNT_DESCRIPTIONS.items() if counts[name]]
    output_name = OUTPUT_NAME if args.output == STREAM_ARGUMENT else output_path
    print(f"Wrote {counts['rows']:,} rows to {output_name}.", *remarks)
    if predictor.token_statistics["cut_texts"] or predictor.token_statistics["unknown_tokens"]:
        print(format_token_statistics(predictor.token_statistics))
