"""Training a finished run for longer, in a new directory. The finished run is not modified."""

import shutil
from pathlib import Path
from typing import Literal

from curlrun.data.cache import build_directory_once
from curlrun.encoders.storage import pop_training_items
from curlrun.errors import CurlrunError, ParameterError
from curlrun.experiment.results import Results, is_fine_tuning_undone
from curlrun.experiment.run_directory import RunDirectory
from curlrun.serialization.tensor_files import read_tensors, write_tensors


def create_extension(source: RunDirectory, requested_steps: int | Literal["auto"]) -> RunDirectory:
    """Return the directory of a resumable run that continues the finished run in `source` to `requested_steps`."""
    config = source.read_config()
    results = source.read_results()
    step_count = _validate_step_count(requested_steps, results)
    extended_from = [*config.train.extended_from, results["training"]["steps"]]
    train_config = config.train.model_copy(update={"steps": step_count, "extended_from": extended_from})

    def write_initial_state(path: Path) -> None:
        extension = RunDirectory(path)
        encoder_weights, header = read_tensors(source.encoder_file)
        pop_training_items(encoder_weights)
        weights = {f"encoder.{name}": tensor for name, tensor in encoder_weights.items()}
        if source.objective_file.exists():
            weights |= {f"objective.{name}": tensor for name, tensor in read_tensors(source.objective_file)[0].items()}
        write_tensors(extension.initial_weights_file, weights, {"history": header["history"]})
        if source.split_file.exists():
            shutil.copyfile(source.split_file, extension.split_file)
        signature = source.read_status().data_signature
        extension.update_status(state="interrupted", data_signature=signature, step_count=step_count)
        extension.write_config(config.model_copy(update={"train": train_config}).to_dict())

    path = source.path / "extended" / f"{step_count}-steps"
    try:
        return RunDirectory(build_directory_once(path, write_initial_state))
    except OSError as error:
        raise CurlrunError(f"Could not write to {path}: {error.strerror}.") from error


def _validate_step_count(step_count: int | Literal["auto"], results: Results) -> int:
    trained_step_count = results["training"]["steps"]
    if step_count == "auto" or step_count <= trained_step_count:
        requirement = f"must be a number above {trained_step_count}, the step count of the finished run."
        raise ParameterError("steps", step_count, requirement)
    if results["training"].get("judged_again"):
        raise CurlrunError("This directory holds only an evaluation: extend the run that trained its encoder.")
    if not trained_step_count or is_fine_tuning_undone(results):
        raise CurlrunError("The finished run kept its initial weights, so there is nothing to extend. Start a new run.")
    return step_count
