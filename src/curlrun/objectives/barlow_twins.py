"""Barlow Twins (Zbontar et al. 2021)."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from curlrun.objectives.base import (
    ContrastiveLoss,
    compute_centring_penalty,
    create_positive_mask,
    standardise_columns,
    sum_off_diagonal_squares,
)


class BarlowTwins(ContrastiveLoss):
    """Σ (1 − Cᵢᵢ)² + `redundancy`·Σ Cᵢⱼ² + `centring`·`compute_centring_penalty`, where i and j are distinct features.

    The n-th items of the blocks form the n-th view, whose features are standardised over the batch. C is the
    cross-correlation of an earlier with a later view, over all such pairs of items.

    With two views and no centring it is the paper's loss.
    """

    normalises_input = False

    def __init__(
        self, redundancy: PositiveFloat = 0.3, centring: NonNegativeFloat = 10.0, block_size: PositiveInt = 1
    ) -> None:
        super().__init__(None, block_size)
        self.redundancy = redundancy
        self.centring = centring

    def _compute_loss(self, f: Tensor, mask: Tensor) -> Tensor:
        views = standardise_columns(f, mask)
        earlier_view_sums = views.cumsum(1) - views
        pair_count = create_positive_mask(mask).sum() / 2
        correlations = earlier_view_sums.flatten(0, 1).T @ views.flatten(0, 1) / pair_count
        return (
            (1 - correlations.diagonal()).square().sum()
            + self.redundancy * sum_off_diagonal_squares(correlations)
            + self.centring * compute_centring_penalty(f, mask)
        )
