"""Embed the items of a file or directory with a run's encoder, in their order."""

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from curlrun.cli.arguments import JoinValues, add_input_options, add_run_arguments, enter_command, log_skipped_counts


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("curlrun embed", description=__doc__)
    add_run_arguments(parser)
    parser.add_argument(
        "input", metavar="INPUT", help="a table, a text file of one item per line, a directory, or an array"
    )
    parser.add_argument("output", metavar="OUTPUT", type=Path, help="a .npy or .parquet file")
    parser.add_argument(
        "--column", action=JoinValues, help="the table's column, or the .npz file's array (default: as in training)"
    )
    add_input_options(parser)
    args = parser.parse_args(argv)
    with enter_command(item="--column"):
        from curlrun.data.items import format_token_statistics
        from curlrun.data.sources import SourceOptions, open_source
        from curlrun.experiment.run_directory import RunDirectory
        from curlrun.inference.streaming import embed_file
        from curlrun.inference.trained import load

        run = RunDirectory(args.run)
        encoder = load(args.run, args.device, args.encoder_class)
        training_column = run.read_config().dataset.settings.get("item") if run.config_file.exists() else None
        options = SourceOptions(encoder.kind, args.column, training_column, encoding=args.encoding, sheet=args.sheet)
        source = open_source(args.input, options)
        token_statistics = Counter[str]()
        row_count = embed_file(encoder, source, args.output, token_statistics)
        log_skipped_counts(source.path, source.skipped_counts)
        print(f"Wrote {row_count:,} embeddings to {args.output}")
        if token_statistics:
            print(format_token_statistics(token_statistics))
