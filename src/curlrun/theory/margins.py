"""The distribution of the margin v = f(x)·(m⁺ − m⁻) over a finite sample: enumerated if that is cheap, else sampled.

The anchor x is never part of a block or of a class mean, because that would certify pure noise. A block consists of
distinct rows: `block_size` of them, or all that its class has.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Self

import numpy as np
import torch
from torch import Tensor

from curlrun.arrays import compute_class_means, iter_slices
from curlrun.evaluation.mean_classifier import compute_block_means
from curlrun.evaluation.scoring import Z95, Estimate
from curlrun.groups import NO_ITEM, Groups, sample_subsets
from curlrun.losses import Loss, compute_margin_losses

CHUNK_ROW_COUNT = 2**14
MAX_EXACT_TERM_COUNT = 10_000_000
ROUND_COUNT = 256
ANCHORS_PER_ROUND = 256
NEGATIVE_CLASSES_PER_ROUND = 32


class Population:
    """A finite sample as a latent class model, with rows sorted by class. Each class must have at least 2 rows.

    `rho` is each class's fraction of the rows, and `tau` is the probability that two rows have the same class.
    """

    def __init__(self, x: Tensor, classes: Groups) -> None:
        self.x = x if np.array_equal(classes.index, np.arange(len(x))) else x[classes.index]
        self.classes = classes.renumber_items()
        self.y = self.classes.group
        self.rho = classes.sizes / len(self.x)
        self.tau = float(np.square(self.rho).sum())
        # Importance sampling by the mean of rho and the uniform distribution also reaches rare classes.
        self.proposal = (self.rho + 1 / len(self.rho)) / 2

    @cached_property
    def class_means(self) -> Tensor:
        return compute_class_means(self.x, self.classes)

    @cached_property
    def true_class_scores(self) -> Tensor:
        """The inner product of each row with the mean of the other rows of its class."""
        class_sizes = torch.from_numpy(self.classes.sizes[self.y])
        scores = self.x.new_empty(len(self.x))
        for rows in iter_slices(len(self.x), CHUNK_ROW_COUNT):
            class_sums = class_sizes[rows, None] * self.class_means[self.y[rows]]
            scores[rows] = torch.linalg.vecdot(self.x[rows], class_sums - self.x[rows])
        return scores / (class_sizes - 1)

    def sample_block_means(
        self, class_indices: np.ndarray, block_size: int, rng: np.random.Generator, anchors: np.ndarray | None = None
    ) -> Tensor:
        """Return the mean of a random block for each of `class_indices`, with shape (*class_indices.shape, dim).

        `anchors` has the shape of `class_indices`, and holds the row that each block must exclude.
        """
        classes = class_indices.ravel()
        excluded_rows = np.full(len(classes), len(self.x)) if anchors is None else anchors.ravel()
        has_anchor = np.zeros(len(classes), bool) if anchors is None else self.y[excluded_rows] == classes
        positions = sample_subsets(
            self.classes.sizes[classes] - has_anchor, min(block_size, self.classes.sizes.max()), rng
        )
        rows = self.classes.starts[classes, None] + positions
        rows += has_anchor[:, None] & (rows >= excluded_rows[:, None])
        return compute_block_means(self.x, np.where(positions == NO_ITEM, NO_ITEM, rows)).view(*class_indices.shape, -1)

    def split_halves(self, rng: np.random.Generator) -> tuple[Self, Self] | None:
        """Split the classes of at least 4 rows into disjoint halves. Return None unless there are 2 such classes."""
        classes = self.classes.select_groups(self.classes.sizes >= 4).shuffle_items(rng)
        if len(classes) < 2:
            return None
        is_first_half = classes.position < (classes.sizes // 2)[classes.group]
        return type(self)(self.x, classes.filter_items(is_first_half)), type(self)(
            self.x, classes.filter_items(~is_first_half)
        )

    def compute_max_stds(self) -> np.ndarray:
        """Return √‖Σ‖₂ for each class: its standard deviation along its first principal component."""
        stds = np.empty(len(self.classes))
        for size in np.unique(self.classes.sizes).tolist():
            same_size = np.flatnonzero(self.classes.sizes == size)
            for chunk in np.array_split(same_size, min(len(same_size), 1 + len(same_size) * size // CHUNK_ROW_COUNT)):
                rows = self.x[self.classes.select_groups(chunk).index].view(len(chunk), size, -1)
                centred = rows - rows.mean(1, keepdim=True)
                gram = centred @ centred.mT if size < rows.shape[2] else centred.mT @ centred
                stds[chunk] = (torch.linalg.eigvalsh(gram)[:, -1].clamp(min=0) / (size - 1)).sqrt().numpy()
        return stds

    def compute_intraclass_deviation(self, max_stds: np.ndarray) -> float:
        """Return s(f) = Σ ρ(c)²/τ · √‖Σ_c‖₂ · E‖f(x)‖ from the result of `compute_max_stds`."""
        mean_norms = np.bincount(self.y, self.x.norm(dim=1).double().numpy()) / self.classes.sizes
        return float((self.rho**2 / self.tau * max_stds * mean_norms).sum())


@dataclass(frozen=True)
class Margins:
    """Weighted margins, with independent sampling rounds along axis 0. An enumeration has 1 round."""

    values: Tensor
    weights: Tensor

    def estimate_mean(self, function: Callable[[Tensor], Tensor]) -> Estimate:
        """Return the weighted mean of `function` of the margins, with the interval of a ratio estimator."""
        totals = (function(self.values) * self.weights).flatten(1).sum(1, dtype=torch.float64)
        weights = self.weights.flatten(1).sum(1, dtype=torch.float64)
        mean = totals.sum() / weights.sum()
        error = (totals - mean * weights).std() / weights.mean() / math.sqrt(len(totals)) if len(totals) > 1 else 0
        return Estimate(float(mean), float(Z95 * error))

    def estimate_loss(self, loss: Loss, scale: float = 1.0) -> Estimate:
        """Return the mean loss of the encoder `scale`·f."""
        return self.estimate_mean(lambda margins: compute_margin_losses(margins * scale**2, loss))


@dataclass(frozen=True)
class JointMargins(Margins):
    """Margins against k negatives, with shape (tuple_count, 1, k)."""

    collision_counts: Tensor  # the number of each tuple's negatives that have the anchor's class


@dataclass(frozen=True)
class BlockMargins:
    """Margins against one negative block, conditional on its class, which is the anchor's with probability `tau`."""

    different_class: Margins
    same_class: Margins
    tau: float

    def estimate_l_un(self, loss: Loss, scale: float = 1.0) -> Estimate:
        """Return the contrastive loss L_un of the encoder `scale`·f."""
        return self.combine_losses(
            self.different_class.estimate_loss(loss, scale), self.same_class.estimate_loss(loss, scale)
        )

    def combine_losses(self, l_neq: Estimate, l_eq: Estimate) -> Estimate:
        """Return L_un = (1 − τ)·L≠ + τ·L=."""
        return Estimate(*((1 - self.tau) * a + self.tau * b for a, b in zip(l_neq, l_eq, strict=True)))

    def compute_bound(self, l_un: Estimate) -> Estimate:
        """Return (L_un − τ) / (1 − τ), an upper bound on the mean classifier's loss."""
        return Estimate((l_un.value - self.tau) / (1 - self.tau), l_un.ci95 / (1 - self.tau))


def compute_mean_margins(population: Population, seed: int, max_term_count: int = MAX_EXACT_TERM_COUNT) -> Margins:
    """Return the mean classifier's margins on binary tasks drawn by ρ. Above `max_term_count` terms, sample them."""
    scores = population.true_class_scores
    if len(population.x) * len(population.rho) <= max_term_count:
        weights = torch.from_numpy(population.rho * (population.y[:, None] != np.arange(len(population.rho))))
        return Margins((scores[:, None] - population.x @ population.class_means.T)[None], weights[None])
    anchors, negative_classes, weights = _sample_rounds(population, ROUND_COUNT, np.random.default_rng(seed))
    negative_scores = population.x[anchors] @ population.class_means[negative_classes].mT
    return Margins(scores[anchors][..., None] - negative_scores, weights)


def compute_block_margins(
    population: Population,
    block_size: int,
    seed: int,
    max_term_count: int = MAX_EXACT_TERM_COUNT,
    round_count: int = ROUND_COUNT,
) -> BlockMargins:
    """Return the margins between blocks of `block_size` rows. Above `max_term_count` terms, sample them."""
    if _count_terms(population.classes.sizes, block_size) <= max_term_count:
        return _enumerate_block_margins(population, block_size)
    rng = np.random.default_rng(seed)  # the seed of compute_mean_margins, so both sample the same anchors and classes
    anchors, negative_classes, weights = _sample_rounds(population, round_count, rng)
    x = population.x[anchors]
    positive_scores, collision_scores = (
        torch.linalg.vecdot(x, population.sample_block_means(population.y[anchors], block_size, rng, anchors))
        for _ in range(2)
    )
    negative_scores = x @ population.sample_block_means(negative_classes, block_size, rng).mT
    # The two blocks of a collision are exchangeable, and its class has probability ρ²/τ.
    collision_margins = torch.cat([positive_scores - collision_scores, collision_scores - positive_scores], 1)
    collision_weights = torch.from_numpy((population.rho**2 / population.proposal)[population.y[anchors]])
    return BlockMargins(
        Margins(positive_scores[..., None] - negative_scores, weights),
        Margins(collision_margins, collision_weights.repeat(1, 2)),
        population.tau,
    )


def sample_joint_margins(population: Population, block_size: int, k: int, tuple_count: int, seed: int) -> JointMargins:
    """Sample `tuple_count` tuples of an anchor, a positive block and `k` negative blocks."""
    rng = np.random.default_rng([seed, k])
    anchors: np.ndarray = rng.integers(len(population.x), size=tuple_count)
    negative_classes = population.y[rng.integers(len(population.x), size=(k, tuple_count))]
    x = population.x[anchors]
    means = (
        population.sample_block_means(class_indices, block_size, rng, anchors)
        for class_indices in [population.y[anchors], *negative_classes]
    )
    scores = torch.stack([torch.linalg.vecdot(x, mean) for mean in means], 1)
    collision_counts = torch.from_numpy((negative_classes == population.y[anchors]).sum(0))[:, None]
    return JointMargins((scores[:, :1] - scores[:, 1:])[:, None], torch.ones(tuple_count, 1), collision_counts)


def _sample_rounds(
    population: Population, round_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, Tensor]:
    """Return each round's anchor rows, its negative classes, and the importance weight of each pair of the two."""
    anchor_classes, negative_classes = (
        rng.choice(len(population.rho), (round_count, count), p=population.proposal)
        for count in (ANCHORS_PER_ROUND, NEGATIVE_CLASSES_PER_ROUND)
    )
    anchors = population.classes.starts[anchor_classes] + rng.integers(population.classes.sizes[anchor_classes])
    class_weights = population.rho / population.proposal
    is_different = anchor_classes[:, :, None] != negative_classes[:, None]
    weights = class_weights[anchor_classes][:, :, None] * class_weights[negative_classes][:, None] * is_different
    return anchors, negative_classes, torch.from_numpy(weights).to(population.x.dtype)


def _count_terms(class_sizes: np.ndarray, block_size: int) -> int:
    """Return the number of (anchor, positive block, negative block) triples."""
    class_counts = Counter(class_sizes.tolist())
    block_counts = {size: math.comb(size, min(block_size, size)) for size in class_counts}
    positive_counts = {size: math.comb(size - 1, min(block_size, size - 1)) for size in class_counts}
    total_block_count = sum(count * block_counts[size] for size, count in class_counts.items())
    return sum(
        count * size * positive_counts[size] * (total_block_count - block_counts[size] + positive_counts[size])
        for size, count in class_counts.items()
    )


def _enumerate_block_margins(population: Population, block_size: int) -> BlockMargins:
    def list_blocks(row_count: int) -> Tensor:
        return torch.tensor(list(combinations(range(row_count), min(block_size, row_count))))

    def concatenate_margins(parts: list[tuple[Tensor, Tensor]]) -> Margins:
        return Margins(*(torch.cat(list(map(torch.flatten, column)))[None] for column in zip(*parts, strict=True)))

    rows_by_class = population.x.split(population.classes.sizes.tolist())
    means_by_class = [rows[list_blocks(len(rows))].mean(1) for rows in rows_by_class]
    block_counts = np.array(list(map(len, means_by_class)))
    block_classes = np.repeat(np.arange(len(block_counts)), block_counts)
    block_weights = torch.from_numpy((population.rho / block_counts)[block_classes])
    means = torch.cat(means_by_class)

    different_class = []
    same_class = []
    for class_index, rows in enumerate(rows_by_class):
        off_diagonal = (rows @ rows.T)[~torch.eye(len(rows), dtype=torch.bool)].view(len(rows), -1)
        positive_scores = off_diagonal[:, list_blocks(len(rows) - 1)].mean(2)  # (anchor_count, positive_count)
        positive_count = positive_scores.shape[1]
        is_negative: np.ndarray = block_classes != class_index
        margins = positive_scores[:, :, None] - (rows @ means.T)[:, None, is_negative]
        different_class.append((margins, (block_weights[is_negative] / positive_count).expand_as(margins)))
        margins = positive_scores[:, :, None] - positive_scores[:, None]
        weight = block_weights.new_tensor(population.rho[class_index] / positive_count**2)
        same_class.append((margins, weight.expand_as(margins)))
    return BlockMargins(concatenate_margins(different_class), concatenate_margins(same_class), population.tau)
