"""The solver of Tr: a preconditioner, and L-BFGS on a batch of independent convex problems.

Tr minimises Σ cross-entropy + l2 · ‖W‖² / 2, with an unpenalised bias, on embeddings that are centred and divided by
their root mean square norm. That is scikit-learn's LogisticRegression(alpha=l2). Rescaling the principal axes, and the
penalty with them, changes only the number of iterations.
"""

from collections import deque
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vecdot

from curlrun.arrays import iter_slices
from curlrun.matmul import COLUMN_MULTIPLE, compute_inner_products

CHUNK_ROW_COUNT = 2048
MAX_EVALUATION_COUNT = 300
HISTORY_SIZE = 6

type History = deque[tuple[Tensor, Tensor, Tensor]]  # step, change of the gradient, inverse curvature


class Whitening:
    """The mean and the principal axes of `x`, with the total variance scaled to 1."""

    def __init__(self, x: Tensor) -> None:
        chunks = x.split(CHUNK_ROW_COUNT)
        self.mean = (torch.stack([chunk.sum(0, dtype=torch.float64) for chunk in chunks]).sum(0) / len(x)).to(x.dtype)
        covariance = x.new_zeros(x.shape[1], x.shape[1])
        for chunk in chunks:
            centered = chunk - self.mean
            covariance.addmm_(centered.T, centered, alpha=1 / len(x))
        variances, axes = torch.linalg.eigh(covariance.double())
        total_variance = variances.sum().clamp(min=1e-30)
        self.variances = (variances / total_variance).clamp(min=0)
        self.axes = axes / total_variance.sqrt()


class Preconditioner:
    """Maps embeddings to the solver's coordinates, the last of which is the bias feature.

    Zeros before the bias feature pad the coordinates to a multiple of `COLUMN_MULTIPLE`, at which products are fastest.
    `curvature` approximates the loss's second derivative along an axis of variance 1.
    """

    def __init__(self, whitening: Whitening, curvature: float, l2: float) -> None:
        scales = (curvature * whitening.variances + l2).rsqrt()
        extra_count = COLUMN_MULTIPLE - len(scales) % COLUMN_MULTIPLE
        self.mean = whitening.mean
        self.matrix = F.pad(whitening.axes * scales, (0, extra_count)).T.to(self.mean.dtype).contiguous()
        self.bias_feature = curvature**-0.5
        self.penalty = F.pad(l2 * scales.square(), (0, extra_count)).float()

    def __call__(self, x: Tensor) -> Tensor:
        output = x.new_empty(len(x), len(self.penalty), dtype=torch.float32)
        for chunk in iter_slices(len(x), CHUNK_ROW_COUNT):
            output[chunk] = compute_inner_products(x[chunk] - self.mean, self.matrix)
        output[:, -1] = self.bias_feature
        return output


def run_lbfgs(objective: Callable[[Tensor], tuple[Tensor, Tensor]], weights: Tensor, tolerance: float) -> Tensor:
    """Minimise `objective`, which maps `weights` of shape (problems, parameters) to each problem's loss and gradient.

    One evaluation serves all problems: a problem whose step fails the Armijo condition retries with a shorter step.
    Iteration stops when the predicted relative decrease is below `tolerance` on average, and below 10 times that in
    every problem.
    """
    loss, gradient = objective(weights)
    history: History = deque(maxlen=HISTORY_SIZE)
    scale = torch.ones_like(loss)
    step_size = torch.ones_like(loss)
    for _ in range(MAX_EVALUATION_COUNT):
        direction = _compute_direction(gradient, history, scale)
        slope = vecdot(direction, gradient)
        decrease = (-slope / loss).where(step_size > 1e-6, 0)
        if history and bool((decrease.mean() < tolerance) & (decrease.max() < 10 * tolerance)):
            break
        step = direction.mul_(step_size[:, None])
        new_loss, new_gradient = objective(weights + step)
        is_accepted = new_loss <= loss + 1e-4 * step_size * slope

        change = new_gradient - gradient
        curvature = vecdot(step, change)
        is_usable = is_accepted & (curvature > 1e-12)
        history.append((step, change, torch.where(is_usable, 1 / curvature, 0)))
        scale = torch.where(is_usable, curvature / vecdot(change, change), scale)
        weights = weights.addcmul(step, is_accepted[:, None].to(weights.dtype))
        gradient = new_gradient.where(is_accepted[:, None], gradient)
        loss = new_loss.where(is_accepted, loss)
        step_size = torch.where(is_accepted, 1, step_size / 4)
    return weights


def _compute_direction(gradient: Tensor, history: History, scale: Tensor) -> Tensor:
    """Apply the two-loop recursion."""
    direction = -gradient
    coefficients = []
    for step, change, inverse_curvature in reversed(history):
        coefficients.append(inverse_curvature * vecdot(step, direction))
        direction.addcmul_(change, coefficients[-1][:, None], value=-1)
    direction *= scale[:, None]
    for step, change, inverse_curvature in history:
        direction.addcmul_(step, (coefficients.pop() - inverse_curvature * vecdot(change, direction))[:, None])
    return direction
