"""Evaluate a saved run again, with other eval settings or on other data, without training.

Only what evaluation reads may change: the eval keys, name, study, and the dataset keys that select the data.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from curlrun.cli.arguments import add_run_arguments
from curlrun.cli.config import apply_overrides, create_launch_id, parse_overrides, quote_override
from curlrun.cli.process import configure_process, exit_on_user_error
from curlrun.config.schema import Config, DatasetConfig, diff_configs
from curlrun.errors import CurlrunError

EVALUATION_KEYS = ("eval", "dataset", "name", "study")
TRAINING_DATASET_KEYS = ("blocks", "block_items", "disjoint", "noise", "train_on", "train_classes")


def main(argv: Sequence[str] | None = None) -> None:
    """Run `curlrun judge ARGV`."""
    parser = argparse.ArgumentParser("curlrun judge", description=__doc__)
    add_run_arguments(parser)
    parser.add_argument("overrides", nargs="*", help="such as eval.shots=10, or dataset=images dataset.path=DIR")
    parser.add_argument("--output", type=Path, help="the output directory (default: a new one in RUN_DIR/judged)")
    options = parser.parse_intermixed_args(argv)
    configure_process()
    with exit_on_user_error():
        from curlrun.experiment.run_directory import RunDirectory
        from curlrun.pipeline import reevaluate_run
        from curlrun.serialization.tensor_files import read_tensors

        run_directory = RunDirectory(options.run)
        stored_config = run_directory.read_config()
        _, header = read_tensors(run_directory.encoder_file)
        config = _override_evaluation(stored_config, options.overrides, header["history"]["training"]["draws"])
        output_directory = RunDirectory(
            options.output or run_directory.path / "judged" / create_launch_id(), is_new=True
        )
        reevaluate_run(config, run_directory, output_directory, options.encoder_class)


def _override_evaluation(stored_config: Config, overrides: Sequence[str], batch_type: str) -> Config:
    """Apply `overrides`. Every key that describes the training keeps its value, so that reports stay correct."""
    config = apply_overrides(stored_config, overrides, imported_sections=["dataset"])
    stored_values = stored_config.to_dict()["dataset"]
    values = config.to_dict()["dataset"]
    overridden_keys = parse_overrides([quote_override(override) for override in overrides])
    training_keys = [*TRAINING_DATASET_KEYS, *(["labels"] if batch_type == "labels" else [])]
    training_values = {key: stored_values[key] for key in training_keys if key in stored_values and key in values}
    for key, (old, new) in diff_configs(stored_config.to_dict(), config.to_dict()).items():
        section, _, name = key.partition(".")
        is_training_key = section == "dataset" and name in training_values and key in overridden_keys
        if section not in EVALUATION_KEYS or is_training_key:
            raise CurlrunError(
                f"{key} cannot change from {old} to {new} without training. Only the eval keys, name, study, and the "
                "dataset keys that select the data can."
            )
    return config.model_copy(update={"dataset": DatasetConfig(**values | training_values)})
