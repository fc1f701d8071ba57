"""Start or resume one run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from curlrun.cli.config import RESUME_PREFIXES, apply_overrides, compose_run
from curlrun.config.schema import COMPONENT_SECTIONS, Config, create_key_formatter, diff_configs, get_path_keys
from curlrun.console import package_logger
from curlrun.errors import CurlrunError, format_parameters_with
from curlrun.experiment.components import load_dataset
from curlrun.experiment.extension import create_extension
from curlrun.experiment.results import Results
from curlrun.experiment.run_directory import RunDirectory
from curlrun.pipeline import run_experiment
from curlrun.reporting.terminal import print_run_summary


def run(*overrides: str, folder: str | Path | None = None, config_dir: str | Path | None = None) -> Results:
    """Run the experiment that `python -m curlrun OVERRIDES` runs.

    Args:
        overrides: Strings such as "+experiment=images" and "dataset.path=DIR". "resume=RUN_DIR" resumes a run, and
            with a larger "train.steps" extends a finished one.
        folder: The directory of a new run. The default is `hydra.run.dir`.
        config_dir: A directory of additional YAML files.

    Returns:
        The content of `results.json`, with the run's directory under "folder".

    Example:
        >>> import contextlib, curlrun, io, tempfile
        >>> overrides = "train.steps=2 eval.draws=2 eval.probes=0 eval.baselines=false eval.theory=false".split()
        >>> with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        ...     results = curlrun.run(*overrides, "wandb.mode=disabled", folder=directory)
        >>> results["training"]["steps"]
        2
    """
    if resume_overrides := [override for override in overrides if override.startswith(RESUME_PREFIXES)]:
        run_directory = resume_overrides[-1].partition("=")[2]
        other_overrides = [line for line in overrides if line not in resume_overrides]
        if extension := _extend_run(RunDirectory(run_directory), other_overrides):
            run_directory = str(extension.path)
        results = _resume_run(RunDirectory(run_directory), other_overrides)
    else:
        config, default_directory = compose_run(overrides, config_dir)
        run_directory = str(Path(folder or default_directory).resolve())
        results = run_experiment(config, RunDirectory(run_directory, is_new=True))
    return cast(Results, dict(results or {}, folder=run_directory))


def _extend_run(run_directory: RunDirectory, overrides: Sequence[str]) -> RunDirectory | None:
    """Return the directory of the extension, if the run has finished and `overrides` change only its step count."""
    config, changes = _override_stored_config(run_directory, overrides)
    if not run_directory.is_finished or changes.keys() - get_path_keys(config.to_dict()) != {"train.steps"}:
        return None
    with format_parameters_with(create_key_formatter(config.to_dict())):
        return create_extension(run_directory, config.train.steps)


def _override_stored_config(
    run_directory: RunDirectory, overrides: Sequence[str]
) -> tuple[Config, dict[str, tuple[Any, Any]]]:
    """Return the run's config with `overrides`, and the old and new value of each result-affecting change."""
    stored_config = run_directory.read_config()
    config = apply_overrides(stored_config, overrides, COMPONENT_SECTIONS)
    return config, diff_configs(stored_config.to_dict(), config.to_dict())


def _resume_run(run_directory: RunDirectory, overrides: Sequence[str]) -> Results | None:
    """Continue the run, or print its summary if it has finished. Only rank 0 has results."""
    config, changes = _override_stored_config(run_directory, overrides)
    path_keys = get_path_keys(config.to_dict())
    conflicts = [f"{key} was {old} and is now {new}" for key, (old, new) in changes.items() if key not in path_keys]
    if conflicts:
        advice = " Only a finished run can be extended, with train.steps alone." if "train.steps" in changes else ""
        raise CurlrunError(
            f"A resumed run must keep its result-affecting settings, but {'; '.join(conflicts)}.{advice}"
        )
    if not run_directory.is_finished:
        return run_experiment(config, run_directory)
    results = run_directory.read_results()
    with format_parameters_with(create_key_formatter(config.to_dict())):
        if changes and load_dataset(config).fingerprint != results["data"]["fingerprint"]:
            new_paths = ", ".join(f"{key}={new}" for key, (_, new) in changes.items())
            raise CurlrunError(
                f"The run in {run_directory.path} has finished, on other data than {new_paths}. "
                "To evaluate it on that data, use python -m curlrun.judge."
            )
    package_logger.info(f"The run in {run_directory.path} has finished; there is nothing to train.")
    print_run_summary(results, run_directory.path)
    return results
