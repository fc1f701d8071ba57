"""Momentum contrast (He et al. 2020)."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from curlrun.config.schema import Fraction
from curlrun.encoders.embedding import apply_temperature
from curlrun.objectives.base import (
    MASKED_SCORE,
    PairwiseLoss,
    compute_masked_mean,
    compute_negative_scores,
    create_positive_mask,
)
from curlrun.objectives.momentum import MomentumLoss

MAX_QUEUE_SIZE = 65_536  # the paper's size; the scores take memory in proportion to batch size × queue size


class MoCo(MomentumLoss, PairwiseLoss):
    """With s = cosine / T of an online query and a target key, a pair's loss is −ln(exp s⁺ / (exp s⁺ + Σ exp s⁻)).

    The positives are the keys of the rest of the query's block. The negatives are the keys of the other blocks, and
    the latest `queue_size` keys of earlier batches. Without a queue it is the loss of MoCo v3 (Chen et al. 2021).
    """

    queue: Tensor  # the newest keys first
    queue_mask: Tensor  # False for padding, and for the rows that no batch has filled

    def __init__(
        self,
        dim: int,
        queue_size: Annotated[int, Field(ge=0, le=MAX_QUEUE_SIZE)] = 1024,
        momentum: Fraction = 0.97,
        temperature: PositiveFloat | None = None,
        block_size: PositiveInt = 1,
    ) -> None:
        super().__init__(momentum, temperature, block_size)
        self.register_buffer("queue", torch.zeros(queue_size, dim))
        self.register_buffer("queue_mask", torch.zeros(queue_size, dtype=torch.bool))

    def _compute_loss(self, f: Tensor, mask: Tensor) -> Tensor:
        online, target = f.chunk(2, 2)
        queries = apply_temperature(online, self.temperature)
        keys = apply_temperature(target.detach(), self.temperature)
        # Backpropagation needs the queue as it is before `_enqueue_keys`.
        queue_scores = queries @ self.queue.clone().T + torch.where(self.queue_mask, 0, MASKED_SCORE)
        log_negative_sum = torch.cat([compute_negative_scores(queries, mask, keys=keys), queue_scores], 2).logsumexp(2)
        if self.training:
            self._enqueue_keys(keys, mask)
        pair_losses = F.softplus(log_negative_sum[..., None] - queries @ keys.mT, threshold=40)
        return compute_masked_mean(pair_losses, create_positive_mask(mask))

    def _enqueue_keys(self, keys: Tensor, mask: Tensor) -> None:
        """Shift the queue in place. Unlike a ring buffer this needs no write index, which a CUDA graph would freeze."""
        self.queue.copy_(torch.cat([keys.flatten(0, 1), self.queue])[: len(self.queue)])
        self.queue_mask.copy_(torch.cat([mask.flatten(), self.queue_mask])[: len(self.queue)])
