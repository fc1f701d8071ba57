"""The callbacks that connect training to a run's directory, and what is stored when training ends."""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import replace

from curlrun.config.schema import Config
from curlrun.data.leakage import get_training_items
from curlrun.encoders.embedding import Embedder
from curlrun.encoders.storage import pop_training_items, save_encoder
from curlrun.errors import CurlrunError, ParameterError
from curlrun.evaluation.word_space import WordSpace
from curlrun.experiment.components import Experiment
from curlrun.experiment.probes import CURVE_ITEM_COUNT, LossProbe, get_certified_loss
from curlrun.experiment.recorder import Recorder
from curlrun.experiment.results import TrainingSummary
from curlrun.experiment.run_directory import RunDirectory
from curlrun.objectives.block import BlockLoss
from curlrun.serialization.schemas import DataSignature, EncoderDetails
from curlrun.serialization.tensor_files import read_tensors, write_tensors
from curlrun.training.callbacks import Callback, Checkpointer, DurationEstimate, HealthCheck, ProgressBar
from curlrun.training.trainer import StepMetrics, Trainer

logger = logging.getLogger(__name__)

DATASETS_WITH_CPU_RECIPE = ("cifar100", "wiki3029", "imdb")


class RunState(Callback):
    """Restores training from the run's directory, saves checkpoints to it, and times the training."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.run_directory = recorder.run_directory

    def on_train_start(self, trainer: Trainer) -> None:
        checkpoint_files = [file for file in self.run_directory.checkpoint_files if file.exists()]
        if self.run_directory.encoder_file.exists():  # the run was stopped after its training
            weights, header = read_tensors(self.run_directory.encoder_file)
            pop_training_items(weights)
            trainer.encoder.load_state_dict(weights)
            trainer.step = trainer.step_count
            self.recorder.history = header["history"]
        elif checkpoint_files:
            try:
                state, header = read_tensors(checkpoint_files[0])
            except CurlrunError as error:
                origin = "the previous checkpoint" if len(checkpoint_files) > 1 else "the start"
                raise CurlrunError(f"{error} Delete it to resume from {origin}.") from error
            trainer.load_state_dict(state)
            self.recorder.history = header["history"]
            if trainer.group.is_main:
                logger.info(f"Resuming after step {trainer.step} of {trainer.step_count}.")
        elif trainer.config.extended_from:
            self._start_extension(trainer)

    def _start_extension(self, trainer: Trainer) -> None:
        """Load the weights of the finished run. The optimisers keep their initial state."""
        step_counts = trainer.config.extended_from
        if not self.run_directory.initial_weights_file.exists():
            raise ParameterError("extended_from", step_counts, "is set only by resuming a finished run.")
        weights, header = read_tensors(self.run_directory.initial_weights_file)
        if missing_names := sorted(trainer.model.state_dict().keys() - weights.keys()):
            raise CurlrunError(
                f"The finished run did not store {missing_names[0]}, so it cannot be extended. Start a new run."
            )
        trainer.model.load_state_dict(weights)
        trainer.step = step_counts[-1]
        trainer.load_state_dict(trainer.state_dict())  # advances the schedulers to that step
        self.recorder.history = header["history"]
        if trainer.group.is_main:
            logger.info(f"Extending the run from {trainer.step} to {trainer.step_count} steps, with a new warm-up.")

    def wrap_training(self, trainer: Trainer) -> AbstractContextManager[object]:
        return self.recorder.measure_time("training")

    def save_checkpoint(self, trainer: Trainer) -> None:
        latest_file, previous_file = self.run_directory.checkpoint_files
        if latest_file.exists():
            latest_file.replace(previous_file)
        write_tensors(latest_file, trainer.state_dict(), {"history": self.recorder.copy_history()})


class InitialEncoder(Callback):
    """Keeps a copy of the encoder as it is before training, for the baselines and for `restore_best_weights`."""

    def __init__(self, embedder: Embedder, is_needed: bool) -> None:
        self.source = embedder
        self.is_needed = is_needed
        self.embedder: Embedder | None = None

    def on_train_start(self, trainer: Trainer) -> None:
        if self.is_needed and trainer.step_count:
            self.embedder = replace(self.source, encoder=deepcopy(trainer.encoder))


class CurveRecorder(Callback):
    """Records the training loss, and the theory's losses `eval.probes` times in a run."""

    def __init__(self, experiment: Experiment, embedder: Embedder, recorder: Recorder) -> None:
        self.probe = LossProbe(experiment.dataset, experiment.objective, experiment.sampling.blocks, CURVE_ITEM_COUNT)
        self.probe_count = experiment.config.eval.probes
        self.embedder = embedder
        self.recorder = recorder

    def on_train_start(self, trainer: Trainer) -> None:
        self.probe_steps: set[int] = set()
        if self.probe_count and trainer.step_count:
            self.probe_steps = {round(trainer.step_count * n / self.probe_count) for n in range(self.probe_count + 1)}
        if trainer.step == 0:
            self.on_step_end(trainer)

    def on_metrics(self, metrics: StepMetrics) -> None:
        self.recorder.record_point(
            "training", metrics.step, {"loss": metrics.loss, "spread": metrics.embedding_variance}
        )

    def on_step_end(self, trainer: Trainer, flush_metrics: Callable[[], None] | None = None) -> None:
        if trainer.step not in self.probe_steps:
            return
        with (
            self.recorder.measure_time("probes") if trainer.step else nullcontext()
        ):  # step 0 precedes the training timer
            losses = self.probe(self.embedder)
        if losses and all(map(math.isfinite, losses.values())):
            self.recorder.record_point("probes", trainer.step, losses)


def create_worker_callbacks(run_directory: RunDirectory) -> list[Callback]:
    """For every rank but the main one: they read its directory, and write nothing."""
    state = RunState(Recorder(run_directory))
    return [state, HealthCheck(), Checkpointer(state.save_checkpoint)]


def create_callbacks(experiment: Experiment, embedder: Embedder, recorder: Recorder) -> list[Callback]:
    state = RunState(recorder)
    items_per_step = experiment.sampling.items_per_step
    # A probe embeds three samples of items, and a forward pass is about a third of a step.
    probe_item_count = min(CURVE_ITEM_COUNT, len(experiment.dataset.held_out.index))
    probe_cost_steps = min(experiment.config.eval.probes, experiment.step_count) * probe_item_count / items_per_step
    advice = _recommend_cpu_recipe(experiment.config) if embedder.loader.device.type == "cpu" else ""
    return [
        state,
        HealthCheck(),
        CurveRecorder(experiment, embedder, recorder),
        DurationEstimate(probe_cost_steps, advice),
        ProgressBar(items_per_step),
        Checkpointer(state.save_checkpoint),
    ]


def _recommend_cpu_recipe(config: Config) -> str:
    if config.dataset.target not in DATASETS_WITH_CPU_RECIPE or "_cpu" in config.name or "_plain" in config.name:
        return ""
    method = config.name if config.name in ("rotation", "augmentation") else config.dataset.target
    suffix = "_supervised" if config.name.endswith("_supervised") else ""
    return f"+experiment={method}_cpu{suffix} is quicker on a CPU."


def describe_training(
    experiment: Experiment, signature: DataSignature, process_count: int, fast_paths: dict[str, str | bool]
) -> TrainingSummary:
    objective = experiment.objective
    objective_name = experiment.config.objective.target
    sampling = experiment.sampling
    return {
        "data": experiment.split.fingerprint,
        "files": signature.files_hash,
        "code": signature.code_hash,
        "sampler": sampling.sampler_name,
        "told": sampling.supervision,
        "draws": sampling.batch_type,
        "objective": objective_name,
        "loss": objective.loss if isinstance(objective, BlockLoss) else objective_name,
        "certified_loss": get_certified_loss(objective),
        "block_size": objective.block_size,
        "blocks": sampling.batches.count,
        "steps": experiment.step_count,
        "items_per_step": sampling.items_per_step,
        "processes": process_count,
        "paths": fast_paths,
    }


def save_trained_encoder(experiment: Experiment, recorder: Recorder) -> None:
    """The encoder file is written last, since its presence marks the end of training."""
    run_directory = recorder.run_directory
    encoder = experiment.encoder
    items = experiment.dataset.items
    if encoder.vocabulary_size:
        WordSpace(*encoder.get_word_vectors()).save(run_directory.vectors_file)
    if objective_weights := experiment.objective.state_dict():  # an extension of the run continues from them
        write_tensors(run_directory.objective_file, objective_weights, {})
    temperature = experiment.objective.temperature
    history = dict(recorder.history)
    decoding = experiment.config.dataset.settings.get("decoding", "adaptive")
    details = EncoderDetails(
        kind=items.kind, shape=list(items.shape), temperature=temperature, sixteen_bit_scaling=decoding, history=history
    )
    save_encoder(run_directory.encoder_file, encoder, details, training_items=get_training_items(experiment.dataset))
    for file in (*run_directory.checkpoint_files, run_directory.initial_weights_file):
        file.unlink(missing_ok=True)
