"""Tr for top-r: one logistic regression over all classes."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from curlrun.arrays import compute_class_means
from curlrun.devices import select_fastest_dtype
from curlrun.evaluation.scoring import get_chunk_row_count
from curlrun.evaluation.solver import Preconditioner, Whitening, run_lbfgs
from curlrun.groups import Groups
from curlrun.matmul import compute_inner_products

MAX_EXACT_OPERATION_COUNT = 1e9  # rows × classes × dim; a larger problem is solved with minibatches
MINIBATCH_OPERATION_BUDGET = 3e11  # epochs × rows × classes × dim
EPOCH_COUNT_RANGE = (4, 20)
MIN_STEP_COUNT = 400
MAX_BATCH_SIZE = 4096
LEARNING_RATE = 0.01
TOLERANCE = 5e-5
MIN_CHUNK_ROW_COUNT = 1024
MIN_SPARSE_CLASS_COUNT = 1000  # from here, a sparse gradient is faster than a dense one in float32 on a CPU
MIN_EXACT_PROBABILITY = 1 / 32


def fit_classifier(
    x: Tensor, y: np.ndarray, classes: Groups, whitening: Whitening, l2: float, seed: int
) -> tuple[Preconditioner, Tensor]:
    """Return a preconditioner, and a row of weights for each class that applies to its output."""
    l2 *= 2 if len(classes) == 2 else 1  # as in `TaskClassifiers`
    preconditioner = Preconditioner(whitening, 0.25 * len(x) / len(classes), l2)
    feature_count = x.shape[1] + 1
    x = preconditioner(x)
    labels = torch.as_tensor(y, device=x.device)
    initial_weights = _initialize_weights(x, labels, classes)
    if len(x) * feature_count * len(classes) > MAX_EXACT_OPERATION_COUNT:
        return preconditioner, _run_adam(initial_weights, x, labels, preconditioner.penalty, feature_count, seed)

    def compute_objective(flat_weights: Tensor) -> tuple[Tensor, Tensor]:
        weights = flat_weights.view_as(initial_weights)
        loss, gradient = _compute_cross_entropy(weights, x, labels)
        penalty_gradient = preconditioner.penalty * weights
        return (loss + (penalty_gradient * weights).sum() / 2)[None], (gradient + penalty_gradient).view(1, -1)

    return preconditioner, run_lbfgs(compute_objective, initial_weights.view(1, -1), TOLERANCE).view_as(initial_weights)


def _compute_cross_entropy(weights: Tensor, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the summed loss and its gradient. The matrix products use the dtype of `x`."""
    loss = weights.new_zeros(())
    gradient = torch.zeros_like(weights)
    weights = weights.to(x.dtype)
    chunk_size = max(get_chunk_row_count(len(weights), x.device), MIN_CHUNK_ROW_COUNT)
    for chunk, chunk_labels in zip(x.split(chunk_size), labels.split(chunk_size), strict=True):
        residual = compute_inner_products(chunk, weights).softmax(1).clamp_(min=1e-20)  # denormals are slow
        true_class = torch.arange(len(chunk), device=x.device), chunk_labels
        loss -= residual[true_class].float().log().sum()
        residual[true_class] -= 1
        gradient += residual.T @ chunk
    return loss, gradient


def _estimate_sparse_gradient(weights: Tensor, x: Tensor, labels: Tensor, rng: np.random.Generator) -> Tensor:
    """Return an unbiased estimate of the gradient of `_compute_cross_entropy`, without its second dense product.

    A probability p below τ = `MIN_EXACT_PROBABILITY` is rounded to τ with probability p/τ, and otherwise to 0. A row
    then has at most 1/τ terms on average, and adds a variance of at most τ to that of its label.
    """
    gradient = torch.zeros_like(weights).index_add_(0, labels, x, alpha=-1)
    for chunk in x.split(MIN_CHUNK_ROW_COUNT):
        probabilities = compute_inner_products(chunk, weights).softmax(1).numpy()
        thresholds = MIN_EXACT_PROBABILITY * rng.random((len(chunk), 1), np.float32)
        entries = np.flatnonzero(probabilities > thresholds)
        terms = Groups.from_group_ids(entries % len(weights), entries, len(weights))
        rows = torch.from_numpy(terms.index // len(weights))
        values = torch.from_numpy(probabilities.take(terms.index)).clamp_(min=MIN_EXACT_PROBABILITY)
        gradient += F.embedding_bag(rows, chunk, torch.from_numpy(terms.starts), mode="sum", per_sample_weights=values)
    return gradient


def _initialize_weights(x: Tensor, labels: Tensor, classes: Groups) -> Tensor:
    """Return the nearest-mean classifier, at the scale that minimises the loss on a sample of rows."""
    weights = compute_class_means(x, classes)
    weights[:, -1] = -weights[:, :-1].square().sum(1) / (2 * x[0, -1])
    weights -= weights.mean(0)
    sample = slice(None, None, 1 + len(x) * len(weights) // 2**21)
    logits = x[sample] @ weights.T
    scales = 2.0 ** torch.arange(-6, 5, device=x.device) / logits.std().clamp(min=1e-12)
    losses = torch.stack([F.cross_entropy(logits * scale, labels[sample]) for scale in scales])
    return weights * scales[losses.argmin()]


def _run_adam(weights: Tensor, x: Tensor, labels: Tensor, penalty: Tensor, feature_count: int, seed: int) -> Tensor:
    """Minimise with a linearly decaying learning rate. docs/evaluation.md gives the distance from the optimum.

    `feature_count` is the number of columns of `x` that are not padding.
    """
    rng = np.random.default_rng(seed)
    low_precision_x = x.to(select_fastest_dtype(x.device))
    is_sparse = x.is_cpu and low_precision_x.dtype == torch.float32 and len(weights) >= MIN_SPARSE_CLASS_COUNT
    operation_count = len(x) * feature_count * len(weights)
    epoch_count = int(np.clip(MINIBATCH_OPERATION_BUDGET // operation_count, *EPOCH_COUNT_RANGE))
    batch_count = math.ceil(len(x) / min(MAX_BATCH_SIZE, max(256, len(x) * epoch_count // MIN_STEP_COUNT)))
    batches = [
        torch.from_numpy(rows)
        for _ in range(epoch_count)
        for rows in np.array_split(rng.permutation(len(x)), batch_count)
    ]
    mean_square = float(x[:: 1 + len(x) // 10_000].square().sum(1).mean()) / feature_count
    peak_rate = LEARNING_RATE / math.sqrt(mean_square)
    optimizer = torch.optim.Adam([weights], peak_rate, fused=True)
    for step, rows in enumerate(batches):
        optimizer.param_groups[0]["lr"] = peak_rate * min((step + 1) / 10, 1 - step / len(batches))
        if is_sparse:
            gradient = _estimate_sparse_gradient(weights, x[rows], labels[rows], rng)
        else:
            _, gradient = _compute_cross_entropy(weights, low_precision_x[rows], labels[rows])
        weights.grad = gradient.addcmul_(weights, penalty, value=len(rows) / len(x))
        optimizer.step()
    return weights
