"""Sweeps: run each distinct job once, in a directory named by its config, and select the best setting."""

import gc
import json
import os
import re
import shlex
import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import xxhash
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from curlrun.cli.config import (
    RERUN_KEY,
    escape_interpolations,
    open_hydra,
    parse_overrides,
    prepare_overrides,
    resolve_config,
    unquote_override,
)
from curlrun.config.schema import Config, create_key_formatter, select_result_affecting_settings, validate_settings
from curlrun.console import package_logger
from curlrun.data.dataset import Dataset
from curlrun.errors import CurlrunError, format_error, format_parameters_with, get_first_line
from curlrun.experiment.comparison import get_primary_metric
from curlrun.experiment.components import load_dataset, validate_components
from curlrun.experiment.results import Results
from curlrun.experiment.resume import SourceHashes, compute_source_hashes
from curlrun.experiment.run_directory import RunDirectory
from curlrun.experiment.run_groups import RunGroup, get_group_keys
from curlrun.experiment.tuning import Selection, find_grid, list_differing_keys, read_grids, select_best_setting
from curlrun.pipeline import run_experiment
from curlrun.processes import get_world_size
from curlrun.reporting.comparison_tables import SweepRow, build_sweep_table
from curlrun.reporting.run_report import track_run
from curlrun.reporting.terminal import print_table
from curlrun.reporting.tracker import format_job_name
from curlrun.serialization.files import read_json, write_json

INCOMPLETE_STATE = "did not end"


@dataclass
class JobResult:
    """The outcome of one job of a sweep."""

    index: int
    overrides: list[str]
    sweep_directory: str
    run_directory: str = ""
    state: str = INCOMPLETE_STATE  # or "finished", "skipped" or "failed"
    error: str | None = None
    config: dict[str, Any] | None = None  # if it is valid
    metric_name: str | None = None  # the metric that `eval.figure` selects
    metric_value: float = 0.0  # the default is the worst accuracy, because Optuna's sweeper stops at NaN


def run_sweep(overrides: Sequence[str], config_directory: str | Path | None = None) -> list[JobResult]:
    """Run the jobs of `curlrun -m OVERRIDES` with the configured sweeper and launcher. A failed job does not raise."""
    if get_world_size() > 1:
        raise CurlrunError("A sweep cannot run under torchrun; give each job its own device with a launcher.")
    quoted_overrides = [*prepare_overrides(overrides, is_sweep=True), "hydra.mode=MULTIRUN"]
    swept_keys = {key for key, override in parse_overrides(quoted_overrides).items() if override.is_sweep_override()}
    launcher_error = None
    with open_hydra(config_directory) as hydra:
        hydra_config = hydra.compose_config("config", quoted_overrides, RunMode.MULTIRUN).hydra
        swept_keys |= {key.lstrip("+") for key in hydra_config.sweeper.get("params") or ()}
        # Jobs return their results through files, because a launcher that loses one job returns none.
        record_directory = Path(hydra_config.sweep.dir, f".jobs-{hydra_config.launch_id}").resolve()
        try:
            hydra.multirun("config", _JobRunner(record_directory, swept_keys), quoted_overrides)
        except Exception as error:
            _wait_for_submitit_jobs(hydra_config)
            if not record_directory.exists():
                raise
            launcher_error = get_first_line(error)
    job_results = [JobResult(**read_json(path)) for path in record_directory.glob("*.json")]
    shutil.rmtree(record_directory, ignore_errors=True)
    if launcher_error:
        _mark_lost_jobs(job_results, launcher_error)
    return sorted(job_results, key=lambda job: job.index)


def _wait_for_submitit_jobs(hydra_config: DictConfig) -> None:
    """Wait for this launch's jobs: the submitit launcher raises at the first lost job, while others still run."""
    submitit_directory = Path(hydra_config.sweep.dir, ".submitit", hydra_config.launch_id)  # as in conf/launch
    for submission_path in submitit_directory.glob("*/*_submitted.pkl"):
        job_directory = submission_path.parent
        if hydra_config.launcher["_target_"].endswith("SlurmLauncher"):
            from submitit import SlurmJob

            SlurmJob(job_directory, job_id=job_directory.name).wait()
        else:
            with suppress(ChildProcessError):  # a local job's id is the id of a child process, which may be reaped
                os.waitpid(int(job_directory.name), 0)


def _mark_lost_jobs(job_results: list[JobResult], launcher_error: str) -> None:
    if all(job.state != INCOMPLETE_STATE for job in job_results):  # the job was lost before it wrote its record
        index = min(set(range(len(job_results) + 1)) - {job.index for job in job_results})
        job_results.append(JobResult(index, [], job_results[0].sweep_directory))
    for job in job_results:
        if job.state == INCOMPLETE_STATE:
            job.error = f"The launcher lost the job: {launcher_error}"


@dataclass
class _JobRunner:
    """Hydra's task function. Launchers pickle it to other processes."""

    record_directory: Path
    swept_keys: set[str]
    dataset_cache: dict[str, Dataset] = field(default_factory=dict)  # at most one entry, for consecutive jobs

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"dataset_cache": {}}  # submitit pickles a running job to requeue it

    def __call__(self, config: DictConfig) -> float:
        """Run one job, and return its metric to the sweeper. An error is recorded, so that later jobs still run."""
        hydra_config = HydraConfig.get()
        overrides = [override.removeprefix("++") for override in hydra_config.overrides.task]
        job = JobResult(hydra_config.job.num, overrides, hydra_config.sweep.dir)
        record_path = self._get_record_path(job)
        if record_path.exists() and (record := read_json(record_path))["overrides"] == overrides:
            job.run_directory = record["run_directory"]  # the launcher requeued the job, which resumes its own run
        self._write_record(job)
        package_logger.info(f"\nJob {job.index}: {' '.join(overrides)}")
        try:
            values = self._resolve_job_config(config, hydra_config)
            self._run_job(job, values, Path(hydra_config.runtime.output_dir), reruns=bool(config.get(RERUN_KEY)))
        except Exception as error:
            job.state = "failed"
            job.error = format_error(error)
            package_logger.info(f"Job {job.index} failed: {job.error}")
        self._write_record(job)
        gc.collect(1)
        return job.metric_value

    def _get_record_path(self, job: JobResult) -> Path:
        return self.record_directory / f"{job.index}.json"

    def _write_record(self, job: JobResult) -> None:
        self.record_directory.mkdir(parents=True, exist_ok=True)
        write_json(self._get_record_path(job), asdict(job))

    def _resolve_job_config(self, config: DictConfig, hydra_config: Any) -> dict[str, Any]:
        """Resolve `config`, with the launch id in the W&B group and the swept values in the W&B name."""
        overrides = parse_overrides(hydra_config.overrides.task)
        values = resolve_config(config, overrides)
        swept_values = {key: override.value() for key, override in overrides.items() if key in self.swept_keys}
        wandb = values["wandb"]
        wandb["group"] = wandb["group"] or f"{values['study'] or 'sweep'}-{hydra_config.launch_id}"
        wandb["name"] = format_job_name(wandb["name"] or values["name"], swept_values)
        return values

    def _run_job(self, job: JobResult, values: dict[str, Any], parent_directory: Path, reruns: bool) -> None:
        """Run the experiment, unless it has finished before and `reruns` is false, and update `job`."""
        run_directory = _select_run_directory(parent_directory, values)
        try:
            config = validate_settings(Config, values)
            job.config = config.to_dict()
            with format_parameters_with(create_key_formatter(job.config)):
                validate_components(config)
                hashes = compute_source_hashes(config)  # directly after the import, since the user may edit the files
                dataset = self._load_dataset(config)
            if job.run_directory:
                run_directory = RunDirectory(job.run_directory)
            elif not reruns:
                run_directory = _select_run_directory(parent_directory, values, dataset.fingerprint, hashes)
            job.run_directory = str(run_directory.path)
            self._write_record(job)
            job.state = "skipped" if run_directory.is_finished else "finished"
            if not run_directory.is_finished:
                run_experiment(config, run_directory, dataset, hashes)
        except Exception:
            if not run_directory.was_locked:  # the job has neither a log nor a W&B run yet: record the error in both
                with suppress(Exception), track_run(run_directory, values):
                    raise
            raise
        finally:
            job.run_directory = str(run_directory.path)
        if metric := get_primary_metric(run_directory.read_results(), config.eval.figure):
            job.metric_name, job.metric_value = metric

    def _load_dataset(self, config: Config) -> Dataset:
        key = json.dumps([config.dataset.target, config.dataset.settings, config.eval.split])
        if key not in self.dataset_cache:
            self.dataset_cache.clear()
            self.dataset_cache[key] = load_dataset(config)
        return self.dataset_cache[key]


def _select_run_directory(
    parent: Path, values: dict[str, Any], fingerprint: str | None = None, hashes: SourceHashes | None = None
) -> RunDirectory:
    """Return the last of NAME-DIGEST, NAME-DIGEST-2, ... that has these hashes, or else one that holds no training."""
    settings = json.dumps(select_result_affecting_settings(values), sort_keys=True)
    name = re.sub(r"\W", "_", str(values["name"]))
    stem = f"{name}-{xxhash.xxh3_64_hexdigest(settings.encode())[:10]}"
    matches = (re.fullmatch(rf"{stem}-(\d+)", path.name) for path in parent.glob(f"{stem}-*"))
    numbers = sorted({1, *(int(match[1]) for match in matches if match)}, reverse=True)
    run_directories = [RunDirectory(parent / (f"{stem}-{number}" if number > 1 else stem)) for number in numbers]
    signatures = [run_directory.read_status().data_signature for run_directory in run_directories]
    for run_directory, signature in zip(run_directories, signatures, strict=True):
        if signature and signature.fingerprint == fingerprint and (signature.files_hash, signature.code_hash) == hashes:
            return run_directory
    return RunDirectory(parent / f"{stem}-{numbers[0] + 1}") if signatures[0] else run_directories[0]


def check_jobs_succeeded(job_results: Sequence[JobResult]) -> None:
    """Raise `CurlrunError` with the error of each job that failed or was lost."""
    if errors := [f"Job {job.index}: {job.error}" for job in job_results if job.error]:
        raise CurlrunError("\n".join([f"{len(errors)} of {len(job_results)} jobs failed.", *errors]))


def get_sweep_directory(job_results: Sequence[JobResult]) -> Path:
    """Return the directory that contains every job. `hydra.sweep.dir` may interpolate a swept key."""
    return Path(os.path.commonpath([job.sweep_directory for job in job_results]))


def summarize_sweep(
    job_results: Sequence[JobResult], overrides: Sequence[str], config_directory: str | None = None
) -> list[list[str]]:
    """Print the jobs and, for each data set that was evaluated on validation data, the best setting.

    Returns:
        For each best setting, the overrides that evaluate it on test data, without `seed`.
    """
    root = get_sweep_directory(job_results)
    runs = {job.index: _read_job_results(job) for job in job_results if job.state in ("finished", "skipped")}
    selections = _select_best_settings(job_results, runs, root)
    _print_sweep_table(job_results, runs, root)
    package_logger.info(f"For a report: python -m curlrun report {shlex.quote(str(root))}")
    # A job lists only its task's overrides. Those of Hydra still apply to the best setting, except the sweeper's.
    hydra_overrides = [line for line in overrides if re.match(r"\+*hydra[./](?!sweeper)", line)]
    command = ["python", "-m", "curlrun", "-m", *(["--config-dir", config_directory] if config_directory else [])]
    test_overrides = []
    for selection in selections:
        package_logger.info(_describe_selection(selection))
        test_overrides.append([*hydra_overrides, *_list_best_overrides(selection, job_results), "eval.split=test"])
        package_logger.info(f"To score it on test data: {shlex.join([*command, *test_overrides[-1], 'seed=0,1,2'])}")
    return test_overrides


def _read_job_results(job: JobResult) -> Results:
    results = RunDirectory(job.run_directory).read_results()
    results["folder"] = job.run_directory
    return results


def _print_sweep_table(job_results: Sequence[JobResult], runs: dict[int, Results], root: Path) -> None:
    grids = read_grids(root)
    groups = {}
    for index, results in runs.items():
        keys = get_group_keys(results)
        groups[index] = RunGroup(keys, [results], grid=find_grid(grids, keys))
    rows = [
        SweepRow(job.index, job.overrides, job.state, job.run_directory, job.error, groups.get(job.index))
        for job in job_results
    ]
    print_table(build_sweep_table(rows))


def _select_best_settings(job_results: Sequence[JobResult], runs: dict[int, Results], root: Path) -> list[Selection]:
    """Select among the jobs with `eval.split=val`, for each metric name, data fingerprint and label count."""
    runs_by_problem: dict[tuple[str, str, int], list[Results]] = defaultdict(list)
    for job in job_results:
        if job.metric_name and (data := runs[job.index]["data"])["split"] == "val":
            runs_by_problem[job.metric_name, data["fingerprint"], data["labelled"]].append(runs[job.index])
    failed_configs = [job.config for job in job_results if job.config and job.state == "failed"]
    selections = []
    for (metric_name, *_), job_runs in runs_by_problem.items():
        configs = [config for config in failed_configs if config["dataset"] == job_runs[0]["config"]["dataset"]]
        selections.append(select_best_setting(root, job_runs, configs, metric_name))
    return selections


def _describe_selection(selection: Selection) -> str:
    best = selection.best
    overrides = {key: _format_override(key, best.keys[key]) for key in best.tuned_keys}
    setting = f"{' '.join(overrides.values()) or 'the only setting'} {best.format_status()}".strip()
    edge_overrides = " ".join(overrides[key] for key in selection.grid.edge_keys)
    advice = f" {edge_overrides} is at the grid's edge: extend the grid." if edge_overrides else ""
    return (
        f"Best of {selection.setting_count} on validation data: {setting}, with "
        f"{selection.grid.metric_name} {selection.metric_value:.2f}.{advice}"
    )


def _list_best_overrides(selection: Selection, job_results: Sequence[JobResult]) -> list[str]:
    """Return the overrides of the nearest job with the best setting's values, without `seed` and `eval.split`."""
    job = next(job for job in job_results if job.run_directory == selection.nearest_run["folder"])
    best_keys = selection.best.keys
    changed_keys = sorted(list_differing_keys(get_group_keys(selection.nearest_run), best_keys))
    omitted_keys = ("seed", "eval.split", *changed_keys)
    overrides = [unquote_override(line) for line in job.overrides if line.partition("=")[0] not in omitted_keys]
    return [*overrides, *(_format_override(key, best_keys[key]) for key in changed_keys if key in best_keys)]


def _format_override(key: str, value: Any) -> str:
    if isinstance(value, str) and re.fullmatch(r"[A-Za-z_][\w./-]*", value):
        return f"{key}={value}"
    return f"{key}={json.dumps(escape_interpolations(value), ensure_ascii=False, separators=(',', ':'))}"
