"""Bootstrap Your Own Latent (Grill et al. 2020)."""

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from curlrun.config.schema import Fraction
from curlrun.encoders.embedding import apply_temperature
from curlrun.objectives.base import (
    compute_centring_penalty,
    compute_masked_mean,
    create_positive_mask,
    standardise_columns,
)
from curlrun.objectives.momentum import MomentumLoss


class BYOL(MomentumLoss):
    """The mean of 2 − 2·cosine(prediction, target) over the ordered pairs within blocks. It has no negatives.

    The predictor maps an item's online embedding to the target embeddings of the rest of its block. The targets, and
    the predictor's `predictor_dim` hidden units, are standardised over the unpadded items of the batch, as by
    BatchNorm. `centring` is the weight of `compute_centring_penalty`.
    """

    def __init__(
        self,
        dim: int,
        predictor_dim: PositiveInt = 512,
        momentum: Fraction = 0.97,
        centring: NonNegativeFloat = 1.0,
        block_size: PositiveInt = 1,
    ) -> None:
        super().__init__(momentum, None, block_size)
        self.centring = centring
        self.hidden_layer = nn.Linear(dim, predictor_dim, bias=False)  # standardisation would cancel a bias
        self.output_layer = nn.Linear(predictor_dim, dim)

    def _compute_loss(self, f: Tensor, mask: Tensor) -> Tensor:
        online, target = f.chunk(2, 2)
        hidden = standardise_columns(self.hidden_layer(online.flatten(0, 1)), mask.flatten())
        predictions = self.output_layer(hidden.relu()).view(online.shape)
        targets = standardise_columns(target.detach().flatten(0, 1), mask.flatten()).view(target.shape)
        cosines = apply_temperature(predictions, 1.0) @ apply_temperature(targets, 1.0).mT
        prediction_loss = compute_masked_mean(2 - 2 * cosines, create_positive_mask(mask))
        return prediction_loss + self.centring * compute_centring_penalty(online, mask)
