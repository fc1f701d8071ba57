import numpy as np
import pytest
import torch
from synthetic_data import generate_blobs

from curlrun.evaluation import full_task
from curlrun.evaluation.table import evaluate


def test_sparse_gradient_is_unbiased():
    torch.manual_seed(0)
    weights = torch.randn(200, 8) / 2
    x = torch.randn(30, 8)
    labels = torch.randint(200, (30,))
    _, expected = full_task._compute_cross_entropy(weights, x, labels)
    rng = np.random.default_rng(0)
    estimates = torch.stack([full_task._estimate_sparse_gradient(weights, x, labels, rng) for _ in range(400)])
    single_error = (estimates[0] - expected).norm()
    assert 0 < single_error < 0.3 * expected.norm()
    assert (estimates.mean(0) - expected).norm() < single_error / 8  # the expected factor is √400


def test_sparse_gradient_reaches_the_accuracy_of_the_exact_solution(monkeypatch):
    data = *generate_blobs([40] * 100, 12, 1.2), *generate_blobs([30] * 100, 12, 1.2, seed=1)
    expected = evaluate(*data, ways=(), draws=2)["top-1"]["tr"]
    monkeypatch.setattr(full_task, "MAX_EXACT_OPERATION_COUNT", 0)
    monkeypatch.setattr(full_task, "MIN_SPARSE_CLASS_COUNT", 0)
    monkeypatch.setattr(full_task, "select_fastest_dtype", lambda _: torch.float32)
    monkeypatch.delattr(full_task, "_compute_cross_entropy")
    assert evaluate(*data, ways=(), draws=2)["top-1"]["tr"] == pytest.approx(expected, abs=1)
