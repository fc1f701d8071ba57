"""The base class of objectives whose targets come from a moving average of the encoder."""

import math
from copy import deepcopy

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from curlrun.config.schema import Fraction
from curlrun.errors import ParameterError
from curlrun.objectives.base import ContrastiveLoss


class MomentumLoss(ContrastiveLoss):
    """Keeps a target network: an exponential moving average of the encoder and of the projection head, if any.

    The last axis of `z` is an item's online embedding followed by its target embedding, so it has 2·dim entries.
    The average's decay rises from `momentum` to 1 on a cosine (Grill et al. 2020). Only the online encoder is
    evaluated and saved.
    """

    normalises_input = False

    def __init__(self, momentum: Fraction, temperature: PositiveFloat | None, block_size: PositiveInt) -> None:
        super().__init__(temperature, block_size)
        if not 0 <= momentum < 1:
            raise ParameterError("momentum", momentum, "must be in [0, 1).")
        self.momentum = momentum

    def on_train_start(self, encoder: nn.Module) -> None:
        self.target_network = deepcopy(self._get_online_network(encoder)).requires_grad_(False)

    def on_optimizer_step(self, encoder: nn.Module, progress: float) -> None:
        decay = 1 - (1 - self.momentum) * (1 + math.cos(math.pi * progress)) / 2
        online_weights = dict(self._get_online_network(encoder).named_parameters())
        trainable_names = [name for name, weight in online_weights.items() if weight.requires_grad]
        target_weights = [self.target_network.get_parameter(name) for name in trainable_names]
        get_ema_multi_avg_fn(decay)(target_weights, [online_weights[name] for name in trainable_names], None)

    def capturable(self, device: torch.device) -> bool:
        return type(self).on_optimizer_step is MomentumLoss.on_optimizer_step

    def encode_inputs(self, encoder: nn.Module, *batch: Tensor) -> Tensor:
        return torch.cat([encoder(*batch), self.target_network["encoder"](*batch)], 1)

    def project(self, z: Tensor) -> Tensor:
        online, target = z.chunk(2, 1)
        return torch.cat([super().project(online), self.target_network["head"](target.detach())], 1)

    def _get_online_network(self, encoder: nn.Module) -> nn.ModuleDict:
        return nn.ModuleDict({"encoder": encoder, "head": getattr(self, "projection_head", nn.Identity())})
