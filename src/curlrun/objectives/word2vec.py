"""word2vec with negative sampling (Mikolov et al. 2013)."""

from functools import cache
from typing import Annotated, Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from curlrun.devices import get_autocast_dtype
from curlrun.errors import CurlrunError, Hint
from curlrun.objectives.base import Objective

WORDS_PER_BLOCK = {"skipgram": 64, "cbow": 32}  # longer blocks cost more, and reduce the variance of the noise
REPORTED_BLOCK_COUNT = 32  # the value of CBOW's loss is estimated on this many blocks; its gradient uses all
LikelihoodSums = tuple[Tensor, Tensor]  # the total log-likelihood, and the number of pairs that it covers


class RowSGD(torch.optim.Optimizer):
    """SGD on an uncoalesced sparse gradient.

    A batch's updates to one row all start from the same point, so a frequent word's would overshoot. At the peak of
    the schedule, a row's rates over all its loss terms therefore sum to at most `MAX_TOTAL_RATE`.
    """

    MAX_TOTAL_RATE = 3.6  # at twice this, word2vec can diverge

    def __init__(self, tables: list[Tensor], lr: float, terms_per_word: int) -> None:
        super().__init__(tables, {"lr": lr, "max_update_count": self.MAX_TOTAL_RATE / terms_per_word / lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        [group] = self.param_groups
        for table in group["params"]:
            # torch.sparse documents `_indices` and `_values` as the accessors of an uncoalesced tensor.
            # Coalescing would discard how often each row occurs, which the rates depend on.
            rows = table.grad._indices()[0]
            update_counts = table.new_zeros(len(table)).index_add_(0, rows, table.new_ones(len(rows)))[rows]
            rates = group["lr"] * (group["max_update_count"] / update_counts).clamp(max=1)
            table.index_add_(0, rows, table.grad._values().mul_(-rates[:, None]))


class Word2Vec(Objective):
    """A block is consecutive words, so that all its (word, context) scores are one small matrix product.

    A word's noise words come from the whole batch, whose vectors are already gathered. They are weighted so that each
    pair has `negatives` samples of the noise distribution. `samplers.words.Words` describes the target.
    """

    block_size = WORDS_PER_BLOCK["skipgram"] - 1
    draws = "words"
    kinds = ("text",)

    def __init__(
        self,
        dim: int,
        words: int,
        model: Literal["skipgram", "cbow"] = "skipgram",
        window: Annotated[int, Field(ge=1, le=100)] = 5,
        negatives: PositiveInt = 5,
        subsample: NonNegativeFloat = 1e-3,
    ) -> None:
        super().__init__()
        if not words:
            message = "word2vec needs encoder=word_vectors, with a non-empty vocabulary."
            raise CurlrunError(message, Hint("If it is empty, lower {}.", "min_count"))
        self.model = model
        self.window = window
        self.negatives = negatives
        self.subsample = subsample
        self.block_size = max(WORDS_PER_BLOCK[model], 4 * window) - 1
        self.output = nn.Embedding.from_pretrained(torch.zeros(words, dim), freeze=False, sparse=True)

    def optimizer(self, encoder: nn.Module, lr: float) -> RowSGD:
        # In skip-gram, a word is in `window + 1` pairs on average. In CBOW, it is a target and part of one mean in all.
        pairs_per_word = 2 if self.model == "cbow" else self.window + 1
        return RowSGD([*encoder.parameters(), self.output.weight], lr, pairs_per_word * (self.negatives + 1))

    def forward(self, z: Tensor, target: Tensor) -> Tensor:
        sum_likelihoods = self._sum_cbow_likelihoods if self.model == "cbow" else self._sum_skipgram_likelihoods
        total, pair_count = sum_likelihoods(z, target)
        # The value of the mean, with the gradient of the sum: as in the original word2vec, the rate is per pair.
        loss = -(total.detach() / pair_count.clamp(min=1) + (total - total.detach()))
        # A diverging run stays finite, at many times the loss of chance. NaN makes the health check stop it.
        return loss.where(loss < 2 * (self.negatives + 1), torch.nan)

    def _sum_skipgram_likelihoods(self, z: Tensor, target: Tensor) -> LikelihoodSums:
        """Each word predicts each word of its block that is within its random radius."""
        word_ids, left, right, noise_weights, radii = target.unbind(2)
        z = z.to(get_autocast_dtype(z.device))
        outputs = self.output(word_ids.long()).to(z.dtype)
        block_length = z.shape[1]
        positions = torch.arange(block_length, dtype=target.dtype, device=z.device)
        offsets = positions - positions[:, None]
        context = _mask_context(offsets, left.minimum(radii), right.minimum(radii)).to(z.dtype)
        context = context * (block_length / (block_length - offsets.abs()))  # compensates for pairs across blocks
        positive_terms = _compute_log_sigmoid(z @ outputs.mT) * context
        pair_counts = context.sum(2)

        sample_counts = _interleave_blocks(pair_counts * (self.negatives / (block_length - 1)))
        weights = sample_counts[..., None] * _interleave_blocks(noise_weights)[:, None]
        weights.diagonal(0, 1, 2).zero_()
        noise_terms = _compute_log_sigmoid(-(_interleave_blocks(z) @ _interleave_blocks(outputs).mT)) * weights
        return positive_terms.sum() + noise_terms.sum(), pair_counts.sum()

    def _sum_cbow_likelihoods(self, z: Tensor, target: Tensor) -> LikelihoodSums:
        """The context's mean predicts the word.

        A context word's weight is its probability of being within a random radius. This has less variance than
        sampling the radius, at the same cost.
        """
        word_ids, left, right, noise_weights, _ = target.unbind(2)
        neighbours = _get_neighbours(*word_ids.shape, self.window, z.device)
        weights = _mask_context(neighbours.offsets, left, right) * neighbours.probabilities
        noise_weights = noise_weights * (self.negatives / (z.shape[1] - 1))
        has_context = _interleave_blocks(left + right > 0)[:REPORTED_BLOCK_COUNT]
        with torch.autocast(z.device.type, enabled=False):  # conversions would cost more than the products save
            means = _ContextMeans.apply(z, weights, neighbours)
            outputs = self.output(_interleave_blocks(word_ids.long()))
            total = _BlockLikelihood.apply(means, outputs, _interleave_blocks(noise_weights), has_context)
        return total, has_context.sum()


class _Neighbours(NamedTuple):
    """The words within the window of each word of a batch. The last axis of each tensor is the offset."""

    offsets: Tensor
    probabilities: Tensor  # of being within a radius that is uniform from 1 to the window
    indices: Tensor  # for each interleaved word, its neighbours' indices in the batch
    interleaved_indices: Tensor  # for each word of the batch, its neighbours' indices among the interleaved words


@cache
def _get_neighbours(block_count: int, block_length: int, window: int, device: torch.device) -> _Neighbours:
    distances = torch.arange(1, window + 1, device=device)
    offsets = torch.cat([-distances.flip(0), distances])
    positions = torch.arange(block_count * block_length, device=device)
    order = _interleave_blocks(positions.view(block_count, block_length)).flatten()
    indices = (positions[:, None] + offsets) % len(positions)  # a neighbour that wraps around is outside the context
    return _Neighbours(offsets.float(), (window + 1 - offsets.abs()) / window, indices[order], order.argsort()[indices])


class _ContextMeans(torch.autograd.Function):
    """The weighted mean of each word's neighbours, in interleaved blocks.

    As in the original word2vec, the mean's gradient reaches the neighbours without the division by the total weight.
    The weights are symmetric, so the backward pass is the same weighted sum as the forward pass.
    """

    @staticmethod
    def forward(ctx: Any, z: Tensor, weights: Tensor, neighbours: _Neighbours) -> Tensor:
        ctx.weights = weights
        ctx.neighbours = neighbours
        return _sum_rows(z, neighbours.indices, _interleave_blocks(F.normalize(weights, p=1, dim=2)))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _sum_rows(grads[0], ctx.neighbours.interleaved_indices, ctx.weights), None, None


class _BlockLikelihood(torch.autograd.Function):
    """Each of `means` predicts the row of `outputs` at its position, and the other rows of its block are noise.

    The value is the log-likelihood of the means under `is_reported`, a mask of the leading blocks. The gradient is that
    of all blocks, and is written out because autograd would take several more passes over the scores.
    """

    @staticmethod
    def forward(ctx: Any, means: Tensor, outputs: Tensor, noise_weights: Tensor, is_reported: Tensor) -> Tensor:
        scores = means @ outputs.mT
        reported_scores = scores[: len(is_reported)]
        terms = _compute_log_sigmoid(-reported_scores) * noise_weights[: len(is_reported), None]
        terms.diagonal(0, 1, 2).copy_(_compute_log_sigmoid(reported_scores.diagonal(0, 1, 2)))
        ctx.save_for_backward(means, outputs, noise_weights, scores.sigmoid_())
        return (terms.sum(2) * is_reported).sum()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        means, outputs, noise_weights, probabilities = ctx.saved_tensors
        d_scores = probabilities * (-grads[0] * noise_weights[:, None])
        d_scores.diagonal(0, 1, 2).copy_(grads[0] * (1 - probabilities.diagonal(0, 1, 2)))
        return d_scores @ outputs, d_scores.mT @ means, None, None


def _mask_context(offsets: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Return which of `offsets` are in the context of each word, which has `left` words before and `right` after."""
    return (offsets >= -left[..., None]) & (offsets <= right[..., None]) & (offsets != 0)


def _sum_rows(blocks: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Return, in the shape of `blocks`, the weighted sums of the word vectors at each row of `indices`."""
    sums = F.embedding_bag(indices, blocks.detach().flatten(0, 1), mode="sum", per_sample_weights=weights.flatten(0, 1))
    return sums.view_as(blocks)


def _interleave_blocks(values: Tensor) -> Tensor:
    """Return `values` regrouped into blocks whose words are far apart in the batch."""
    block_count, words_per_block, *feature_shape = values.shape
    return values.reshape(words_per_block, block_count, *feature_shape).transpose(0, 1).contiguous()


def _compute_log_sigmoid(scores: Tensor) -> Tensor:
    return (scores.float().sigmoid() + 1e-30).log()  # on a CPU, `F.logsigmoid` takes as long as the matrix products
