"""Concentration inequalities, and their use to turn a bound on a loss into a guaranteed accuracy."""

import math

import numpy as np
import torch
from torch import Tensor

from curlrun.evaluation.scoring import Estimate
from curlrun.losses import LOSSES, Loss, compute_joint_loss, compute_margin_losses
from curlrun.theory.margins import JointMargins, Population, compute_block_margins, sample_joint_margins
from curlrun.theory.types import Guarantee, ScaledGuarantee

LIPSCHITZ_CONSTANTS = {"logistic": 1 / math.log(2), "hinge": 1.0}
SEARCH_ROUND_COUNT = 16
MAX_TUPLE_COUNT = 20_000


def compute_max_loss(max_norm: float, loss: Loss) -> float:
    """Return B, the loss at the lowest margin that embeddings of norm at most `max_norm` can have."""
    return float(compute_margin_losses(torch.tensor(-2 * max_norm**2, dtype=torch.float64), loss))


def compute_bernstein_margin(variance: float, term_count: float, max_term: float, delta: float = 0.05) -> float:
    """Return the empirical Bernstein bound of Maurer and Pontil 2009.

    With probability 1 − `delta`, the expectation of terms in [0, `max_term`] exceeds the mean of `term_count` of them
    by at most this value.
    """
    log_term = math.log(2 / delta)
    return math.sqrt(2 * variance * log_term / term_count) + 7 * max_term * log_term / (3 * (term_count - 1))


def compute_linear_gen_m(
    tuples: Tensor, output_dim: int, max_norm: float, loss: Loss, delta: float = 0.05
) -> dict[str, float]:
    """Return the generalisation bound Gen_M for f = Wx with ‖W‖_F ≤ `max_norm`.

    `tuples` holds M independent (x, x⁺, x⁻), with shape (M, 3, feature_count). The bound holds with probability
    1 − `delta`, provided that no input has a larger norm than these.
    """
    tuple_count = len(tuples)
    input_norms = tuples.double().norm(dim=2)
    radius = max_norm * float(input_norms.max())
    rademacher = max_norm * math.sqrt(output_dim * float(input_norms.square().sum()))
    max_loss = compute_max_loss(radius, loss)
    gen_m = (
        4 * math.sqrt(3) * LIPSCHITZ_CONSTANTS[loss] * radius * rademacher / tuple_count
        + 3 * max_loss * math.sqrt(math.log(2 / (delta / 2)) / (2 * tuple_count))
        + max_loss * math.sqrt(math.log(1 / (delta / 2)) / (2 * tuple_count))
    )
    return {"gen_m": gen_m, "tuples": tuple_count, "rademacher": rademacher, "gen_m_vacuous": gen_m >= 1}


def compute_collision_bound(l_neq: float, tau: float, intraclass_deviation: float) -> float:
    """Return L≠ + 2τ/(1 − τ)·s(f), a bound on the mean classifier's loss that isolates the cost of collisions."""
    return l_neq + 2 * tau / (1 - tau) * intraclass_deviation


def compute_guarantee(bound: Estimate, population: Population, way_count: int = 2) -> Guarantee:
    """Convert `bound` on the loss to a guaranteed accuracy in percent.

    The error rate is at most the loss, so the accuracy on `population` is at least 1 − `bound`. To cover the
    distribution as well, the guarantee subtracts the Monte Carlo interval and a Bernstein margin.
    """
    error_rate = min(max(bound.value + bound.ci95, 0), 1)
    variance = min(error_rate, 0.5) * (1 - min(error_rate, 0.5))
    margin = compute_bernstein_margin(variance, compute_effective_sample_size(population, way_count), 1)
    accuracy = 100 * max(0.0, 1 - error_rate - margin)
    return {
        "bound": bound.value,
        "bound_ci95": bound.ci95,
        "guaranteed": accuracy,
        "vacuous": accuracy <= 100 / way_count,
    }


def compute_effective_sample_size(population: Population, way_count: int) -> float:
    """Return Kish's effective sample size. A task has distinct classes, so rows of rare classes have high weights."""
    prefix_probabilities = compute_distinct_probabilities(population.rho, way_count - 1)
    suffix_probabilities = compute_distinct_probabilities(population.rho[::-1], way_count - 1)[::-1, ::-1]
    binomials = np.array([float(math.comb(way_count - 1, count)) for count in range(way_count)])
    # The probability that a class is the anchor's, and that the task's other classes are distinct.
    weights = population.rho * (binomials @ (prefix_probabilities[:, :-1] * suffix_probabilities[:, 1:]))
    return float(1 / ((weights / weights.sum()) ** 2 / population.classes.sizes).sum())


def compute_distinct_probabilities(rho: np.ndarray, sample_size: int) -> np.ndarray:
    """Return at [n, i] the probability that n classes drawn by `rho` are distinct and all among the first i."""
    probabilities = np.zeros((sample_size + 1, len(rho) + 1))
    probabilities[0] = 1
    for count in range(1, sample_size + 1):
        probabilities[count, 1:] = (count * rho * probabilities[count - 1, :-1]).cumsum()
    return probabilities


def sample_multiway_margins(population: Population, block_size: int, way_count: int, seed: int) -> JointMargins:
    """Sample the margins against `way_count` − 1 negatives, with more tuples for a larger population."""
    tuple_count = min(MAX_TUPLE_COUNT, max(2000, 5 * len(population.x)))
    return sample_joint_margins(population, block_size, way_count - 1, tuple_count, seed)


def compute_multiway_bound(population: Population, margins: JointMargins, loss: Loss, scale: float = 1.0) -> Estimate:
    """Return (L_un − E₀) / P(k + 1 classes are distinct), a bound on the mean classifier's (k + 1)-way loss.

    E₀ is the loss that collisions cause for any encoder. Subtracting it per tuple removes most of the variance.
    """
    counts = margins.collision_counts
    collision_losses = (1 + counts.double()).log2() if loss == "logistic" else counts.clamp(max=1)
    excess = margins.estimate_mean(lambda values: compute_joint_loss(values * scale**2, loss) - collision_losses)
    probability = float(compute_distinct_probabilities(population.rho, margins.values.shape[-1] + 1)[-1, -1])
    return Estimate(max(excess.value, 0) / probability, excess.ci95 / probability)


def list_candidates(margins: Tensor) -> list[tuple[Loss, float]]:
    """Return each loss with each scale of f on a grid that makes the mean absolute margin 1/4 to 256."""
    mean_margin = float(margins.abs().mean())
    scales = [math.sqrt(2 ** (step / 2) / mean_margin) for step in range(-4, 17)] if mean_margin > 0 else [1.0]
    return [(loss, scale) for loss in LOSSES for scale in scales]


def certify_best_scale(
    selection: Population, certification: Population, block_size: int, ways: list[int], seed: int
) -> dict[str, ScaledGuarantee]:
    """Select the loss and the scale c on `selection`, and certify c·f, which classifies as f does, on `certification`.

    The two populations must be disjoint.
    """
    search_margins = compute_block_margins(selection, block_size, seed, 100_000, SEARCH_ROUND_COUNT)
    candidates = list_candidates(search_margins.different_class.values)
    loss, scale = min(candidates, key=lambda candidate: search_margins.estimate_l_un(*candidate).value)
    margins = compute_block_margins(certification, block_size, seed, 1_000_000)
    bound = margins.compute_bound(margins.estimate_l_un(loss, scale))
    guarantees: dict[str, ScaledGuarantee] = {
        "avg-2": {"loss": loss, "scale": scale, **compute_guarantee(bound, certification)}
    }
    for count in (count for count in ways if count <= len(certification.rho)):
        joint = sample_multiway_margins(selection, block_size, count, seed)
        loss, scale = min(candidates, key=lambda candidate: compute_multiway_bound(selection, joint, *candidate).value)
        joint = sample_multiway_margins(certification, block_size, count, seed)
        bound = compute_multiway_bound(certification, joint, loss, scale)
        guarantees[f"avg-{count}"] = {"loss": loss, "scale": scale, **compute_guarantee(bound, certification, count)}
    return guarantees
