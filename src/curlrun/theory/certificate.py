"""The certificate of labelled embeddings: the quantities and bounds of Arora et al. 2019."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch

from curlrun.arrays import select_dtype
from curlrun.errors import CurlrunError
from curlrun.evaluation.inputs import Array, check_count, convert_embeddings
from curlrun.evaluation.labels import Labels, encode_labels
from curlrun.evaluation.small_tasks import TaskClassifiers, sample_tasks
from curlrun.evaluation.solver import Whitening
from curlrun.groups import Groups
from curlrun.losses import Loss, check_loss, compute_margin_losses
from curlrun.theory.guarantees import (
    certify_best_scale,
    compute_collision_bound,
    compute_guarantee,
    compute_multiway_bound,
    sample_multiway_margins,
)
from curlrun.theory.margins import Margins, Population, compute_block_margins, compute_mean_margins
from curlrun.theory.types import Certificate, SubGaussianDiagnostics

WAYS = 5, 10
LINEAR_TASK_COUNT = 200
LINEAR_L2_PENALTY = 0.1
DEVIATION_FACTORS = {"logistic": 1.0202, "hinge": 0.7072}  # c′ in L= − 1 ≤ c′·s(f)


def certify(
    x: Array, y: Labels, loss: Loss = "logistic", block_size: int = 1, *, ways: Sequence[int] = WAYS, seed: int = 0
) -> Certificate:
    """Compute the quantities and guarantees of Arora et al. 2019 for labelled embeddings.

    Args:
        x: Embeddings of shape (item_count, dim), of items that the encoder was not trained on.
        y: The class of each row. A class with 1 row has no similar pair, so it is counted and excluded.
        loss: "logistic" or "hinge".
        block_size: The number of items in a positive or negative block.
        ways: Class counts of tasks to certify besides binary ones. Those above the number of classes are skipped.
        seed: The seed for sampled quantities.

    Returns:
        A dict with the guaranteed binary accuracy in percent under `guaranteed`. docs/theory.md explains every key.

    Example:
        >>> y = np.arange(400) % 4
        >>> x = 3 * np.eye(4)[y] + 0.1 * np.random.default_rng(0).normal(size=(400, 4))
        >>> certificate = certify(x, y)
        >>> certificate["measured"], certificate["guaranteed"] > 90
        (100.0, True)
    """
    check_loss(loss)
    check_count("block_size", block_size, 1)
    for count in ways:
        check_count("Each of ways", count, 2)
    return certify_population(*build_population(x, y), loss, block_size, ways, seed)


def certify_population(
    population: Population, excluded_class_count: int, loss: Loss, block_size: int, ways: Sequence[int], seed: int
) -> Certificate:
    """Return the result of `certify` for validated arguments."""
    tau = population.tau
    ways = [int(count) for count in ways if 2 < count <= len(population.rho)]

    means = compute_mean_margins(population, seed)
    blocks = compute_block_margins(population, block_size, seed)
    pairs = blocks if block_size == 1 else compute_block_margins(population, 1, seed)
    estimates = {
        "l_neq": blocks.different_class.estimate_loss(loss),
        "l_eq": blocks.same_class.estimate_loss(loss),
        "l_sup_mu": means.estimate_loss(loss),
    }
    estimates["l_un"] = blocks.combine_losses(estimates["l_neq"], estimates["l_eq"])
    estimates["bound_pairs"] = pairs.compute_bound(estimates["l_un"] if block_size == 1 else pairs.estimate_l_un(loss))
    error_rate = means.estimate_mean(lambda margins: (1 - margins.sign()) / 2).value
    max_stds = population.compute_max_stds()
    max_norm = float(population.x.norm(dim=1).max())
    intraclass_deviation = population.compute_intraclass_deviation(max_stds)
    slack = {
        "loss above error": estimates["l_sup_mu"].value - error_rate,
        "blocks for class means": estimates["l_neq"].value - estimates["l_sup_mu"].value,
        "collisions": tau * (estimates["l_eq"].value - 1) / (1 - tau),
    }
    multiway_bounds = {
        count: compute_multiway_bound(population, sample_multiway_margins(population, block_size, count, seed), loss)
        for count in ways
    }
    certificate: dict[str, Any] = {
        "loss": loss,
        "block_size": int(block_size),
        "rows": len(population.x),
        "classes": len(population.rho),
        "classes_left_out": excluded_class_count,
        "exact": len(blocks.different_class.values) == len(means.values) == 1,
        "tau": tau,
        **{name: estimate.value for name, estimate in estimates.items()},
        **{f"{name}_ci95": estimate.ci95 for name, estimate in estimates.items()},
        "s": intraclass_deviation,
        "l_eq_bound": 1 + DEVIATION_FACTORS[loss] * intraclass_deviation,
        "bound_collisions": compute_collision_bound(estimates["l_neq"].value, tau, intraclass_deviation),
        **compute_guarantee(blocks.compute_bound(estimates["l_un"]), population),
        "measured": 100 * (1 - error_rate),
        "slack": slack,
        "largest_slack": max(slack, key=slack.__getitem__),
        "ways": {
            f"avg-{count}": compute_guarantee(bound, population, count) for count, bound in multiway_bounds.items()
        },
        "sub_gaussian": _compute_sub_gaussian_diagnostics(float(max_stds.max()), max_norm, means),
    }
    if halves := population.split_halves(np.random.default_rng(seed)):
        certificate["best_scale"] = certify_best_scale(*halves, block_size, ways, seed)
        certificate["l_sup_tr"] = _estimate_linear_loss(*halves, loss, seed)
    return cast(Certificate, certificate)


def build_population(x: Any, y: Any) -> tuple[Population, int]:
    """Validate `x` and `y`. Return their population, and the number of classes excluded for having only 1 row."""
    x = convert_embeddings(x, "x").cpu()
    classes = Groups.from_group_ids(encode_labels(y, "y", len(x))[1])
    usable_classes = classes.select_groups(classes.sizes >= 2)
    if len(usable_classes) < 2:
        raise CurlrunError(f"y must have at least 2 classes of at least 2 rows; got {len(usable_classes)}.")
    return Population(cast_embeddings(x), usable_classes), len(classes) - len(usable_classes)


def cast_embeddings(x: torch.Tensor) -> torch.Tensor:
    """Return `x` in float64 if it is small or its products could leave the range of float32, else in float32."""
    max_magnitude = float(torch.stack(x.aminmax()).abs().max())
    if max_magnitude > 1e60:
        raise CurlrunError(f"x has values up to {max_magnitude:.0e}; losses overflow above 1e+60. Rescale x.")
    return x.to(select_dtype(x.numel()) if 1e-6 < max_magnitude < 1e6 else torch.float64)


def _compute_sub_gaussian_diagnostics(sigma: float, radius: float, mean_margins: Margins) -> SubGaussianDiagnostics:
    """Return the hinge loss at several margins. It is not a guarantee, because the theorem's constants are unknown."""
    margins = {"1": 1, "2": 2, "4": 4, "1+σR": 1 + sigma * radius}
    losses = {name: mean_margins.estimate_loss("hinge", margin**-0.5).value for name, margin in margins.items()}
    return {"sigma": sigma, "radius": radius, "hinge_at_margin": losses}


def _estimate_linear_loss(train: Population, test: Population, loss: Loss, seed: int) -> float:
    """Estimate L_sup by the loss of trained linear classifiers on binary tasks, weighted as in L^μ_sup."""
    tasks = sample_tasks(len(train.rho), 2, LINEAR_TASK_COUNT, np.random.default_rng(seed))
    classifiers = TaskClassifiers(train.x, train.classes, Whitening(train.x), tasks, LINEAR_L2_PENALTY, balanced=False)
    rows, task_indices, margins, _ = classifiers.compute_margins(test.x, test.classes)
    # The other class's ρ. The row's class is already weighted by its number of rows.
    weights = test.rho[tasks].sum(1)[task_indices] - test.rho[test.y[rows]]
    return float(np.average(compute_margin_losses(torch.from_numpy(margins), loss).numpy(), weights=weights))
