"""The head of a fitted classifier: a linear function of an embedding and of its Gaussian kernel values."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curlrun.matmul import compute_inner_products

SCORE_FLOOR = 0.02  # lower scores carry little information
CHUNK_ROW_COUNT = 4096


class KernelHead(nn.Module):
    """Maps embeddings to class probabilities, and to the kernel value of the nearest labelled centre.

    Args:
        centres: Embeddings of shape (centre_count, dim).
        weights: Of shape (centre_count, class_count).
        labelled_mask: 1 for each centre that the user labelled, and 0 for each that has a pseudo-label.
        gamma: The kernel is exp(−gamma · squared distance).
        logit_scale: The inverse temperature of the softmax.
        linear_weights: Of shape (dim, class_count).
        intercepts: Of shape (class_count,). A head without `linear_weights` and `intercepts` estimates probabilities
            by its kernel term, so its scores are the logarithms of that term.
        linear_range: If given, the centred scores s become linear_range · asinh(s / linear_range). With many classes
            the highest scores have a long tail, which no single temperature calibrates.
    """

    linear_weights: Tensor | None
    intercepts: Tensor
    linear_range: Tensor | None

    def __init__(
        self,
        centres: Tensor,
        weights: Tensor,
        labelled_mask: Tensor,
        gamma: Tensor,
        logit_scale: Tensor,
        linear_weights: Tensor | None = None,
        intercepts: Tensor | None = None,
        linear_range: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.centres = nn.Buffer(centres)
        self.weights = nn.Buffer(weights)
        self.labelled_mask = nn.Buffer(labelled_mask)
        self.gamma = nn.Buffer(gamma)
        self.logit_scale = nn.Buffer(logit_scale)
        self.register_buffer("linear_weights", linear_weights)
        self.register_buffer("intercepts", intercepts)
        self.register_buffer("linear_range", linear_range)

    def compute_scores(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Return the uncalibrated logits and the similarities."""
        kernel = compute_kernel(embeddings, self.centres, self.gamma)
        similarities = (kernel * self.labelled_mask).amax(1)
        scores = kernel @ self.weights
        if self.linear_weights is None:
            return (SCORE_FLOOR * (1 + F.softplus(scores / SCORE_FLOOR))).log(), similarities
        scores = scores + embeddings @ self.linear_weights + self.intercepts
        if self.linear_range is not None:
            scores = self.linear_range * ((scores - scores.mean(1, keepdim=True)) / self.linear_range).asinh()
        return scores, similarities

    def forward(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        scores, similarities = self.compute_scores(embeddings)
        return (self.logit_scale * scores).softmax(1), similarities


def compute_kernel(embeddings: Tensor, centres: Tensor, gamma: Tensor | float) -> Tensor:
    """Return the Gaussian kernel matrix, of shape (embedding_count, centre_count)."""
    squared_distances = (
        embeddings.square().sum(1, keepdim=True)
        - 2 * compute_inner_products(embeddings, centres)
        + centres.square().sum(1)
    )
    return (-gamma * F.relu(squared_distances)).exp()


def apply_in_chunks(function: Callable[[Tensor], tuple[Tensor, Tensor]], embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """Return `function(embeddings)`, with a kernel matrix of at most `CHUNK_ROW_COUNT` rows in memory."""
    with torch.autocast("cpu", enabled=False):
        outputs, similarities = zip(*map(function, embeddings.split(CHUNK_ROW_COUNT)), strict=True)
    return torch.cat(outputs), torch.cat(similarities)
