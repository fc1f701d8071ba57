"""The evaluation of a trained encoder: metrics, diagnostics, certificate and baselines."""

import logging
from typing import cast

from curlrun.config.schema import Config
from curlrun.data.dataset import Dataset
from curlrun.devices import translate_memory_errors
from curlrun.encoders.embedding import Embedder
from curlrun.experiment.baselines import compute_baselines
from curlrun.experiment.certificate import certify_run
from curlrun.experiment.diagnostics import NeighbourRows, compute_diagnostics, find_example_neighbours
from curlrun.experiment.metrics import compute_encoder_metrics, compute_metrics, embed_split
from curlrun.experiment.recorder import Recorder
from curlrun.experiment.results import Measurements
from curlrun.objectives.base import Objective
from curlrun.samplers.base import Batches
from curlrun.theory.types import Certificate

logger = logging.getLogger(__name__)
RETRY_ADVICE = "the encoder is saved, so run python -m curlrun.judge RUN_DIR"


def evaluate_encoder(
    config: Config,
    dataset: Dataset,
    embedder: Embedder,
    objective: Objective,
    recorder: Recorder,
    untrained_embedder: Embedder | None = None,
    blocks: Batches | None = None,
) -> tuple[Measurements, NeighbourRows]:
    """Return the measured part of the results, and the nearest neighbours for the run's page."""
    logger.info("Evaluating.")
    label_advice = "" if objective.draws == "labels" else " dataset.labels=100"  # a supervised run keeps its labels
    with (
        recorder.measure_time("evaluation"),
        translate_memory_errors(f"{RETRY_ADVICE} eval.trained=false{label_advice}"),
    ):
        embeddings = embed_split(embedder, dataset)
        results: Measurements = {
            **compute_metrics(embeddings, config.eval, config.seed),
            **compute_encoder_metrics(embedder, embeddings, config.eval),
            **compute_diagnostics(embeddings),
        }
        neighbours = find_example_neighbours(embeddings)
    if config.eval.theory:
        with recorder.measure_time("certificate"), translate_memory_errors(f"{RETRY_ADVICE} eval.theory=false"):
            # The generalisation gap and its bound require training and held-out blocks from one distribution.
            blocks = None if config.dataset.noise else blocks
            certificate = certify_run(
                dataset, embeddings.held_out, embedder, objective, blocks, config.eval, config.seed
            )
            results["theory"] = certificate or cast(Certificate, {})
        if len(dataset.held_out) and not results["theory"]:
            logger.info("There is no guarantee: it requires at least 2 held-out groups of 2 distinct items each.")
    del embeddings  # frees their memory for the baselines
    if config.eval.baselines:
        with recorder.measure_time("baselines"):
            results["baselines"] = compute_baselines(dataset, untrained_embedder, config.eval, config.seed)
    return results, neighbours
