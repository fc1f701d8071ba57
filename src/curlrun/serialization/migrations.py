"""Every migration of a stored document. No other module knows what an earlier format looked like."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from curlrun.errors import CurlrunError, import_optional_dependency

type Json = dict[str, Any]

CURRENT_FORMATS = {"config": 3, "tensor_header": 3, "results": 1, "status": 1, "grid": 1}

# Format 1 stored module paths. Except for these, the last part of the path in lower case is the stable name.
FORMAT_1_COMPONENT_NAMES = {
    "cifar": "cifar100",
    "wiki": "wiki3029",
    "smallconvnet": "convnet",
    "timmmodel": "timm",
    "meanwords": "mean_words",
    "wordvectors": "word_vectors",
    "blockloss": "block",
    "augmentationpairs": "augmentation",
}
# The settings under which today's components accept, and build, what those of format 1 did.
FORMAT_1_SETTINGS: dict[str, Json] = {
    "images": {"case": "keep", "folders": "groups"},
    "texts": {"case": "keep", "folders": "ignored", "split_quotations": False},
    "table": {"case": "keep"},
    "pairs": {"case": "keep", "all_similar": True, "normalize": False},
    "vectors": {"case": "keep"},
    "transformer": {"pooling": "mean", "prefix": ""},
}
# The settings under which a pretrained encoder preprocesses its input as it did in formats 1 and 2.
FORMAT_2_ENCODER_SETTINGS: dict[str, Json] = {
    "transformer": {"pool_chunks": False, "match_library": False},
    "timm": {"match_library": False},
    "transformers_image": {"match_library": False},
}
# The same for formats 1 and 2, which merged the names 7 and 7.0, skipped HEIC files and decoded some images as blank.
FORMAT_2_READER_SETTINGS: dict[str, Json] = {
    **{name: {"decimals": "merge"} for name in ("texts", "vectors")},
    **{name: {"decimals": "merge", "decoding": "bit_depth"} for name in ("images", "pairs", "table")},
}
# The options under which the splitter gives the split of a run of format 2, which stored only its fingerprint.
FORMAT_2_SPLIT_OPTIONS: Json = {"duplicates": "exclude"}


def upgrade_document(kind: str, document: Json, path: Path) -> Json:
    """Bring `document` to the current format of its `kind`, in place, and return it. `path` names it in errors."""
    check_format_version(kind, document, path)
    UPGRADES[kind](document, path)
    document["format"] = CURRENT_FORMATS[kind]
    return document


def check_format_version(kind: str, document: Json, path: Path) -> None:
    version = document.get("format", 1)
    if type(version) is not int or version < 1:
        raise CurlrunError(f"{path} is damaged: its format is {version!r}; expected a positive integer.")
    if version > CURRENT_FORMATS[kind]:
        raise CurlrunError(
            f"{path} has format {version}; upgrade curlrun, which reads up to {CURRENT_FORMATS[kind]}. "
            "If no later version wrote it, it is damaged."
        )


def uses_format_1_splitter(config: Json) -> bool:
    """Return whether the run of this config, as it is stored, began with the splitter of format 1."""
    return "format" not in config or config.get("dataset", {}).get("rules") == 1


def read_format_2_training_items(run_directory: Path, no_sketches: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the keys and image sketches that formats 1 and 2 stored beside the encoder; None if missing or damaged."""
    sketch_path = run_directory / "trained-images.npy"
    try:
        keys = np.load(run_directory / "trained.npy")
        sketches = np.load(sketch_path) if sketch_path.exists() else no_sketches
    except OSError, ValueError, EOFError:
        return None
    is_valid = keys.dtype == np.uint64 and keys.ndim == 1 and sketches.shape[1:] == no_sketches.shape[1:]
    return (keys, sketches) if is_valid else None


def convert_module_path(target: str) -> str:
    """Return the stable name of a built-in component that format 1 stored by its module path."""
    if not target.startswith("curlrun."):
        return target
    name = target.removesuffix(".read").rpartition(".")[2].removeprefix("read_").lower()
    return FORMAT_1_COMPONENT_NAMES.get(name, name)


def _upgrade_config(config: Json, path: Path) -> None:
    components = [config.get(section, {}) for section in ("dataset", "encoder", "objective")]
    if "format" not in config:
        for component in components:
            component["_target_"] = convert_module_path(component.get("_target_", ""))
        if config.get("train", {}).get("cuda_graph"):  # true allowed a graph, and did not require one
            config["train"]["cuda_graph"] = "auto"
    if uses_format_1_splitter(config):
        for component in components:
            component.update(FORMAT_1_SETTINGS.get(component.get("_target_"), {}))
    if config.get("format", 1) < 3:
        components[1].update(FORMAT_2_ENCODER_SETTINGS.get(components[1].get("_target_"), {}))
        components[0].update(FORMAT_2_READER_SETTINGS.get(components[0].get("_target_"), {}))
    components[0].pop("rules", None)


def _upgrade_results(results: Json, path: Path) -> None:
    results["config"] = upgrade_document("config", results["config"], path)
    _upgrade_training_record(results["training"])
    results["training"].setdefault("objective", results["config"]["objective"]["_target_"])


def _upgrade_training_record(training: Json) -> None:
    """Format 1 stored the certificate's loss under `loss`, and neither the sampler nor the supervision."""
    batch_type = training["draws"]
    supervision = {"labels": "labels", "copies": "nothing", "words": "nothing"}
    training.setdefault("sampler", "augment" if batch_type == "copies" else batch_type)
    training.setdefault("told", supervision.get(batch_type, f"that {training['block_size'] + 1} items share a group"))
    training.setdefault("certified_loss", training["loss"])


def _upgrade_tensor_header(header: Json, path: Path) -> None:
    if header["format"] >= 3 or "arguments" not in header:  # checkpoints need no migration
        return
    header["sixteen_bit_scaling"] = "full_range" if header.pop("rules", 1) == 1 else "bit_depth"
    if "history" in header:
        _upgrade_training_record(header["history"]["training"])
    if header.get("encoder") == "transformer" and "modules" not in header["arguments"]["derived"]:
        _add_mean_pooling(header["arguments"]["derived"])


def _add_mean_pooling(architecture: Json) -> None:
    """A transformer of format 1 was always the mean of its last hidden states, with no prefix."""
    import torch  # reading a config must not wait for it

    transformers = import_optional_dependency("transformers", "pretrained")
    config = transformers.AutoConfig.for_model(**architecture["config"])
    with torch.device("meta"):
        architecture.setdefault("class", type(transformers.AutoModel.from_config(config)).__name__)
    pooling = {"embedding_dimension": config.hidden_size, "pooling_mode": "mean"}
    architecture.update(dim=config.hidden_size, prefix="", prefix_tokens=0, modules=[["Pooling", pooling]])


UPGRADES: dict[str, Callable[[Json, Path], None]] = {
    "config": _upgrade_config,
    "tensor_header": _upgrade_tensor_header,
    "results": _upgrade_results,
    "status": lambda *_: None,
    "grid": lambda *_: None,
}
