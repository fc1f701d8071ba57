"""Data sets, samplers, encoders and objectives: find one by its `_target_`, and check its settings by its signature.

A built-in one has a stable name, which is all that a run stores. Any other `_target_` is a path to import.
"""

import inspect
import pkgutil
from collections.abc import Callable
from functools import cache
from typing import Any

import pydantic

from curlrun.config.schema import Component, Section, validate_settings
from curlrun.errors import CurlrunError

# Stable names, which runs store and which never change, with their paths under `curlrun`. They are imported on use.
BUILT_IN_COMPONENTS = {
    "dataset": {
        "cifar100": "data.datasets.built_in:read_cifar100",
        "corpus": "data.datasets.built_in:read_corpus",
        "digits": "data.datasets.built_in:read_digits",
        "gaussian": "data.datasets.built_in:generate_gaussian",
        "imdb": "data.datasets.built_in:read_imdb",
        "wiki3029": "data.datasets.built_in:read_wiki3029",
        "images": "data.datasets.user_data:read_images",
        "pairs": "data.datasets.user_data:read_pairs",
        "table": "data.datasets.user_data:read_table",
        "texts": "data.datasets.user_data:read_texts",
        "vectors": "data.datasets.user_data:read_vector_files",
    },
    "sampler": {
        "adjacent": "samplers.blocks:Adjacent",
        "augment": "samplers.blocks:Augment",
        "balanced": "samplers.blocks:Balanced",
        "blocks": "samplers.blocks:Blocks",
        "labels": "samplers.blocks:Labels",
        "words": "samplers.words:Words",
    },
    "encoder": {
        "convnet": "encoders.convolutional:SmallConvNet",
        "resnet18": "encoders.convolutional:ResNet18",
        "vgg16": "encoders.convolutional:VGG16",
        "linear": "encoders.dense:Linear",
        "mlp": "encoders.dense:MLP",
        "standardised": "encoders.dense:StandardisedFeatures",
        "gru": "encoders.recurrent.encoder:GRU",
        "lstm": "encoders.recurrent.encoder:LSTM",
        "mean_words": "encoders.word_table:MeanWords",
        "static_words": "encoders.static:StaticWords",
        "word_vectors": "encoders.word_table:WordVectors",
        "timm": "encoders.pretrained_images:TimmModel",
        "transformers_image": "encoders.pretrained_images:TransformersImageModel",
        "transformer": "encoders.transformer:Transformer",
    },
    "objective": {
        "augmentation": "objectives.augmentation:AugmentationPairs",
        "barlow_twins": "objectives.barlow_twins:BarlowTwins",
        "block": "objectives.block:BlockLoss",
        "byol": "objectives.byol:BYOL",
        "debiased": "objectives.debiased:Debiased",
        "moco": "objectives.moco:MoCo",
        "quickthoughts": "objectives.quickthoughts:QuickThoughts",
        "rotation": "objectives.rotation:Rotation",
        "spectral": "objectives.spectral:Spectral",
        "supcon": "objectives.supcon:SupCon",
        "supervised": "objectives.supervised:Supervised",
        "vicreg": "objectives.vicreg:VICReg",
        "word2vec": "objectives.word2vec:Word2Vec",
    },
}
# Arguments that a run supplies to the components that accept them.
SUPPLIED_ARGUMENTS = {
    "dataset": ("split",),
    "sampler": ("window", "subsample", "words"),
    "encoder": ("items", "train", "shape", "derived"),
    "objective": ("dim", "classes", "words"),
}


def find_component(target: str, section: str) -> Any:
    """Return the class or function that `target` names: a stable name, or a path to import."""
    built_in_path = BUILT_IN_COMPONENTS[section].get(target)
    try:
        return pkgutil.resolve_name(f"curlrun.{built_in_path}" if built_in_path else target)
    except (ImportError, AttributeError, ValueError) as error:
        raise CurlrunError(f"{section}._target_={target} cannot be imported: {error}.") from error


def find_stable_name(component_class: type, section: str) -> str | None:
    """Return the stable name of a built-in class, and None for any other."""
    path = f"{component_class.__module__}:{component_class.__qualname__}"
    return next((name for name, suffix in BUILT_IN_COMPONENTS[section].items() if f"curlrun.{suffix}" == path), None)


def resolve_component(component: Component, section: str) -> tuple[Any, dict[str, Any]]:
    """Return the class or function that `component` names, and its validated settings."""
    target = find_component(component.target, section)
    return target, dict(validate_settings(create_settings_schema(target, section), component.settings, section))


def call_component(target: Callable[..., Any], settings: dict[str, Any], **supplied: Any) -> Any:
    """Call `target` with those of its settings and of `supplied` that it accepts."""
    return target(**select_accepted_arguments(target, settings | supplied))


def select_accepted_arguments(target: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(target).parameters
    return {name: value for name, value in arguments.items() if name in parameters}


@cache
def create_settings_schema(target: Any, section: str) -> type[Section]:
    # An encoder's `adapt` may have settings too, such as a file of word vectors.
    callables = [target, target.adapt] if hasattr(target, "adapt") else [target]
    fields: dict[str, Any] = {
        name: (Any if p.annotation is p.empty else p.annotation, ... if p.default is p.empty else p.default)
        for function in callables
        for name, p in inspect.signature(function, eval_str=True).parameters.items()
        if name not in SUPPLIED_ARGUMENTS[section] and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }
    if getattr(target, "block_size", None) == 1:  # a loss that sets no block size takes that of the recipe
        fields.setdefault("block_size", (pydantic.PositiveInt | None, None))
    return pydantic.create_model(target.__name__, __base__=Section, **fields)
