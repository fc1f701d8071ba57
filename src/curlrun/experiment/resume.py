"""What a run stores so that it continues as it began: its split, and the signature of its data."""

import hashlib
import json
import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from curlrun.config.schema import Config, flatten_keys, get_path_keys
from curlrun.data.cache import get_or_build_cache_entry, hash_file_metadata
from curlrun.data.dataset import Dataset, Examples, ExclusionReason, Task
from curlrun.data.items import Tokens
from curlrun.data.paths import find_files, parse_path_list
from curlrun.data.splitting import Partition, create_groups, split_groups
from curlrun.errors import CurlrunError
from curlrun.experiment.code_hash import chain_code_hashes, hash_run_code
from curlrun.experiment.components import Experiment
from curlrun.experiment.run_directory import RunDirectory
from curlrun.groups import Groups
from curlrun.serialization.migrations import FORMAT_2_SPLIT_OPTIONS
from curlrun.serialization.schemas import DataSignature, SplitHeader
from curlrun.serialization.tensor_files import read_tensors, write_tensors

logger = logging.getLogger(__name__)

DATASETS_WITH_OFFICIAL_TEST_SPLIT = ("cifar100", "imdb")
SPLIT_FIELD_NAMES = ("train", "held_out", "task", "unseen", "of_new_groups", "left_out")


class SourceHashes(NamedTuple):
    """What a run depends on besides its config and its data set."""

    files: str | None
    code: str


def save_split(dataset: Dataset, config: Config, path: Path) -> None:
    tasks = {name: task for name, task in [("task", dataset.task), ("unseen", dataset.unseen)] if task}
    arrays = {"new_groups": dataset.of_new_groups}
    partitions = {"train": dataset.train, "held_out": dataset.held_out}
    for name, task in tasks.items():
        partitions |= {f"{name}.fit": task.fit.members, f"{name}.test": task.test.members}
        arrays |= {f"{name}.fit.labels": task.fit.labels, f"{name}.test.labels": task.test.labels}
    for name, groups in partitions.items():
        arrays |= {f"{name}.indices": groups.index, f"{name}.sizes": groups.sizes}
    header = SplitHeader(
        source_hash=_hash_source(dataset, config),
        classes={name: task.classes for name, task in tasks.items()},
        exclusion_counts=dataset.left_out,
    )
    write_tensors(path, {key: torch.tensor(array) for key, array in arrays.items()}, header.model_dump())


def load_split(dataset: Dataset, config: Config, path: Path, fingerprint: str | None) -> Dataset:
    """Return `dataset` with a run's split, if that was made from the same data and settings.

    The split is in `path`. If the run stored none, it is recomputed and identified by its `fingerprint`.
    """
    if not path.exists():
        return _recompute_split(dataset, fingerprint)
    tensors, raw_header = read_tensors(path)
    header = SplitHeader.model_validate(raw_header)
    if header.source_hash != _hash_source(dataset, config):
        return dataset

    def load_groups(name: str) -> Groups:
        return Groups(tensors[f"{name}.indices"].numpy(), tensors[f"{name}.sizes"].numpy())

    def load_examples(name: str) -> Examples:
        return Examples(load_groups(name), tensors[f"{name}.labels"].numpy())

    tasks = {
        name: Task(load_examples(f"{name}.fit"), load_examples(f"{name}.test"), classes)
        for name, classes in header.classes.items()
    }
    return replace(
        dataset,
        train=load_groups("train"),
        held_out=load_groups("held_out"),
        task=tasks.get("task"),
        unseen=tasks.get("unseen"),
        of_new_groups=tensors["new_groups"].numpy(),
        left_out=header.exclusion_counts,
    )


def _recompute_split(dataset: Dataset, fingerprint: str | None) -> Dataset:
    if dataset.resplit is None or fingerprint in (None, dataset.fingerprint):
        return dataset
    with suppress(CurlrunError):  # then the run was not made from this data
        split = dataset.resplit(**FORMAT_2_SPLIT_OPTIONS)
        if split.fingerprint == fingerprint:
            return replace(dataset, **{name: getattr(split, name) for name in SPLIT_FIELD_NAMES})
    return dataset


def _hash_source(dataset: Dataset, config: Config) -> str:
    settings = flatten_keys(config.dataset.settings, "dataset.")
    for key in get_path_keys(config.to_dict()):
        settings.pop(key, None)
    source = [dataset.source_fingerprint, config.eval.split, settings]
    return xxhash.xxh3_64_hexdigest(json.dumps(source, sort_keys=True).encode())


def load_or_create_split(dataset: Dataset, config: Config, run_directory: RunDirectory) -> Dataset:
    """Return `dataset` with the split that the run in `run_directory` began with, as far as that is known."""
    signature = run_directory.read_status().data_signature
    split = load_split(dataset, config, run_directory.split_file, signature.fingerprint if signature else None)
    if not _has_irreproducible_split(split.fingerprint, run_directory):
        return split
    if config.dataset.target in DATASETS_WITH_OFFICIAL_TEST_SPLIT and config.eval.split == "test":
        return dataset
    if dataset.group_ids is not None:
        dataset = replace(dataset, train=_estimate_training_groups(dataset, dataset.group_ids, config))
    training_data = dataset.drop_held_out()
    counts: dict[str, int] = {ExclusionReason.UNKNOWN_SPLIT: len(dataset.items) - len(dataset.train.index)}
    return replace(dataset, held_out=training_data.held_out, task=training_data.task, unseen=None, left_out=counts)


def _has_irreproducible_split(fingerprint: str, run_directory: RunDirectory) -> bool:
    """A run of format 1 stored no split, and its splitter had defects that have since been fixed."""
    signature = run_directory.read_status().data_signature
    return bool(signature and signature.fingerprint != fingerprint and run_directory.predates_splitter)


def _estimate_training_groups(dataset: Dataset, group_ids: np.ndarray, config: Config) -> Groups:
    """Format 1 ordered each group by its items' exact hashes. A vocabulary in a checkpoint depends on that split."""
    is_seen = np.isin(group_ids, group_ids[dataset.train.index])
    fraction = config.dataset.settings.get("held_out", 0.2)
    partitions = np.full(len(group_ids), Partition.UNUSED)
    keys = dataset.items.keys[is_seen]
    partitions[is_seen] = split_groups(group_ids[is_seen], keys, config.eval.split, fraction, fraction / 2)
    return create_groups(partitions, group_ids)[0]


def compute_source_hashes(config: Config) -> SourceHashes:
    return SourceHashes(_hash_external_files(config), hash_run_code(config))


def _hash_external_files(config: Config) -> str | None:
    """Hash the word vectors, model directory and benchmark files that `config` names, if it names any."""
    settings = config.encoder.settings
    names = [settings.get("vectors"), settings.get("model")]
    names += [*parse_path_list(config.eval.similarity), *parse_path_list(config.eval.analogies)]
    files: list[str] = []
    for path in (Path(name).expanduser() for name in names if isinstance(name, str)):
        if path.exists():
            files += find_files(path, [""])[0] if path.is_dir() else [str(path)]

    def write_digest(cache_directory: Path) -> None:
        digest = xxhash.xxh3_64()
        for file in files:
            with Path(file).open("rb") as stream:
                hashlib.file_digest(stream, lambda: digest)  # type: ignore[arg-type, return-value]
        (cache_directory / "digest").write_text(digest.hexdigest())

    return (
        (get_or_build_cache_entry("content", hash_file_metadata(files), write_digest) / "digest").read_text()
        if files
        else None
    )


def compute_data_signature(experiment: Experiment, hashes: SourceHashes, run_directory: RunDirectory) -> DataSignature:
    """Return the signature of `experiment`. Its code hash includes the code that trained any stored weights."""
    code_hash = hashes.code
    if (stored := run_directory.read_status().data_signature) and run_directory.holds_weights:
        code_hash = chain_code_hashes(stored.code_hash, code_hash)
    encoder = experiment.encoder
    vocabulary_hash = token_hash = None
    if not encoder.is_pretrained:
        architecture = json.dumps(encoder.arguments.get("derived"), sort_keys=True)
        vocabulary_hash = xxhash.xxh3_64_hexdigest(architecture.encode())
    elif isinstance(experiment.inputs, Tokens):  # a pretrained model's config changes with each release of its library
        token_hash = xxhash.xxh3_64_hexdigest(experiment.inputs.flat.data)
    return DataSignature(
        fingerprint=experiment.split.fingerprint,
        files_hash=hashes.files,
        item_count=len(experiment.split.items),
        group_count=len(experiment.split.train),
        vocabulary_hash=vocabulary_hash,
        token_hash=token_hash,
        code_hash=code_hash,
    )


def validate_resume_state(experiment: Experiment, signature: DataSignature, run_directory: RunDirectory) -> Experiment:
    """Raise if the run began on other data. Return `experiment` with the step count that the run began with."""
    status = run_directory.read_status()
    if status.data_signature is None:
        return experiment
    before = status.data_signature.model_dump(exclude_none=True, exclude={"code_hash"})
    if _has_irreproducible_split(signature.fingerprint, run_directory):
        # Format 1 also split texts into sentences differently.
        comparable_fields = {"files_hash"} if experiment.dataset.items.kind == "text" else {"files_hash", "item_count"}
        before = status.data_signature.model_dump(exclude_none=True, include=comparable_fields)
    after = before | signature.model_dump(exclude_none=True)
    if changes := [f"{key} was {before[key]} and is {after[key]}" for key in before if before[key] != after[key]]:
        raise CurlrunError(f"The data has changed since the run in {run_directory.path} began: {'; '.join(changes)}.")
    return replace(experiment, train_config=experiment.train_config.model_copy(update={"steps": status.step_count}))


def save_resume_state(experiment: Experiment, signature: DataSignature, run_directory: RunDirectory) -> None:
    """Store the split and the signature. The config comes last, since a stored one identifies a run of format 1."""
    stored = run_directory.read_status().data_signature
    if stored and stored.code_hash not in (None, signature.code_hash) and run_directory.holds_weights:
        logger.warning(
            f"The code has changed since the run began. Its code hash is {signature.code_hash}, so a report keeps it "
            "apart from the runs of either version."
        )
    if stored and not experiment.encoder.is_pretrained and stored.vocabulary_hash != signature.vocabulary_hash:
        logger.warning("The stored weights belong to a vocabulary that cannot be reproduced, so training restarts.")
        for file in filter(Path.exists, [run_directory.encoder_file, *run_directory.checkpoint_files]):
            file.replace(file.with_name(f"unused-{file.name}"))
    if not run_directory.split_file.exists():
        save_split(experiment.split, experiment.config, run_directory.split_file)
    run_directory.update_status(data_signature=signature, step_count=experiment.step_count)
    run_directory.write_config(experiment.config.to_dict())
