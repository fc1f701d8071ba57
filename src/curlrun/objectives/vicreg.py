"""Variance-invariance-covariance regularisation (Bardes et al. 2022)."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from curlrun.objectives.base import (
    ContrastiveLoss,
    centre_columns,
    compute_centring_penalty,
    compute_masked_mean,
    create_positive_mask,
    sum_off_diagonal_squares,
)

VARIANCE_EPSILON = 1e-4


class VICReg(ContrastiveLoss):
    """The sum of four terms, each times the argument of its name. The i-th items of the blocks form the i-th view.

    - `invariance`: the mean squared difference between two items of a block.
    - `variance`: max(0, 1 − standard deviation), averaged over the features and views.
    - `covariance`: the sum of a view's squared off-diagonal covariances over dim, averaged over the views.
    - `centring`: `compute_centring_penalty`.

    The paper's loss on two views has `covariance=2`, since it sums their terms, and `centring=0`.
    """

    normalises_input = False

    def __init__(
        self,
        invariance: PositiveFloat = 25.0,
        variance: PositiveFloat = 25.0,
        covariance: NonNegativeFloat = 32.0,
        centring: NonNegativeFloat = 10.0,
        block_size: PositiveInt = 1,
    ) -> None:
        super().__init__(None, block_size)
        self.invariance = invariance
        self.variance = variance
        self.covariance = covariance
        self.centring = centring

    def _compute_loss(self, f: Tensor, mask: Tensor) -> Tensor:
        dim = f.shape[2]
        squared_differences = (f[:, :, None] - f[:, None]).square().mean(3)
        view_sizes = mask.sum(0)
        has_covariance = view_sizes > 1
        views = centre_columns(f, mask).transpose(0, 1)
        covariances = views.mT @ views / (view_sizes - 1).clamp(min=1)[:, None, None]
        stds = (covariances.diagonal(0, 1, 2) + VARIANCE_EPSILON).sqrt()
        return (
            self.invariance * compute_masked_mean(squared_differences, create_positive_mask(mask))
            + self.variance * compute_masked_mean((1 - stds).relu().mean(1), has_covariance)
            + self.covariance * compute_masked_mean(sum_off_diagonal_squares(covariances) / dim, has_covariance)
            + self.centring * compute_centring_penalty(f, mask)
        )
