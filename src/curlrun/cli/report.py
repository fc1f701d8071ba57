"""Collect every run under DIR into report.html, .md, .tex and .csv, and log its tables and plots to W&B.

paper-table.tex has methods as rows and data sets as columns, and paper-appendix.tex has their tuned values.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from curlrun.cli.process import configure_process, exit_on_user_error


def main(argv: Sequence[str] | None = None) -> None:
    """Run `curlrun report ARGV`."""
    parser = argparse.ArgumentParser("curlrun report", description=__doc__)
    parser.add_argument("directory", metavar="DIR", type=Path)
    parser.add_argument("--metric", help="such as avg-2/mu or recall@1 (default: the runs' eval.figure)")
    parser.add_argument("--reference", metavar="ROW", help="the method to subtract from the others, or KEY=VALUE")
    parser.add_argument(
        "--where", metavar="KEY=VALUE", action="append", default=[], help="keep these runs; also KEY=A,B and KEY!=A"
    )
    parser.add_argument("--plot", metavar="KEY", action="append", default=[], help="plot the metric against this key")
    parser.add_argument("--output", type=Path, help="the output directory (default: DIR)")
    parser.add_argument("--wandb", choices=["auto", "online", "offline", "disabled"], help="default: the runs' mode")
    options = parser.parse_args(argv)
    configure_process()
    with exit_on_user_error():
        from curlrun.reporting.report import ReportOptions, write_report
        from curlrun.reporting.run_filter import Condition

        conditions = [Condition.parse(text) for text in options.where]
        output_directory = options.output and options.output.expanduser()
        report_options = ReportOptions(options.metric, options.reference, conditions, options.plot, output_directory)
        write_report(options.directory.expanduser(), options.wandb, report_options)
