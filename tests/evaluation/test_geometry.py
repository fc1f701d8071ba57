import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from curlrun.evaluation.geometry import GEOMETRY_METRICS, compute_geometry
from curlrun.groups import Groups


def sample_noise(row_count, dim):
    return torch.randn(row_count, dim, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dim", [3, 20])
def test_geometry_matches_definitions(dim):
    x = sample_noise(10, dim) + 1
    group_ids = np.array([0, 1, 0, 1, 1, 2, 3, 3, 3, 3])
    distances = torch.cdist(F.normalize(x), F.normalize(x)).square().numpy()
    pairs = list(itertools.permutations(range(10), 2))
    positive_distances = [
        [distances[i, j] for k, j in pairs if k == i and group_ids[j] == group_ids[i]] for i in range(10)
    ]
    weights = np.linalg.svdvals(x.numpy()) / np.linalg.svdvals(x.numpy()).sum()
    expected = {
        "effective rank": np.exp(-weights @ np.log(weights)),
        "alignment": np.mean([np.mean(row) for row in positive_distances if row]),
        "uniformity": np.log(np.mean([np.exp(-2 * distances[pair]) for pair in pairs])),
    }
    assert compute_geometry(x, Groups.from_group_ids(group_ids)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("group_size", [2, 100])
def test_geometry_of_noise_is_chance(group_size):
    metrics = compute_geometry(sample_noise(3000, 32), Groups.from_group_ids(np.arange(3000) // group_size))
    assert metrics == pytest.approx({"effective rank": 32, "alignment": 2, "uniformity": -4 + 8 / 32}, rel=0.015)


@pytest.mark.parametrize("value", [0.0, 3.0])
def test_geometry_of_constant_embeddings_shows_collapse(value):
    metrics = compute_geometry(torch.full((40, 8), value), Groups.from_group_ids(np.arange(40) // 4))
    assert metrics == pytest.approx({"effective rank": 1, "alignment": 0, "uniformity": 0}, abs=1e-4)


def test_alignment_is_omitted_without_positive_pairs():
    assert "alignment" not in compute_geometry(sample_noise(5, 3), Groups.from_group_ids(np.arange(5)))


def test_run_reports_geometry(run):
    assert tuple(run("eval.trained=false")["scores"]) == GEOMETRY_METRICS
