"""Run a grid on validation data, evaluate its best setting on test data, and report on the sweep's directory.

The overrides are those of `curlrun -m`. The grid uses the first seed, and the best setting all (default: seed=0,1,2).
Earlier validation runs in that directory are part of the grid if they differ only in swept keys.
"""

import argparse
from collections.abc import Sequence

from curlrun.cli.config import add_hydra_arguments, parse_overrides
from curlrun.cli.process import configure_process, exit_on_user_error
from curlrun.errors import CurlrunError


def main(argv: Sequence[str] | None = None) -> None:
    """Run `curlrun tune ARGV`."""
    parser = argparse.ArgumentParser("curlrun tune", description=__doc__)
    add_hydra_arguments(parser)
    options = parser.parse_intermixed_args(argv)
    if not options.overrides:
        parser.error("expected a grid, such as train.lr=0.001,0.01")
    configure_process()
    with exit_on_user_error():
        _tune_grid(options.overrides, options.config_dir)


def _tune_grid(overrides: Sequence[str], config_directory: str | None) -> None:
    if any(override.lstrip("+").startswith("eval.split=") for override in overrides):
        raise CurlrunError("Remove eval.split: the grid uses validation data, and its best setting test data.")
    from curlrun.cli.sweeps import check_jobs_succeeded, get_sweep_directory, run_sweep, summarize_sweep
    from curlrun.reporting.report import write_report

    seed_override = parse_overrides(["seed=0,1,2", *(line for line in overrides if line.startswith("seed="))])["seed"]
    seeds = [*seed_override.sweep_string_iterator()] if seed_override.is_sweep_override() else [seed_override.value()]
    grid = [override for override in overrides if not override.startswith("seed=")]
    grid_results = run_sweep([*grid, "eval.split=val", f"seed={seeds[0]}"], config_directory)
    best_settings = summarize_sweep(grid_results, grid, config_directory)
    if not best_settings:  # otherwise a failed job, such as one that diverged, is only an inferior setting
        check_jobs_succeeded(grid_results)
        raise CurlrunError("No run of the grid has the metric that eval.figure selects.")
    for test_overrides in best_settings:
        test_results = run_sweep([*test_overrides, f"seed={','.join(map(str, seeds))}"], config_directory)
        summarize_sweep(test_results, test_overrides, config_directory)
        check_jobs_succeeded(test_results)
    write_report(get_sweep_directory(grid_results))
