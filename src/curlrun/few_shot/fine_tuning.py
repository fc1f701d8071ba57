"""The classifier's encoder: load the initial weights, and fine-tune them with the block loss."""

import copy
import logging
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from curlrun.config.schema import AugmentConfig, TrainConfig
from curlrun.data.conversion import convert_items, infer_item_kind
from curlrun.data.items import Inputs, Tokens
from curlrun.encoders.base import build_encoder
from curlrun.encoders.dense import StandardisedFeatures
from curlrun.encoders.embedding import Loader
from curlrun.encoders.language import LARGER_MODELS, select_text_model
from curlrun.encoders.layer_cache import LayerCache, has_separable_layers
from curlrun.encoders.pretrained_images import TimmModel
from curlrun.encoders.transformer import Transformer
from curlrun.errors import CurlrunError, Hint, ParameterError
from curlrun.groups import Groups
from curlrun.inference.trained import TrainedEncoder, find_encoder_file, load_encoder_file
from curlrun.objectives.block import BlockLoss
from curlrun.samplers.blocks import sample_balanced_blocks
from curlrun.serialization.schemas import CLASSIFIER_FILE_NAME, ENCODER_FILE_NAME, STATUS_FILE_NAME
from curlrun.training.callbacks import Callback, HealthCheck, ProgressBar
from curlrun.training.loop import train_encoder

logger = logging.getLogger(__name__)

DEFAULT_IMAGE_MODEL = "facebook/dinov2-small"
UNIT_NORM_TEMPERATURE = 1.0
# These models were trained with a prefix that their files do not declare.
E5_MODEL_PATTERN = re.compile(r"(^|/)(multilingual-)?e5-(small|base|large)(-v2)?$")
E5_PREFIX = "query: "

# Selected on the validation splits of six text tasks and two sets of intents.
TUNED_LAYER_COUNT = 4  # the top layers of a text transformer
TWO_CLASS_TEMPERATURE = 0.2  # with more classes it falls as 1 / log(class_count + 1)
EPOCH_COUNT = 6.5
MIN_STEP_COUNT = 10
MAX_STEP_COUNT = 60
TOP_LAYERS_LR_TIMES_DIM = 0.125
ALL_LAYERS_LR_TIMES_DIM = 0.03
TARGET_BATCH_SIZE = 32  # a batch is larger if the classes are many, so that each has a block
MAX_ITEMS_PER_BLOCK = 8

# A batch of this size fits in a few GB of memory.
MIN_BATCH_SIZE = 8
MAX_BATCH_SIZE = 300
MAX_BATCH_TOKEN_COUNT = 5000
MAX_BATCH_PIXEL_COUNT = 32 * 224**2

type Quality = Literal["default", "best"]


def load_initial_encoder(
    model: Any, raw_items: Any, device: torch.device, quality: Quality = "default"
) -> tuple[TrainedEncoder, str | None]:
    """Return a private copy of `model` on `device`, or of the default model, and the name that loads it again.

    A saved classifier stands for the model that it started from, since its own encoder may be tuned on `raw_items`.
    """
    name = os.path.expanduser(model) if isinstance(model, str | os.PathLike) else None  # noqa: PTH111 (or a name)
    if name and Path(name).exists():
        name = str(Path(name).resolve())
        if _is_stored_encoder(Path(name)):
            return _load_stored_encoder(name, raw_items, device)
    if isinstance(model, TrainedEncoder):
        module = copy.deepcopy(model.module)
        return replace(model, module=module, temperature=UNIT_NORM_TEMPERATURE, device=device), None

    kind = infer_item_kind(raw_items)
    if kind == "vector":
        if model is not None:
            raise ParameterError(
                "model", str(model), "must be a run that was trained on vectors: the items are vectors."
            )
        items = convert_items(raw_items, kind)
        module = build_encoder(StandardisedFeatures, {}, items, np.arange(len(items)))
        return TrainedEncoder(module, None, kind, list(items.shape), device), None

    if model is None:
        name = select_default_model(kind, raw_items)
        if quality == "best" and name in LARGER_MODELS:
            name = LARGER_MODELS[name]
            logger.info(f"For the best quality, the model is {name}.")
    settings: dict[str, Any] = {"model": name or model}
    first_item = convert_items(raw_items[:1], kind, (8, 8))
    if kind == "text":
        settings["prefix"] = E5_PREFIX if E5_MODEL_PATTERN.search(name or "") else None
        module = build_encoder(Transformer, settings, first_item, np.arange(1))
        return TrainedEncoder(module, UNIT_NORM_TEMPERATURE, kind, [], device), name
    settings |= {"freeze_norms": True, "resize_on_decode": True}
    module = build_encoder(TimmModel, settings, first_item, np.arange(1))
    return TrainedEncoder(module, UNIT_NORM_TEMPERATURE, kind, [*module.native_size, 3], device), name  # type: ignore[misc]


def select_default_model(kind: str, raw_items: Any) -> str:
    """Return the name of the pretrained model for texts or images. For texts it depends on their language."""
    if kind == "image":
        return DEFAULT_IMAGE_MODEL
    model, notice = select_text_model(convert_items(raw_items, "text").texts)  # type: ignore[attr-defined]
    if notice:
        logger.info(notice)
    return model


@contextmanager
def cache_lower_layers(encoder: TrainedEncoder) -> Iterator[None]:
    """Freeze all but the top layers of a text transformer, and cache their input until the context exits.

    Tuned copies of `encoder` share the cache. Other encoders are unchanged, and are tuned whole.
    """
    module: Any = encoder.module
    is_supported = isinstance(module, Transformer) and not module.frozen and has_separable_layers(module.body)
    if not is_supported or _has_layer_cache(encoder):
        yield
        return
    module.layer_cache = LayerCache()
    with module.layer_cache.open(module.body, TUNED_LAYER_COUNT):
        yield


def tune_encoder(
    encoder: TrainedEncoder, inputs: Inputs, class_groups: Groups, seed: int, verbose: bool
) -> TrainedEncoder:
    """Return a copy of `encoder` that is fine-tuned on the items of `class_groups` only."""
    groups = class_groups.select_groups(class_groups.sizes > 1)
    config, items_per_block = _select_hyperparameters(encoder, inputs, groups)
    module = copy.deepcopy(encoder.module)
    temperature = TWO_CLASS_TEMPERATURE / math.log(len(groups) + 1, 3)
    objective = BlockLoss(temperature=temperature, block_size=items_per_block - 1)
    batches = sample_balanced_blocks(groups, items_per_block, config.batch_size, seed)
    callbacks: list[Callback] = [HealthCheck()]
    if verbose:
        callbacks.append(ProgressBar(batches.rows * batches.width))
    train_encoder(module, objective, batches, Loader(inputs, encoder.device), config, callbacks, seed)
    return replace(encoder, module=module.eval())


def _has_layer_cache(encoder: TrainedEncoder) -> bool:
    return isinstance(encoder.module, Transformer) and encoder.module.layer_cache.is_open


def _load_stored_encoder(path: str, raw_items: Any, device: torch.device) -> tuple[TrainedEncoder, str | None]:
    """`load_initial_encoder` for a run or a classifier."""
    encoder, stored = load_encoder_file(find_encoder_file(path), str(device), None)
    header = stored.header.classifier
    if header is None:
        return replace(encoder, temperature=UNIT_NORM_TEMPERATURE), path
    if type(encoder.module) is StandardisedFeatures:
        return load_initial_encoder(None, raw_items, device)
    if not header.is_tuned:
        return encoder, header.base_model
    if header.base_model in (None, path):
        raise CurlrunError(
            f"{path} is a fine-tuned classifier that does not name its base model, from which a refit must start.",
            Hint("Set {} to that pretrained model or run.", "model"),
        )
    return load_initial_encoder(header.base_model, raw_items, device)


def _is_stored_encoder(path: Path) -> bool:
    """Return whether `path` is a run or a classifier, as opposed to a pretrained model."""
    file_names = STATUS_FILE_NAME, ENCODER_FILE_NAME, CLASSIFIER_FILE_NAME
    return path.is_file() or any((path / name).exists() for name in file_names)


def _select_hyperparameters(encoder: TrainedEncoder, inputs: Inputs, groups: Groups) -> tuple[TrainConfig, int]:
    """Return the training config and the items per block: 2, or more if there are few classes."""
    if isinstance(inputs, Tokens):
        capacity = MAX_BATCH_TOKEN_COUNT / max(inputs.lengths[groups.index].mean(), 1)
    else:
        capacity = MAX_BATCH_PIXEL_COUNT / math.prod(encoder.shape[:2])
    capacity = int(np.clip(capacity, MIN_BATCH_SIZE, MAX_BATCH_SIZE))
    max_items_per_block = min(MAX_ITEMS_PER_BLOCK, np.median(groups.sizes))
    items_per_block = int(np.clip(min(capacity, TARGET_BATCH_SIZE) // len(groups), 2, max_items_per_block))
    batch_size = min(capacity, items_per_block * len(groups))
    lr_times_dim = TOP_LAYERS_LR_TIMES_DIM if _has_layer_cache(encoder) else ALL_LAYERS_LR_TIMES_DIM
    config = TrainConfig(
        steps=int(np.clip(round(EPOCH_COUNT * len(groups.index) / batch_size), MIN_STEP_COUNT, MAX_STEP_COUNT)),
        batch_size=batch_size,
        lr=lr_times_dim / max(encoder.module.dim, 384) if encoder.module.is_pretrained else 0.0005,
        warmup=0.2,
        cooldown=1.0,
        clip=1.0,
        weight_decay=0.01,
        cuda_graph=False,  # capture costs more than it saves in so few steps
        augment=AugmentConfig(zoom=0.3),  # no flip, which could change an image's class
    )
    return config, items_per_block
