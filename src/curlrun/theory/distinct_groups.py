"""A lower confidence bound on avg-k, the few-shot accuracy over k distinct groups. docs/theory.md has the proof."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from curlrun.arrays import compute_offsets
from curlrun.errors import CurlrunError
from curlrun.evaluation.inputs import Array, check_confidence, check_count, convert_embeddings
from curlrun.evaluation.labels import Labels, encode_labels
from curlrun.groups import Groups, sample_subsets
from curlrun.theory.few_shot import (
    CONFIDENCE,
    MAX_BET_FRACTION,
    check_ways,
    compute_task_accuracies,
    find_largest_rejected_mean,
)
from curlrun.theory.types import FEW_SHOT_WAYS, DistinctGroupCertificate, DistinctGroupGuarantee

TARGET_REUSE_COUNT = 200  # tasks per item; at this value, sampling adds only a few percent to the largest count
MAX_SAMPLED_ITEM_COUNT = 120_000  # over all tasks of one size, counting repeats
MAX_QUERY_VARIANCE = 0.25  # that of a Bernoulli(1/2) variable


def certify_distinct_groups(
    x: Array,
    y: Labels,
    ways: Sequence[int] = FEW_SHOT_WAYS,
    shots: int = 5,
    *,
    new_groups: bool = False,
    confidence: float = CONFIDENCE,
    seed: int = 0,
) -> DistinctGroupCertificate:
    """Compute a lower confidence bound on the mean classifier's few-shot accuracy over k distinct groups.

    That accuracy is avg-k under μ-5-unseen in `evaluate`. The bound assumes that the encoder was not trained on `x`,
    and that the rows of each group are independent samples of it, so no row may duplicate another.

    Args:
        x: Embeddings of shape (item_count, dim).
        y: The group of each row. Groups of at most `shots` rows are counted and excluded.
        ways: The values of k. Those above the number of groups are skipped.
        shots: The number of examples of each group in a task.
        new_groups: If False, the bound is for new items of these groups. If True, it is for new groups from the same
            source, and assumes instead that the groups are independent samples that the encoder was not trained on.
        confidence: The probability with which each bound holds.
        seed: The seed for sampling tasks.

    Returns:
        A dict with the accuracies `measured` and `guaranteed` in percent under `["ways"]["avg-k"]`. docs/theory.md
        explains the other keys.

    Example:
        >>> y = np.arange(2000) % 20
        >>> x = np.eye(20)[y] + 0.1 * np.random.default_rng(0).normal(size=(2000, 20))
        >>> guarantee = certify_distinct_groups(x, y, ways=[5])["ways"]["avg-5"]
        >>> round(guarantee["measured"]), guarantee["guaranteed"] > 90
        (100, True)
    """
    embeddings = convert_embeddings(x, "x")
    groups = Groups.from_group_ids(encode_labels(y, "y", len(embeddings))[1])
    check_ways(ways)
    check_count("shots", shots, 1)
    check_confidence(confidence)
    if (group_count := np.count_nonzero(groups.sizes > shots)) < 2:
        raise CurlrunError(f"y must have at least 2 groups of more than shots={shots} rows; got {group_count}.")
    return compute_distinct_group_certificate(embeddings, groups, ways, int(shots), new_groups, confidence, seed)


def compute_distinct_group_certificate(
    x: Tensor, groups: Groups, ways: Sequence[int], shot_count: int, for_new_groups: bool, confidence: float, seed: int
) -> DistinctGroupCertificate:
    """Return the result of `certify_distinct_groups` for validated arguments. `groups` index the rows of `x`."""
    usable_groups = groups.select_groups(groups.sizes > shot_count)
    guarantees = {
        f"avg-{k}": _bound_avg_k(x, usable_groups, int(k), shot_count + 1, for_new_groups, 1 - confidence, seed)
        for k in ways
        if k <= len(usable_groups)
    }
    return {
        "shots": shot_count,
        "groups": len(usable_groups),
        "groups_left_out": len(groups) - len(usable_groups),
        "ways": guarantees,
    }


def _bound_avg_k(
    x: Tensor, groups: Groups, way_count: int, items_per_block: int, for_new_groups: bool, delta: float, seed: int
) -> DistinctGroupGuarantee:
    """Sample overlapping tasks, and bound their expected accuracy.

    The independent variables are the groups if `for_new_groups`, and otherwise the items. The reuse count is the
    largest number of tasks that depend on one of them.
    """
    rng = np.random.default_rng([seed, way_count])
    blocks_per_group = 1 if for_new_groups else float(groups.sizes.min()) / items_per_block
    disjoint_task_count = len(groups) * blocks_per_group / way_count
    max_task_count = MAX_SAMPLED_ITEM_COUNT / (way_count * items_per_block)
    task_count = math.ceil(min(TARGET_REUSE_COUNT * disjoint_task_count, max_task_count))
    group_indices = sample_subsets(np.full(task_count, len(groups)), way_count, rng).ravel()
    blocks = sample_balanced_blocks(groups, group_indices, items_per_block, rng)
    accuracies = compute_task_accuracies(x, blocks, way_count)

    planned_reuse_count = max(1, task_count / disjoint_task_count)
    variable_indices = group_indices if for_new_groups else blocks.ravel()
    reuse_count = max(planned_reuse_count, int(np.bincount(variable_indices).max()))
    prior_variance = MAX_QUERY_VARIANCE / (way_count * items_per_block)
    bound = compute_overlapping_bound(accuracies, reuse_count, planned_reuse_count, prior_variance, delta)
    return {
        "measured": 100 * float(accuracies.mean()),
        "guaranteed": 100 * bound,
        "vacuous": bound <= 1 / way_count,
        "tasks": task_count,
        "effective_tasks": task_count / reuse_count,
    }


def sample_balanced_blocks(
    groups: Groups, group_indices: np.ndarray, items_per_block: int, rng: np.random.Generator
) -> np.ndarray:
    """Return a uniformly random block of each of `group_indices`, such that a group's items are used equally often.

    A group's blocks are consecutive slices of a random permutation of its items, which is redrawn when exhausted.
    """
    blocks_by_group = Groups.from_group_ids(group_indices, min_group_count=len(groups))
    blocks_per_permutation = groups.sizes // items_per_block
    permutation_counts = np.ceil(blocks_by_group.sizes / blocks_per_permutation).astype(np.int64)
    permutations = groups.select_groups(np.repeat(np.arange(len(groups)), permutation_counts)).shuffle_items(rng)
    permutation_indices, slice_indices = np.divmod(
        compute_occurrence_ranks(group_indices), blocks_per_permutation[group_indices]
    )
    positions = slice_indices[:, None] * items_per_block + np.arange(items_per_block)
    return permutations.gather_items(
        compute_offsets(permutation_counts)[group_indices] + permutation_indices, positions
    )


def compute_occurrence_ranks(group_indices: np.ndarray) -> np.ndarray:
    """Return, for each entry of `group_indices`, the number of earlier entries with the same value."""
    occurrences = Groups.from_group_ids(group_indices)
    ranks = np.empty(len(group_indices), np.int64)
    ranks[occurrences.index] = occurrences.position
    return ranks


def compute_overlapping_bound(
    scores: np.ndarray, reuse_count: float, planned_reuse_count: float, prior_variance: float, delta: float
) -> float:
    """Return a lower bound at level 1 − `delta` on the expectation of `scores` in [0, 1], by Finner's inequality.

    At most `reuse_count` scores may depend on any one independent variable. `planned_reuse_count` is at least 1 and at
    most `reuse_count`. It and `prior_variance` tune the bet, and must be fixed before the tasks are sampled.
    """
    log_threshold = math.log((1 + 1 / planned_reuse_count) / delta)
    planned_count = len(scores) / planned_reuse_count
    bet = math.sqrt(2 * log_threshold / (planned_count * prior_variance))

    def is_rejected(mean: float) -> bool:
        log_factors = np.log1p(min(bet, MAX_BET_FRACTION / mean) * (scores - mean))
        return bool(log_factors.sum() / reuse_count >= log_threshold)

    return find_largest_rejected_mean(is_rejected)
