"""The entry point of fitting: from raw items and labels to a `FittedClassifier`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from curlrun.data.conversion import convert_to_sequence
from curlrun.data.items import Items
from curlrun.devices import select_device, translate_memory_errors
from curlrun.encoders.base import reset_torch_modes
from curlrun.errors import CurlrunError
from curlrun.evaluation.labels import encode_labels
from curlrun.few_shot.class_names import Names, add_named_classes
from curlrun.few_shot.examples import (
    build_examples,
    check_classes_have_examples,
    check_label_conflicts,
    collect_labelled_items,
)
from curlrun.few_shot.fine_tuning import Quality, cache_lower_layers, load_initial_encoder
from curlrun.few_shot.learner import Learner, embed_items, prepare_inputs
from curlrun.few_shot.model_selection import ALTERNATIVE_MODELS, select_english_encoder
from curlrun.inference.classifier import FittedClassifier
from curlrun.inference.trained import TrainedEncoder, convert_for_encoder
from curlrun.limits import Limit, check_limit

MAX_UNLABELLED_COUNTS = {"text": 20_000, "vector": 20_000, "image": 5000}  # a larger input is subsampled
# Texts are embedded again for each fold, so a fit samples little more than its pseudo-labels require.
MIN_SAMPLED_TEXT_COUNT = 1500
SAMPLED_TEXTS_PER_CLASS = 150


def fit_classifier(
    raw_items: Any,
    labels: np.ndarray,
    unlabelled: Any,
    group_ids: np.ndarray | None,
    *,
    model: Any,
    names: Names,
    tune: bool | Literal["auto"],
    forecast: bool,
    device: str,
    seed: int,
    verbose: bool,
    quality: Quality = "default",
    sample_weights: np.ndarray | None = None,
) -> FittedClassifier:
    """Fit a classifier without changing torch's random state. The keywords are those of `FewShotClassifier`."""
    classes, class_indices = _encode_classes(labels, names)
    torch_device = select_device(device)
    with isolate_torch_state(torch_device):
        encoder, base_model = load_initial_encoder(
            model, raw_items if len(labels) else unlabelled, torch_device, quality
        )
        items = convert_within_limits(encoder, raw_items)
        check_label_conflicts(items, raw_items, labels)
        if model is None and base_model in ALTERNATIVE_MODELS:
            encoder, base_model = select_english_encoder(
                encoder, base_model, raw_items, class_indices, classes, names, group_ids, seed
            )
        unlabelled_items = _sample_unlabelled(encoder, unlabelled, len(classes), seed)
        examples = build_examples(items, class_indices, classes, names, unlabelled_items, encoder.training_items)
        check_classes_have_examples(examples)
        if sample_weights is not None:
            examples = replace(examples, sample_weights=sample_weights / sample_weights.mean())
        inputs = prepare_inputs(encoder, examples.items)
        should_tune = (encoder.module.is_pretrained and encoder.kind == "text") if tune == "auto" else tune
        with cache_lower_layers(encoder) if should_tune else nullcontext():
            embeddings = embed_items(encoder, inputs, np.arange(len(inputs)))
            if len(labels):
                examples = examples.group_related_items(items, embeddings[: len(items)].numpy(), group_ids, seed)
            learner = Learner(encoder, examples, inputs, embeddings, seed, verbose)
            fitted = learner.fit_classifier(should_tune, forecast)
        labelled_items = collect_labelled_items(items, examples.duplicate_ids)
        return replace(fitted, base_model=base_model, labelled_items=labelled_items)


@contextmanager
def isolate_torch_state(device: torch.device) -> Iterator[None]:
    """Enable gradients whatever the caller's modes are, and restore torch's random state on exit."""
    gpu_indices = [device.index] if device.type == "cuda" else []
    with (
        reset_torch_modes(),
        torch.enable_grad(),
        torch.random.fork_rng(gpu_indices),
        translate_memory_errors("use a smaller model, or tune=False"),
    ):
        yield


def _encode_classes(labels: np.ndarray, names: Names) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes of `labels` and `names`, and the class index of each label."""
    all_labels = add_named_classes(labels, names)
    classes, class_indices = encode_labels(all_labels, "y" if len(labels) else "names", len(all_labels))
    check_limit(Limit.FEW_SHOT_CLASSES, len(classes))
    return classes, class_indices[: len(labels)]


def _sample_unlabelled(encoder: TrainedEncoder, unlabelled: Any, class_count: int, seed: int) -> Items | None:
    raw_items = [] if unlabelled is None else convert_to_sequence(unlabelled)
    if isinstance(raw_items, str | os.PathLike):
        raise CurlrunError(f"unlabelled must be a list of items; got a {type(raw_items).__name__}.")
    raw_items = raw_items if isinstance(raw_items, np.ndarray) else list(raw_items)
    max_count = MAX_UNLABELLED_COUNTS[encoder.kind]
    if encoder.kind == "text":
        max_count = min(max_count, max(MIN_SAMPLED_TEXT_COUNT, SAMPLED_TEXTS_PER_CLASS * class_count))
    rows = np.sort(np.random.default_rng(seed).permutation(len(raw_items))[:max_count])
    return convert_within_limits(encoder, [raw_items[row] for row in rows]) if len(rows) else None


def convert_within_limits(encoder: TrainedEncoder, raw_items: Any) -> Items:
    if encoder.kind == "image":  # all of them are decoded into memory
        check_limit(Limit.FEW_SHOT_IMAGES, len(raw_items))
    return convert_for_encoder(encoder, raw_items)
