"""The objective interface, and the base classes of the contrastive losses."""

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from curlrun.data.items import Inputs
from curlrun.encoders.embedding import apply_temperature
from curlrun.errors import CurlrunError, Hint, ParameterError
from curlrun.limits import Limit, check_limit
from curlrun.samplers.base import Batches, BatchType

MASKED_SCORE = -1e9  # has no weight in a softmax, and unlike −∞ gives no NaN gradient
BATCH_NORM_EPSILON = 1e-5
BLOCK_COUNT_HINTS = Hint("Raise {}.", "batch_size"), Hint("Or raise {}.", "blocks")


class Objective(nn.Module):
    """The base class of objectives. `forward(z, target)` returns the loss of embeddings (blocks, block_size + 1, dim).

    A contrastive loss takes blocks from any sampler, and `target` is the mask of the entries of `z` that are not
    padding. A complete method selects its sampler instead: it sets `draws` or overrides `batches`.

    Attributes:
        draws: The batch type, which selects the default sampler.
        kinds: The item kinds that the objective supports.
        block_size: The number of positives per anchor.
        temperature: If it is a number T, the evaluated embeddings have norm 1/√T. So has `z`, unless `forward` reads
            `self.temperature`: then `z` has norm 1, so that T is applied once.
        scales_itself: Overrides that rule. With True `z` is unscaled, and with False it has norm 1/√T.

    Example:
        >>> class Alignment(Objective):
        ...     def forward(self, z, mask):
        ...         return (z[:, 0] - z[:, 1]).square().mean()
        >>> Alignment()(torch.ones(4, 2, 8), torch.ones(4, 2, dtype=torch.bool))
        tensor(0.)
    """

    draws: BatchType = "blocks"
    kinds: tuple[str, ...] = ("image", "text", "vector")
    block_size = 1
    temperature: float | None = None
    scales_itself: bool | None = None

    def on_train_start(self, encoder: nn.Module) -> None:
        """Create state that depends on the encoder, such as a copy of it. A checkpoint is loaded afterwards.

        Args:
            encoder: The encoder with its initial weights, on the training device.
        """

    def on_optimizer_step(self, encoder: nn.Module, progress: float) -> None:
        """Update the objective's state after each optimiser step. It runs on every rank, without gradients.

        The state must be in buffers or submodules, which checkpoints store.

        Args:
            encoder: The encoder with its updated weights.
            progress: The fraction of the run's steps that are complete, in (0, 1].

        Example:
            >>> class Annealed(Objective):
            ...     def __init__(self):
            ...         super().__init__()
            ...         self.register_buffer("margin", torch.tensor(1.0))
            ...
            ...     def on_optimizer_step(self, encoder, progress):
            ...         self.margin.fill_(1 - progress)
            >>> objective = Annealed()
            >>> objective.on_optimizer_step(nn.Identity(), 0.75)
            >>> objective.state_dict()["margin"]
            tensor(0.2500)
        """

    def capturable(self, device: torch.device) -> bool:
        """Report whether a CUDA graph can capture `forward`. A graph reads each tensor at a fixed address.

        Args:
            device: The training device.

        Returns:
            By default False if `on_optimizer_step` is overridden. Return True if it updates tensors only in place.
        """
        return type(self).on_optimizer_step is Objective.on_optimizer_step

    def encode_inputs(self, encoder: nn.Module, *batch: Tensor) -> Tensor:
        """Apply `encoder`, and any other network that needs the same inputs. torch.compile traces this method.

        Args:
            encoder: The encoder in training.
            batch: Its inputs, after augmentation and `view`.

        Returns:
            One row per item, which starts with the encoder's output. `project` receives the rows of all ranks.
        """
        return encoder(*batch)

    def project(self, z: Tensor) -> Tensor:
        """Return the loss's input for the encoder's output `z`: by default the projection head's output, if any."""
        return self.projection_head(z) if hasattr(self, "projection_head") else z

    def add_projection_head(self, dim: int, width: int) -> None:
        """Add SimCLR's two layers, from `dim` to `width` features. They belong to the objective, not to f."""
        self.projection_head = nn.Sequential(nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, width))

    def batches(self, inputs: Inputs, train: np.ndarray, size: int, seed: int) -> Batches | None:
        """Return batches of `size` items from the indices `train` into `inputs`, or None to use a sampler."""
        return None

    def view(self, *batch: Tensor) -> tuple[Tensor, ...]:
        """Return the encoder's inputs for `batch`, whose rows are ordered block by block."""
        return batch

    def optimizer(self, encoder: nn.Module, lr: float) -> torch.optim.Optimizer | None:
        """Return an optimiser at the rate `lr` for parameters that need their own update rule, or None."""
        return None

    def check(self, blocks: int) -> None:
        """Raise `CurlrunError` if `blocks`, the number per batch, is outside this objective's supported range."""


class ContrastiveLoss(Objective):
    """A loss of embeddings with shape (blocks, b + 1, dim), where a block's items belong to one group.

    `mask`, with shape (blocks, b + 1), is False for padding. `block_size` only configures the sampler: the loss takes
    b from the shape.
    """

    scales_itself = True  # so that it also works in a user's training loop
    normalises_input = True  # whether `_compute_loss` receives embeddings of norm 1/√T, or `z` unscaled
    default_temperature: float | None = 0.1  # a loss that is defined on a sphere requires normalised embeddings

    def __init__(self, temperature: PositiveFloat | None = None, block_size: PositiveInt = 1) -> None:
        super().__init__()
        if temperature is not None and not temperature > 0:
            raise ParameterError("temperature", temperature, "must be positive or None.")
        self.temperature = temperature or self.default_temperature
        self.block_size = block_size

    def check(self, blocks: int) -> None:
        if blocks < 2:
            raise CurlrunError(f"A batch needs at least 2 blocks; got {blocks}.", *BLOCK_COUNT_HINTS)

    def forward(self, z: Tensor, mask: Tensor | None = None) -> Tensor:
        if z.ndim != 3 or z.shape[1] < 2 or (mask is not None and mask.shape != z.shape[:2]):
            raise CurlrunError(f"z must be (blocks, at least 2 items, dim) and mask (blocks, items), not {[*z.shape]}.")
        self.check(len(z))
        with torch.autocast(z.device.type, enabled=False):
            mask = z.new_ones(z.shape[:2], dtype=torch.bool) if mask is None else mask.bool()
            temperature = self.temperature if self.normalises_input else None
            return self._compute_loss(apply_temperature(z.where(mask[..., None], 0), temperature), mask)

    def _compute_loss(self, f: Tensor, mask: Tensor) -> Tensor:
        """Return the loss of the embeddings `f`, which are zero where `mask` is False."""
        raise NotImplementedError


class PairwiseLoss(ContrastiveLoss):
    """A loss that scores every pair of items in a batch, so its memory is quadratic in the batch size."""

    def check(self, blocks: int) -> None:
        super().check(blocks)
        check_limit(Limit.PAIRWISE_BATCH_ITEMS, blocks * (self.block_size + 1))


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` under `mask`. An empty mask gives NaN, which stops training, and not 0."""
    return values.where(mask, 0).sum() / mask.sum()


def create_positive_mask(mask: Tensor) -> Tensor:
    """Return which ordered pairs within a block consist of two distinct unpadded items, as (blocks, items, items)."""
    return mask[:, :, None] & mask[:, None] & ~torch.eye(mask.shape[1], dtype=torch.bool, device=mask.device)


def compute_negative_scores(f: Tensor, mask: Tensor, scale: float = 1.0, keys: Tensor | None = None) -> Tensor:
    """Return scale·f(x)·f(x⁻) as (blocks, items, all items), masked where x⁻ is padding or in the block of x.

    `keys`, with the shape of `f`, replaces `f` as the embeddings of x⁻.
    """
    keys = f if keys is None else keys
    is_other_block = ~torch.eye(len(f), dtype=torch.bool, device=f.device).repeat_interleave(f.shape[1], 1)
    bias = torch.where(is_other_block & mask.flatten(), 0, MASKED_SCORE)
    return ((scale * f) @ keys.flatten(0, 1).T).add_(bias[:, None])


def compute_column_means(x: Tensor, mask: Tensor) -> Tensor:
    """Return the mean along axis 0 of the vectors of `x` under `mask`, which lacks the last axis; 0 for none."""
    return x.where(mask[..., None], 0).sum(0) / mask.sum(0).clamp(min=1)[..., None]


def centre_columns(x: Tensor, mask: Tensor) -> Tensor:
    """Return `x` minus its `compute_column_means`, and 0 where `mask` is False."""
    return (x - compute_column_means(x, mask)).where(mask[..., None], 0)


def standardise_columns(x: Tensor, mask: Tensor) -> Tensor:
    """Return `centre_columns(x, mask)` at unit variance, as BatchNorm computes it."""
    centred = centre_columns(x, mask)
    return centred / (compute_column_means(centred.square(), mask) + BATCH_NORM_EPSILON).sqrt()


def compute_centring_penalty(z: Tensor, mask: Tensor) -> Tensor:
    """Return the squared norm of the mean of the embeddings at unit norm, from 0 to 1.

    A loss that is invariant to a shift of the embeddings lets their mean drift. The mean classifier compares inner
    products with class means, so a large common mean biases it towards a few classes.
    """
    return compute_column_means(apply_temperature(z.flatten(0, 1), 1.0), mask.flatten()).square().sum()


def sum_off_diagonal_squares(matrices: Tensor) -> Tensor:
    """Return the sum of the squared off-diagonal entries of each matrix in the last two axes."""
    is_diagonal = torch.eye(matrices.shape[-1], dtype=torch.bool, device=matrices.device)
    return matrices.masked_fill(is_diagonal, 0).square().sum((-2, -1))
