"""Records a run's history, log and status, and at its end its results."""

import json
import logging
import platform
import secrets
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, distribution, version
from pathlib import Path
from typing import Any

import torch

from curlrun.config.schema import Config
from curlrun.console import package_logger
from curlrun.data.dataset import Dataset
from curlrun.devices import describe_device
from curlrun.encoders.embedding import Embedder
from curlrun.errors import CurlrunError, Interrupted, format_error
from curlrun.experiment.results import DatasetSummary, History, Measurements, Results
from curlrun.experiment.run_directory import RunDirectory

LIBRARY_NAMES = ("numpy", "scipy", "scikit-learn", "torchvision", "pillow", "polars", "sentencex", "triton")
PRETRAINED_LIBRARY_NAMES = ("transformers", "sentence-transformers", "tokenizers", "timm")


class Recorder:
    def __init__(self, run_directory: RunDirectory) -> None:
        self.run_directory = run_directory
        self.history: History = {"curves": {"training": [], "probes": []}, "seconds": {}}
        self.on_point: Callable[[int, dict[str, float]], None] = lambda *_: None
        self._start_times: dict[str, float] = {}

    def record_point(self, curve: str, step: int, values: dict[str, float]) -> None:
        self.history["curves"].setdefault(curve, []).append({"step": step, **values})
        self.on_point(step, {f"{curve}/{name}": value for name, value in values.items()})

    @contextmanager
    def measure_time(self, name: str) -> Iterator[None]:
        self._start_times[name] = time.perf_counter()
        yield
        seconds = self.history["seconds"]
        seconds[name] = seconds.get(name, 0) + time.perf_counter() - self._start_times.pop(name)

    def copy_history(self) -> History:
        """Return the history, including the elapsed time of every running timer."""
        seconds = self.history["seconds"]
        now = time.perf_counter()
        running = {name: seconds.get(name, 0) + now - start for name, start in self._start_times.items()}
        return {**self.history, "seconds": seconds | running}

    def write_results(
        self, findings: Measurements, config: Config, dataset: Dataset, fingerprint: str, embedder: Embedder
    ) -> Results:
        """`fingerprint` is that of the split as it was read, before any items were excluded for this encoder."""
        metadata = {
            "data": _describe_dataset(dataset, fingerprint, config.eval.split),
            "config": config.to_dict(),
            "environment": describe_environment(embedder),
            "finished_at": datetime.now(UTC).isoformat(timespec="microseconds"),
        }
        return self.run_directory.write_results({**findings, **metadata, **self.history})


def describe_environment(embedder: Embedder) -> dict[str, str]:
    environment = {
        "hardware": describe_device(embedder.loader.device),
        "dtype": str(embedder.dtype).removeprefix("torch."),
        "curlrun": version("curlrun"),
        "commit": find_commit(),
        "working_directory_commit": _describe_checkout(Path.cwd()),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    for name in LIBRARY_NAMES + (PRETRAINED_LIBRARY_NAMES if embedder.encoder.is_pretrained else ()):
        with suppress(PackageNotFoundError):
            environment[name] = version(name)
    return {key: value for key, value in environment.items() if value}


def find_commit() -> str | None:
    """Return the commit of a checkout, with "-dirty" if it was edited, or that of an installation from a git URL."""
    root = Path(__file__).resolve().parents[3]
    if (root / ".git").exists() and (root / "src/curlrun").is_dir():
        return _describe_checkout(root)
    origin = json.loads(distribution("curlrun").read_text("direct_url.json") or "{}")
    return origin.get("vcs_info", {}).get("commit_id")


def _describe_checkout(directory: Path) -> str | None:
    if not shutil.which("git"):
        return None
    command = ["git", "-C", str(directory), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


@contextmanager
def record_run(run_directory: RunDirectory, config: dict[str, Any]) -> Iterator[Recorder]:
    """Lock the directory, open its log, and record how the run ends."""
    with run_directory.acquire_lock(), ExitStack() as stack:
        handler = stack.enter_context(
            closing(logging.FileHandler(run_directory.log_file, encoding="utf-8", errors="replace"))
        )
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        package_logger.addHandler(handler)
        stack.callback(package_logger.removeHandler, handler)
        if not run_directory.predates_splitter:  # otherwise the config is replaced only after the split is stored
            run_directory.write_config(config)
        run_id = run_directory.read_status().wandb_id or secrets.token_hex(6)
        run_directory.update_status(state="running", error=None, wandb_id=run_id)
        try:
            yield Recorder(run_directory)
        except BaseException as error:
            is_interrupted = isinstance(error, Interrupted) or not isinstance(error, Exception)
            is_expected = isinstance(error, CurlrunError | Interrupted) and not error.__cause__
            package_logger.debug(format_error(error), exc_info=not is_expected)
            with suppress(CurlrunError):  # on a full disk, the first error is the one to show
                run_directory.update_status(
                    state="interrupted" if is_interrupted else "failed", error=format_error(error)
                )
            raise
        run_directory.update_status(state="finished")


def _describe_dataset(dataset: Dataset, fingerprint: str, split: str) -> DatasetSummary:
    return {
        "name": dataset.name,
        "fingerprint": fingerprint,
        "split": split,
        "benchmark": dataset.benchmark,
        "stand_in": dataset.stand_in,
        "kind": dataset.items.kind,
        "training_items": len(dataset.train.index),
        "training_groups": len(dataset.train),
        "held_out_items": len(dataset.held_out.index),
        "evaluation_only_items": dataset.evaluation_only,
        "unread": dataset.unread,
        "labelled": len(dataset.task.fit) if dataset.task else 0,
        "classes": dataset.task.class_count if dataset.task else 0,
        "unseen_classes": dataset.unseen.class_count if dataset.unseen else 0,
        "left_out": {reason: count for reason, count in dataset.left_out.items() if count},
    }
