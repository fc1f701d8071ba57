"""An experiment: load the data, build the components, train, evaluate and record."""

import logging
from typing import Any

import torch

from curlrun.config.schema import Config, create_key_formatter
from curlrun.data.dataset import Dataset
from curlrun.data.leakage import exclude_trained_items
from curlrun.devices import select_device, translate_memory_errors
from curlrun.encoders.base import Encoder
from curlrun.encoders.embedding import Embedder, Loader
from curlrun.encoders.storage import load_encoder
from curlrun.errors import CurlrunError, format_parameters_with
from curlrun.experiment.code_hash import UNKNOWN_CODE, hash_code
from curlrun.experiment.components import (
    Experiment,
    build_objective,
    build_sampler,
    create_embedder,
    create_encoder,
    load_dataset,
    prepare_inputs,
    resolve_train_config,
    validate_components,
)
from curlrun.experiment.diagnostics import NeighbourRows
from curlrun.experiment.evaluation import evaluate_encoder
from curlrun.experiment.recorder import Recorder
from curlrun.experiment.results import Results
from curlrun.experiment.resume import (
    SourceHashes,
    compute_data_signature,
    compute_source_hashes,
    load_or_create_split,
    load_split,
    save_resume_state,
    validate_resume_state,
)
from curlrun.experiment.run_directory import RunDirectory
from curlrun.experiment.training import (
    InitialEncoder,
    create_callbacks,
    create_worker_callbacks,
    describe_training,
    save_trained_encoder,
)
from curlrun.experiment.weight_selection import restore_best_weights, split_validation_items
from curlrun.fast_paths import FastPaths
from curlrun.objectives.block import BlockLoss
from curlrun.reporting.run_report import report_run, track_run
from curlrun.reporting.terminal import describe_dataset
from curlrun.serialization.schemas import DataSignature
from curlrun.signals import raise_on_signal
from curlrun.training.callbacks import Callback
from curlrun.training.distributed import ProcessGroup, join_process_group
from curlrun.training.loop import train_encoder

logger = logging.getLogger(__name__)


def build_experiment(config: Config, split: Dataset, process_count: int = 1) -> Experiment:
    """Build the encoder, the objective and the batches of a run."""
    torch.manual_seed(config.seed)
    encoder = create_encoder(config.encoder, split)
    objective = build_objective(config, split, encoder)
    dataset, inputs = prepare_inputs(config, split, encoder)
    validates_tuning = encoder.is_pretrained and config.train.keep_better and config.train.steps != 0
    training_data, validation_groups = split_validation_items(dataset) if validates_tuning else (dataset, None)
    sampling = build_sampler(config, training_data, inputs, objective, encoder.vocabulary_size, process_count)
    train_config = resolve_train_config(config.train, training_data, sampling)
    return Experiment(config, split, dataset, inputs, encoder, objective, sampling, train_config, validation_groups)


def run_experiment(
    config: Config, run_directory: RunDirectory, dataset: Dataset | None = None, hashes: SourceHashes | None = None
) -> Results | None:
    """Run it in `run_directory`, or resume the run that is there. Only the main rank returns results.

    A sweep passes the `dataset` and the `hashes` by which it selected the directory.
    """
    with (
        format_parameters_with(create_key_formatter(config.to_dict())),
        translate_memory_errors(),
        join_process_group(select_device(config.device)) as (group, device),
    ):
        validate_components(config)
        hashes = hashes or compute_source_hashes(config)
        split = load_or_create_split(dataset or load_dataset(config), config, run_directory)
        experiment = build_experiment(config, split, group.size)
        signature = compute_data_signature(experiment, hashes, run_directory)
        experiment = validate_resume_state(experiment, signature, run_directory)
        temperature = experiment.objective.temperature
        embedder = create_embedder(config, experiment.encoder, temperature, experiment.inputs, device)
        stop_on_signal = raise_on_signal(f"To resume: {run_directory.format_resume_command(config)}")
        if not group.is_main:
            with stop_on_signal:
                _run_training(experiment, embedder, create_worker_callbacks(run_directory), group)
            return None
        with track_run(run_directory, config.to_dict()) as (recorder, tracker), stop_on_signal:
            results, neighbours = _train_and_evaluate(experiment, signature, embedder, recorder, group)
            return report_run(results, split.items, neighbours, run_directory, tracker)


def _train_and_evaluate(
    experiment: Experiment, signature: DataSignature, embedder: Embedder, recorder: Recorder, group: ProcessGroup
) -> tuple[Results, NeighbourRows]:
    config = experiment.config
    sampling = experiment.sampling
    save_resume_state(experiment, signature, recorder.run_directory)
    logger.info(describe_dataset(config, experiment.dataset, sampling.supervision, sampling.items_per_group))

    initial = InitialEncoder(embedder, is_needed=bool(config.eval.baselines or experiment.validation_groups))
    callbacks = [initial, *create_callbacks(experiment, embedder, recorder)]
    fast_paths = _run_training(experiment, embedder, callbacks, group)
    if not recorder.run_directory.encoder_file.exists():  # it does if the run was stopped during evaluation
        summary = recorder.history["training"] = describe_training(experiment, signature, group.size, fast_paths)
        if experiment.validation_groups and initial.embedder:
            summary["keep_better"] = restore_best_weights(embedder, initial.embedder, experiment.validation_groups)
        save_trained_encoder(experiment, recorder)
    recorder.history["training"]["code"] = signature.code_hash  # the code may have changed since training ended

    dataset = experiment.dataset.drop_untested_task()
    measurements, neighbours = evaluate_encoder(
        config, dataset, embedder, experiment.objective, recorder, initial.embedder, sampling.blocks
    )
    return recorder.write_results(measurements, config, dataset, experiment.split.fingerprint, embedder), neighbours


def _run_training(
    experiment: Experiment, embedder: Embedder, callbacks: list[Callback], group: ProcessGroup
) -> dict[str, str | bool]:
    batches = experiment.sampling.batches
    loader = Loader(batches.inputs, embedder.loader.device) if batches.inputs else embedder.loader
    config = experiment.train_config
    seed = experiment.config.seed
    return train_encoder(experiment.encoder, experiment.objective, batches, loader, config, callbacks, seed, group)


def reevaluate_run(
    config: Config, run_directory: RunDirectory, output_directory: RunDirectory, encoder_class: type[Encoder] | None
) -> Results:
    """Evaluate the encoder in `run_directory` on the data of `config`, without training."""
    with format_parameters_with(create_key_formatter(config.to_dict())):
        device = select_device(config.device)
        encoder, header, _, training_items = load_encoder(run_directory.encoder_file, encoder_class)
        summary: Any = {"objective": config.objective.target, **(header.history or {})["training"]}
        split = load_split(load_dataset(config), config, run_directory.split_file, summary["data"])
        if (split.items.kind, list(split.items.shape)) != (header.kind, header.shape):
            raise CurlrunError(
                f"The encoder takes {header.kind} items of shape {header.shape}, but {split.name} has "
                f"{split.items.kind} items of shape {list(split.items.shape)}."
            )
        is_training_split = split.fingerprint == summary["data"]
        dataset = split if is_training_split else exclude_trained_items(split, training_items)
        dataset, inputs = prepare_inputs(config, dataset.drop_untested_task(), encoder)
        embedder = create_embedder(config, encoder.to(device), header.temperature, inputs, device)
        encoder.choose_kernels(device, embedder.dtype, config.train.fused_rnn, FastPaths())
        block_size = summary["block_size"] if summary["draws"] == "blocks" else 1
        objective = BlockLoss(loss=summary["certified_loss"], block_size=block_size)
        with track_run(output_directory, config.to_dict()) as (recorder, tracker):
            logger.info(describe_dataset(config, dataset, summary["told"]))
            code_hash = f"{summary.get('code') or UNKNOWN_CODE}/{hash_code([type(encoder)])}"
            recorder.history["training"] = summary | {"judged_again": True, "code": code_hash}
            measurements, neighbours = evaluate_encoder(config, dataset, embedder, objective, recorder)
            results = recorder.write_results(measurements, config, dataset, split.fingerprint, embedder)
            return report_run(results, dataset.items, neighbours, output_directory, tracker)
