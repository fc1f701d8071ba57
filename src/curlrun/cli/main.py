"""The `curlrun` command: dispatch to a subcommand, or train.

Each command imports torch only after it has parsed its arguments, so that `--help` is quick.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from hydra.types import RunMode

from curlrun.cli.config import (
    RESUME_PREFIXES,
    add_hydra_arguments,
    compose_hydra_config,
    open_hydra,
    prepare_overrides,
    quote_override,
)
from curlrun.cli.process import configure_process, exit_on_user_error
from curlrun.errors import format_suggestion

SUBCOMMANDS = ("fit", "predict", "score", "suggest", "export", "embed", "judge", "report", "tune")
CONFIG_GROUPS = ("experiment", "dataset", "sampler", "encoder", "objective", "eval", "sweep", "launch")
HELP = """\
Train an encoder on groups of similar items, evaluate it with few labels, and certify it.
`python -m curlrun` is the same command as `curlrun`.

Training:

  curlrun                                 scikit-learn's digits: offline, in seconds
  curlrun +experiment=cifar100_cpu        an experiment
  curlrun +experiment=images dataset.path=DIR
  curlrun +experiment=table dataset.path=FILE dataset.item=COLUMN dataset.group=COLUMN
  curlrun -m objective.k=1,4 seed=0,1     a sweep
  curlrun resume=RUN_DIR                  resume a stopped run
  curlrun resume=RUN_DIR train.steps=N    train a finished run for longer

Subcommands (each has --help):

  curlrun fit       fit a classifier to a few labelled items
  curlrun predict   label new items with a classifier
  curlrun score     measure a classifier on labelled test items
  curlrun suggest   select the rows to label next, or list those that are probably mislabelled
  curlrun export    write a classifier that runs without curlrun or torch
  curlrun embed     write the embeddings of new items
  curlrun judge     evaluate a saved run again, without training
  curlrun report    compare the runs in a directory
  curlrun tune      run a grid on validation data, and its best setting on test data

Common keys (--cfg job prints all; --config-dir DIR adds your YAML files):

  seed, device            device is auto, cpu, cuda or cuda:N
  train.steps             also train.batch_size and train.lr
  sampler                 how batches are drawn; auto is blocks of one group, or the objective's sampler
  objective.k             negatives for each anchor: a number, or all
  objective.block_size    positives for each anchor
  dataset.path            your data, or a copy of a public data set; downloads go to CURLRUN_DATA
  dataset.blocks          blocks drawn once from each group; with dataset.disjoint=true no two share an item
  encoder.vectors         a GloVe or word2vec text file, or null to learn word vectors
  eval.split              test, or val for tuning
  rerun=true              run a sweep's finished jobs again
  wandb.mode              auto, online, offline or disabled

Choices (write +experiment=NAME, +sweep=NAME and +launch=NAME with the plus, encoder=NAME and the others without):
"""


def main(argv: Sequence[str] | None = None) -> None:
    """Run `curlrun ARGV`. The default is `sys.argv[1:]`."""
    arguments = sys.argv[1:] if argv is None else argv
    if "" not in sys.path:
        sys.path.append("")  # users' modules in the working directory are importable, as with `python -m curlrun`
    if not arguments or not arguments[0].isalpha():
        _train(arguments)
    elif arguments[0] in SUBCOMMANDS:
        import_module(f"curlrun.cli.{arguments[0]}").main(arguments[1:])
    else:
        sys.exit(f"Error: {arguments[0]} is not a subcommand: {format_suggestion(arguments[0], SUBCOMMANDS)}")


def _train(arguments: Sequence[str]) -> None:
    options = _parse_options(arguments)
    configure_process()
    with exit_on_user_error():
        if options.help or options.cfg or options.info:
            _print_information(options)
        elif options.multirun or _is_sweep(options):
            from curlrun.cli.sweeps import check_jobs_succeeded, run_sweep, summarize_sweep

            job_results = run_sweep(options.overrides, options.config_dir)
            summarize_sweep(job_results, options.overrides, options.config_dir)
            check_jobs_succeeded(job_results)
        else:
            from curlrun.cli.train import run

            run(*options.overrides, config_dir=options.config_dir)


def _parse_options(arguments: Sequence[str]) -> argparse.Namespace:
    """Parse the overrides and Hydra's options, which keep Hydra's spelling."""
    parser = argparse.ArgumentParser("curlrun", add_help=False)
    add_hydra_arguments(parser)
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"])
    parser.add_argument("-p", "--package")
    parser.add_argument("--resolve", action="store_true")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    parser.add_argument("-i", "--info", choices=topics, nargs="?", const="all")
    return parser.parse_intermixed_args(arguments)


def _is_sweep(options: argparse.Namespace) -> bool:
    """Return whether the config sets `hydra.mode: MULTIRUN`, as `+sweep=` and `+launch=` do."""
    if any(override.startswith(RESUME_PREFIXES) for override in options.overrides):
        return False
    quoted_overrides = [quote_override(override) for override in options.overrides]
    return compose_hydra_config(quoted_overrides, options.config_dir, RunMode.MULTIRUN).hydra.mode == RunMode.MULTIRUN


def _print_information(options: argparse.Namespace) -> None:
    overrides = prepare_overrides(options.overrides)
    with open_hydra(options.config_dir) as hydra:
        if options.help:
            # Hydra's own help takes over a second: it copies every config source for each group that it visits.
            choices = [f"{group}: {', '.join(hydra.config_loader.get_group_options(group))}" for group in CONFIG_GROUPS]
            print(HELP, *choices, sep="\n")
        elif options.cfg:
            hydra.show_cfg("config", overrides, options.cfg, options.package, options.resolve)
        else:
            hydra.show_info(options.info, "config", overrides)
