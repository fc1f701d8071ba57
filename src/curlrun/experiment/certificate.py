"""The certificate of a run, with its held-out groups as the latent classes."""

from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor

from curlrun.config.schema import EvalConfig
from curlrun.data.dataset import Dataset
from curlrun.data.leakage import mask_unique_held_out
from curlrun.encoders.embedding import Embedder
from curlrun.experiment.probes import LossProbe
from curlrun.groups import NO_ITEM, Groups
from curlrun.objectives.base import Objective
from curlrun.samplers.base import Batches
from curlrun.samplers.blocks import sample_disjoint_blocks
from curlrun.theory.certificate import WAYS, cast_embeddings, certify_population
from curlrun.theory.distinct_groups import compute_distinct_group_certificate, compute_occurrence_ranks
from curlrun.theory.few_shot import CONFIDENCE, bound_accuracy, compute_task_accuracies
from curlrun.theory.guarantees import compute_linear_gen_m
from curlrun.theory.label_free import MIN_BLOCK_COUNT, certify_blocks
from curlrun.theory.margins import Population
from curlrun.theory.types import FEW_SHOT_WAYS, Certificate, FewShotCurves, FewShotPoint

PROBE_ITEM_COUNT = 10_000
MAX_BLOCK_COUNT = 5000  # enough for a bound within approximately 1 percentage point of its estimate
CURVE_SHOT_COUNTS = 1, 2, 5, 10, 20
CURVE_POINT_COUNT = 6

type BlockSampler = Callable[[Groups, int, np.random.Generator], np.ndarray]


def certify_run(
    dataset: Dataset,
    held_out_embeddings: Tensor,
    embedder: Embedder,
    objective: Objective,
    batches: Batches | None,
    eval_config: EvalConfig,
    seed: int,
) -> Certificate | None:
    """Return the run's certificate, or None unless 2 held-out groups have 2 items that duplicate no other.

    `held_out_embeddings` is in the order of `dataset.held_out.index`. `batches` are the training batches if their
    blocks have the distribution of the held-out blocks, and otherwise None.
    """
    groups = dataset.held_out.renumber_items().filter_items(mask_unique_held_out(dataset))
    groups = groups.select_groups(groups.sizes >= 2)
    if len(groups) < 2:
        return None
    probe = LossProbe(dataset, objective, batches, PROBE_ITEM_COUNT)
    certificate = certify_population(
        Population(cast_embeddings(held_out_embeddings.cpu()), groups),
        len(dataset.held_out) - len(groups),
        probe.loss,
        eval_config.block_size,
        WAYS,
        seed,
    )
    certificate["on_task"] = dataset.groups_are_classes

    is_unseen_group = np.isin(dataset.held_out.index[groups.index[groups.starts]], dataset.of_new_groups)
    certificate["few_shot"] = certify_groups(held_out_embeddings, groups, is_unseen_group, eval_config.shots, seed)
    certificate["distinct_groups"] = {
        name: compute_distinct_group_certificate(
            held_out_embeddings, subset, FEW_SHOT_WAYS, shot_count, name == "new_groups", CONFIDENCE, seed
        )
        for name, subset, shot_count in _iter_partitions(groups, is_unseen_group, eval_config.shots)
    }

    block_size = min(max(objective.block_size, 2), _compute_max_shot_count(groups))
    blocks = sample_full_blocks(groups, block_size + 1, seed)
    if len(blocks) >= MIN_BLOCK_COUNT:
        certificate["label_free"] = {**certify_blocks(held_out_embeddings[blocks], seed=seed), "block_size": block_size}

    certificate["generalisation"] = losses = probe.compute_block_losses(embedder)
    if batches and "l_un_train" in losses:
        losses["gap"] = losses["l_un_held_out"] - losses["l_un_train"]
        max_norm = embedder.encoder.norm_bound
        if max_norm and not objective.temperature and len(tuples := _select_independent_tuples(batches)):
            inputs = embedder.loader.inputs.fetch_batch(tuples.ravel())[0].unflatten(0, tuples.shape)
            losses |= compute_linear_gen_m(inputs, embedder.encoder.dim, max_norm, probe.loss)
    return certificate


def _select_independent_tuples(batches: Batches) -> np.ndarray:
    """Return disjoint index triples (x, x⁺, x⁻) from the blocks of one epoch."""
    pairs = np.concatenate([batches(step).index[:, :2] for step in range(batches.steps_per_epoch)])
    is_first_occurrence = np.zeros(pairs.size, bool)
    is_first_occurrence[np.unique(pairs, return_index=True)[1]] = True
    pairs = pairs[is_first_occurrence.reshape(-1, 2).all(1)]
    return pairs[: len(pairs) // 2 * 2].reshape(-1, 4)[:, :3]


def sample_full_blocks(groups: Groups, items_per_block: int, seed: int) -> np.ndarray:
    """Return disjoint blocks of exactly `items_per_block` items, in random order."""
    rng = np.random.default_rng(seed)
    blocks = sample_disjoint_blocks(groups, items_per_block, None, rng)
    return rng.permutation(blocks[(blocks != NO_ITEM).all(1)])


def sample_block_per_group(groups: Groups, items_per_block: int, rng: np.random.Generator) -> np.ndarray:
    """Sample 1 block from each group. If the groups are a random sample, the blocks represent new groups."""
    group_indices = rng.permutation(np.flatnonzero(groups.sizes >= items_per_block))[:MAX_BLOCK_COUNT]
    return rng.permuted(groups.sample_items(group_indices, items_per_block, rng), axis=1)


def sample_blocks_until_exhausted(groups: Groups, items_per_block: int, rng: np.random.Generator) -> np.ndarray:
    """Sample each block's group in proportion to its size, and take unused items, until a sampled group has too few.

    Continuing with the remaining groups would make the blocks dependent.
    """
    capacities = groups.sizes // items_per_block
    group_indices = rng.choice(len(groups), min(capacities.sum(), MAX_BLOCK_COUNT), p=capacities / capacities.sum())
    ranks = compute_occurrence_ranks(group_indices)
    block_count = np.append(ranks >= capacities[group_indices], True).argmax()
    positions = ranks[:block_count, None] * items_per_block + np.arange(items_per_block)
    return groups.shuffle_items(rng).gather_items(group_indices[:block_count], positions)


def certify_groups(
    x: Tensor, groups: Groups, is_unseen_group: np.ndarray, shot_count: int, seed: int
) -> dict[str, FewShotCurves]:
    """Return few-shot guarantees from blocks alone, for new groups and for new items of the trained groups.

    `groups` index the rows of `x`, and have at least 2 rows each. `is_unseen_group` marks those with no training item.
    """
    samplers = {"new_groups": sample_block_per_group, "new_items": sample_blocks_until_exhausted}
    return {
        name: _compute_few_shot_curves(x, subset, samplers[name], subset_shot_count, seed)
        for name, subset, subset_shot_count in _iter_partitions(groups, is_unseen_group, shot_count)
    }


def _iter_partitions(groups: Groups, is_unseen_group: np.ndarray, shot_count: int) -> Iterator[tuple[str, Groups, int]]:
    """Yield the name, the groups and the largest usable shot count up to `shot_count` of each non-empty partition."""
    for name, mask in [("new_groups", is_unseen_group), ("new_items", ~is_unseen_group)]:
        if mask.any():
            subset = groups.select_groups(mask)
            yield name, subset, min(shot_count, _compute_max_shot_count(subset))


def _compute_max_shot_count(groups: Groups) -> int:
    """Return the largest shot count at which at least half of the groups have a full block."""
    return int(np.median(groups.sizes)) - 1


def _compute_few_shot_curves(
    x: Tensor, groups: Groups, sample_blocks: BlockSampler, shot_count: int, seed: int
) -> FewShotCurves:
    points_by_shot_count = {
        count: _certify_prefixes(x, groups, sample_blocks, count, seed, CURVE_POINT_COUNT if count == shot_count else 1)
        for count in sorted({*CURVE_SHOT_COUNTS, shot_count})
        if count <= _compute_max_shot_count(groups)
    }
    return {
        **points_by_shot_count[shot_count][-1],
        "groups": int((groups.sizes > shot_count).sum()),
        "by_shots": [points[-1] for points in points_by_shot_count.values()],
        "by_blocks": points_by_shot_count[shot_count],
    }


def _certify_prefixes(
    x: Tensor, groups: Groups, sample_blocks: BlockSampler, shot_count: int, seed: int, prefix_count: int
) -> list[FewShotPoint]:
    """Return the guarantees from up to `prefix_count` prefixes of the blocks: …, a quarter, a half, and all."""
    rng = np.random.default_rng([seed, shot_count])
    blocks = sample_blocks(groups, shot_count + 1, rng)
    planned_count = len(sample_blocks(groups, shot_count + 1, rng))  # must be independent of `blocks`
    accuracies = {k: compute_task_accuracies(x, blocks, k) for k in FEW_SHOT_WAYS}
    points: list[FewShotPoint] = []
    for divisor in (2**exponent for exponent in reversed(range(prefix_count))):
        block_count = len(blocks) // divisor
        if block_count >= max(FEW_SHOT_WAYS) or divisor == 1:
            guarantees = {
                f"{k}-way": bound_accuracy(accuracies[k][: block_count // k], k, block_count, planned_count // divisor)
                for k in FEW_SHOT_WAYS
            }
            points.append({"shots": shot_count, "blocks": block_count, "ways": guarantees})
    return points
