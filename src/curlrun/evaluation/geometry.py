"""How embeddings are distributed in their space, measured without labels."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from curlrun.arrays import compute_class_means
from curlrun.groups import Groups

MAX_SAMPLE_SIZE = 2048  # rows for the effective rank and the uniformity
GEOMETRY_METRICS = ("effective rank", "alignment", "uniformity")


def compute_geometry(x: Tensor, groups: Groups) -> dict[str, float]:
    """Return `GEOMETRY_METRICS` for 2 or more rows `x`. Alignment is omitted if no group has 2 rows."""
    rng = np.random.default_rng(0)
    sample = x[rng.permutation(len(x))[:MAX_SAMPLE_SIZE].tolist()]
    metrics = {"effective rank": compute_effective_rank(sample)}
    if (groups.sizes > 1).any():
        metrics["alignment"] = compute_alignment(x, groups)
    return metrics | {"uniformity": compute_uniformity(sample)}


def compute_effective_rank(x: Tensor) -> float:
    """Return exp of the entropy of the singular values, normalised to sum 1 (Roy and Vetterli 2007).

    It is 1 for collapsed embeddings, and near dim for isotropic noise with many more rows than dimensions.
    """
    x = x.double()
    gram = x.T @ x if len(x) > x.shape[1] else x @ x.T
    singular_values = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    return math.exp(torch.special.entr(F.normalize(singular_values, p=1, dim=0)).sum())


def compute_alignment(x: Tensor, groups: Groups) -> float:
    """Return the mean squared distance from a row to another of its group, at unit norm (Wang and Isola 2020).

    It is 0 if each group is one point, and 2 for isotropic noise. Groups of one row are ignored.
    """
    groups = groups.select_groups(groups.sizes > 1)
    unit_rows = F.normalize(x)
    sizes = torch.from_numpy(groups.sizes)
    mean_squared_norms = compute_class_means(torch.linalg.vector_norm(unit_rows, dim=1, keepdim=True).square(), groups)
    variances = (mean_squared_norms[:, 0] - compute_class_means(unit_rows, groups).square().sum(1)).clamp(min=0)
    mean_pair_distances = 2 * variances * sizes / (sizes - 1)
    return float((mean_pair_distances * sizes).sum() / sizes.sum())


def compute_uniformity(x: Tensor) -> float:
    """Return ln of the mean of exp(−2‖u − v‖²) over distinct rows u and v, at unit norm (Wang and Isola 2020).

    It is 0 for collapsed embeddings, and near −4 + 8 / dim for isotropic noise.
    """
    unit_rows = F.normalize(x)
    kernel = torch.cdist(unit_rows, unit_rows).square_().mul_(-2).exp_().fill_diagonal_(0)
    return math.log(kernel.sum() / (len(x) * (len(x) - 1)))
