"""A guarantee of few-shot accuracy from blocks whose groups are unknown. docs/theory.md has the proof."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from curlrun.arrays import iter_slices
from curlrun.errors import CurlrunError, ParameterError
from curlrun.evaluation.inputs import Array, check_confidence, check_count, convert_embeddings
from curlrun.limits import Limit, check_limit
from curlrun.theory.types import FEW_SHOT_WAYS, FewShotGuarantee

CONFIDENCE = 0.95
MAX_USEFUL_GAP = 0.1  # a useful bound is above chance, and at most this far below the estimate
MAX_BLOCK_VARIANCE = 0.25  # the prior variance of one block's accuracy: that of a Bernoulli(1/2) variable
CHUNK_ELEMENT_COUNT = 2**17
TIE_TOLERANCE = 1e-13  # scores with a smaller relative difference differ only by rounding
MAX_BET_FRACTION = 0.95  # of the capital process, that one score of 0 can lose
BISECTION_STEP_COUNT = 24


def certify_few_shot(
    z: Array, ways: Sequence[int] = FEW_SHOT_WAYS, confidence: float = CONFIDENCE, seed: int = 0
) -> dict[str, FewShotGuarantee]:
    """Compute a lower confidence bound on the mean classifier's few-shot accuracy on k groups drawn with replacement.

    It needs only blocks, and bounds the rate at which an item is matched with its own block among k. A match with
    another block of the same group counts as an error, so with few groups that rate is far below the accuracy. It is
    not a bound on avg-k: if the groups are known, use `certify_distinct_groups`.

    The bound assumes that the encoder was not trained on `z`, that no item duplicates another, and that each block is
    sampled independently: first a group, then some of its items.

    Args:
        z: Embeddings of shape (block_count, shot_count + 1, dim).
        ways: The values of k.
        confidence: The probability with which each bound holds.
        seed: The seed for the order of the blocks.

    Returns:
        Under "k-way", a dict with the measured match rate `estimate` and its lower bound `guaranteed`, in percent.
        docs/theory.md explains the other keys.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> z = rng.normal(size=(500, 1, 32)) + 0.1 * rng.normal(size=(500, 6, 32))
        >>> certify_few_shot(z, ways=[5])["5-way"]["guaranteed"] > 90
        True
    """
    blocks = convert_embeddings(z, "z", 3)
    if blocks.shape[1] < 2:
        raise CurlrunError(f"z must have at least 2 items per block (shots + 1); got shape {tuple(blocks.shape)}.")
    check_confidence(confidence)
    check_ways(ways)
    order = np.random.default_rng(seed).permutation(len(blocks))
    return {
        f"{k}-way": bound_accuracy(
            compute_task_accuracies(blocks, order, k), int(k), len(order), len(order), confidence
        )
        for k in ways
    }


def check_ways(ways: Sequence[int]) -> None:
    """Raise `CurlrunError` unless `ways` is a list of integers from 2 to the limit."""
    if not isinstance(ways, Sequence | np.ndarray):
        raise ParameterError("ways", ways, "must be a list of integers, such as [2, 5, 10].")
    for count in ways:
        check_count("Each of ways", count, 2)
        check_limit(Limit.GUARANTEE_WAYS, count)


def compute_task_accuracies(x: Tensor, block_indices: np.ndarray, way_count: int) -> np.ndarray:
    """Return the leave-one-out accuracy of the mean classifier on each `way_count` consecutive blocks.

    `x[block_indices]` has shape (block_count, shot_count + 1, dim). It is gathered in chunks, to bound memory.
    """
    accuracies = np.empty(len(block_indices) // way_count)
    if not len(accuracies):
        return accuracies
    item_count, dim = x[block_indices[0]].shape
    chunk_size = max(1, CHUNK_ELEMENT_COUNT // (way_count * item_count * max(dim, way_count)))
    # One buffer for all chunks avoids page faults.
    buffer = torch.empty(min(chunk_size, len(accuracies)), item_count, way_count, dim, dtype=torch.float64)
    for tasks in iter_slices(len(accuracies), chunk_size):
        chunk = x[block_indices[tasks.start * way_count : tasks.stop * way_count]].unflatten(0, (-1, way_count))
        z = buffer[: len(chunk)].copy_(chunk.transpose(1, 2))
        if x.dtype == torch.float64:  # only products of float64 inputs can overflow
            z /= torch.stack(z.aminmax()).abs().max().clamp(min=1e-300)
        block_sum_scores = (z.flatten(1, 2) @ z.sum(1).mT).unflatten(1, (item_count, way_count))
        scores = block_sum_scores - z @ z.mT  # each block excludes its item at the query's position
        is_max = scores >= scores.amax(3, keepdim=True) - TIE_TOLERANCE * scores.abs().amax(3, keepdim=True)
        item_accuracies = is_max.diagonal(dim1=2, dim2=3).double() / is_max.sum(3)
        accuracies[tasks] = item_accuracies.mean((1, 2)).numpy()
    return accuracies


def bound_accuracy(
    accuracies: np.ndarray, way_count: int, block_count: int, planned_block_count: int, confidence: float = CONFIDENCE
) -> FewShotGuarantee:
    """Return the guarantee from the task `accuracies` of `block_count` blocks.

    `planned_block_count` tunes the bound, and must not depend on `accuracies`.
    """
    planned_task_count = max(1, planned_block_count // way_count)
    bound = compute_betting_bound(accuracies, planned_task_count, MAX_BLOCK_VARIANCE / way_count, 1 - confidence)
    estimate = float(accuracies.mean()) if len(accuracies) else None
    is_useful = estimate is not None and bound > 1 / way_count and estimate - bound <= MAX_USEFUL_GAP
    task_count = None if is_useful else _count_required_tasks(accuracies, way_count, 1 - confidence)
    return {
        "estimate": None if estimate is None else 100 * estimate,
        "guaranteed": 100 * bound,
        "vacuous": bound <= 1 / way_count,
        "tuples": len(accuracies),
        "more_blocks": 0 if is_useful else task_count and task_count * way_count - block_count,
    }


def compute_betting_bound(scores: np.ndarray, planned_count: int, prior_variance: float, delta: float) -> float:
    """Return a lower bound at level 1 − `delta` on the mean of independent `scores` in [0, 1].

    It is the highest mean whose capital process (Waudby-Smith and Ramdas 2023) reaches 1/`delta`. The bets are tuned
    for `planned_count` scores of variance `prior_variance`. Any values are valid if they do not depend on `scores`.
    """
    if not len(scores):
        return 0.0
    counts = np.arange(1, len(scores) + 1)
    log_threshold = math.log(1 / delta)
    squared_deviations = np.maximum(np.square(scores).cumsum() - scores.cumsum() ** 2 / counts, 0)
    variances = (prior_variance + np.append(0, squared_deviations[:-1])) / np.maximum(counts - 1, 1)
    bets = np.sqrt(2 * log_threshold / (planned_count * variances))

    def is_rejected(mean: float) -> bool:
        log_capital = np.log1p(np.minimum(bets, MAX_BET_FRACTION / mean) * (scores - mean)).cumsum()
        return bool(log_capital.max() >= log_threshold)

    bound = find_largest_rejected_mean(is_rejected)
    return min(bound, float(scores.mean()))  # high early scores can give a valid bound above the sample mean


def find_largest_rejected_mean(is_rejected: Callable[[float], bool]) -> float:
    """Bisect (0, 1) for the largest rejected mean, or return 0. `is_rejected` must hold below any mean it rejects."""
    bound = 0.0
    for step in range(1, BISECTION_STEP_COUNT + 1):
        if is_rejected(mean := bound + 0.5**step):
            bound = mean
    return bound


def _count_required_tasks(accuracies: np.ndarray, way_count: int, delta: float) -> int | None:
    """Estimate the task count of a useful bound, by Bernstein's inequality.

    Return None if `accuracies` already has that many entries, and their mean is not significantly above chance.
    """
    task_count = max(len(accuracies), 1)
    mean = float(accuracies.sum()) / task_count
    variance = (MAX_BLOCK_VARIANCE / way_count + float(np.square(accuracies - mean).sum())) / task_count
    advantage = mean - 1 / way_count
    is_significant = advantage > 3 * math.sqrt(variance / task_count)
    gap = min(MAX_USEFUL_GAP, advantage / 2) if is_significant else MAX_USEFUL_GAP
    required_count = math.ceil(math.log(1 / delta) * (2 * variance / gap**2 + 1 / gap))
    if is_significant:
        return max(required_count, task_count + 1)
    return required_count if required_count > len(accuracies) else None
