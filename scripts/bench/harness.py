"""Timers, result types and fixtures that the benchmarks share."""

import contextlib
import io
import os
import resource
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

import curlrun
from curlrun.cli.config import compose_config
from curlrun.config.schema import Config
from curlrun.data.dataset import Dataset
from curlrun.devices import create_autocast_context, select_device, select_fastest_dtype
from curlrun.encoders.embedding import prefetch_batches
from curlrun.experiment.components import load_dataset
from curlrun.pipeline import build_experiment
from curlrun.training.trainer import Trainer
from scripts.trainers import create_trainer

HAS_CUDA = torch.cuda.device_count() > 0  # unlike is_available(), this call is safe before a fork
CPU_COUNT = len(os.sched_getaffinity(0))
DATA_LOADER_OPTIONS: dict[str, Any] = {"num_workers": CPU_COUNT, "multiprocessing_context": "fork"}
REPETITION_COUNT = 5
CUDA_WARMUP_STEP_COUNT = 60  # covers compilation and graph capture
MAX_STEP_COUNT = 10**6
SENTENCES_PER_ARTICLE = 200


class Timing(NamedTuple):
    seconds: float
    note: str = ""  # an accuracy or a secondary timing
    flops: float = 0.0


@dataclass(frozen=True)
class Row:
    """`benchmark` and each of `peers` are called with `arguments`."""

    title: str
    benchmark: Callable[..., Timing]
    peers: Mapping[str, Callable[..., Timing]] = field(default_factory=dict)
    arguments: tuple[Any, ...] = ()
    needs_gensim: bool = False


def run_benchmark(benchmark: Callable[..., Timing], arguments: tuple[Any, ...]) -> tuple[Timing, float]:
    """Return `benchmark(*arguments)` and the peak memory of this process in GB. Call it in a new process."""
    with (
        contextlib.redirect_stdout(io.StringIO()),
        tempfile.TemporaryDirectory() as working_directory,
        contextlib.chdir(working_directory),
    ):
        timing = benchmark(*arguments)
    if HAS_CUDA:
        return timing, torch.cuda.max_memory_allocated() / 1e9
    peak_kib = max(resource.getrusage(scope).ru_maxrss for scope in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return timing, peak_kib * 1024 / 1e9


def get_device() -> torch.device:
    return select_device("auto")


def enable_mixed_precision() -> torch.autocast:
    """Return an autocast context with the dtype that curlrun selects, for a peer."""
    return create_autocast_context(get_device(), select_fastest_dtype(get_device()))


def read_clock() -> float:
    if HAS_CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def time_call[Result](function: Callable[[], Result]) -> tuple[float, Result]:
    start_time = read_clock()
    result = function()
    return read_clock() - start_time, result


def time_step(step: Callable[[], Any], duration: float = 4.0) -> float:
    """Return the seconds per call of `step` after a warm-up, measured for about `duration` seconds.

    The result is the minimum over `REPETITION_COUNT` repetitions, since other processes can only add time.
    """
    if HAS_CUDA:
        for _ in range(CUDA_WARMUP_STEP_COUNT):
            step()
    else:
        deadline = read_clock() + duration / 2
        while read_clock() < deadline:
            step()
    call_count = max(1, int(duration / REPETITION_COUNT / time_call(step)[0]))
    seconds = min(time_call(lambda: [step() for _ in range(call_count)])[0] for _ in range(REPETITION_COUNT))
    return seconds / call_count


def format_ratios(seconds_by_name: dict[str, float], reference_seconds: float) -> str:
    return "; ".join(f"{name} {seconds / reference_seconds:.1f}" for name, seconds in seconds_by_name.items())


def load_wiki3029() -> Any:
    return load_dataset(compose_config("dataset=wiki3029"))


def prepare_training(config: Config, dataset: Dataset) -> tuple[Trainer, Callable[[], None]]:
    """Return a trainer, and a function that trains it on the next prefetched batch, as the training loop does."""
    torch.backends.cudnn.benchmark = True
    experiment = build_experiment(config, dataset)
    train_config = experiment.train_config.model_copy(update={"steps": MAX_STEP_COUNT})
    trainer = create_trainer(replace(experiment, train_config=train_config), get_device())
    batches = experiment.sampling.batches
    trainer.enable_fast_paths(batches(0))
    host_batches = prefetch_batches(lambda step: trainer.fetch_batch(batches(step)), range(MAX_STEP_COUNT))
    return trainer, lambda: trainer.train_step(next(host_batches))


def create_train_step(config: Config, dataset: Dataset) -> Callable[[], None]:
    return prepare_training(config, dataset)[1]


def run_experiment(*overrides: str) -> dict[str, Any]:
    """Call `curlrun.run` without tracking, baselines, certificate or probes."""
    return curlrun.run("wandb.mode=disabled", "eval.baselines=false", "eval.theory=false", "eval.probes=0", *overrides)


def measure_matmul() -> Timing:
    size = 8192 if HAS_CUDA else 2048
    matrix = torch.randn(size, size, device=get_device()).to(select_fastest_dtype(get_device()))
    return Timing(time_step(lambda: matrix @ matrix), flops=2 * size**3)
