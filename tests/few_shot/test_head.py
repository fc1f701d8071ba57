import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.kernel_ridge import KernelRidge
from synthetic_data import generate_blobs

from curlrun.few_shot import head
from curlrun.few_shot.head import fit_head, merge_duplicates
from curlrun.few_shot.pseudo_labels import UNCALIBRATED_PRIOR_WEIGHT, assign_pseudo_labels, estimate_class_fractions


def create_training_set(x, y):
    return merge_duplicates(x, y, np.arange(len(y)))


def compute_accuracy(fitted_head, x, y):
    probabilities, _ = fitted_head(torch.from_numpy(x).float())
    return (probabilities.argmax(1).numpy() == y).mean()


@given(st.lists(st.integers(1, 9), min_size=2, max_size=5), st.integers(0, 99))
def test_default_head_matches_class_weighted_kernel_ridge(sizes, seed):
    x, y = generate_blobs(sizes, seed=seed)
    queries, _ = generate_blobs([3] * len(sizes), seed=seed + 1)
    gamma = head.KERNEL_DECAY / np.square(x[:, None] - x).sum(2).mean()
    reference = KernelRidge(head.RIDGE_PENALTIES[0], kernel="rbf", gamma=gamma)
    reference.fit(x, np.eye(len(sizes))[y], np.mean(sizes) / np.array(sizes)[y])
    correction = 1 + head.SHRINKAGE_ITEM_COUNT / np.array(sizes)
    min_squared_distances = np.square(queries[:, None] - x).sum(2).min(1)

    fitted_head = fit_head(create_training_set(x, y), 100, should_select=False).head
    fitted_head.linear_range = None
    scores, similarities = fitted_head.compute_scores(torch.from_numpy(queries).float())

    actual = (scores - fitted_head.intercepts).numpy() * head.TYPICAL_RIDGE_DEVIATION / np.sqrt(len(sizes))
    assert actual == pytest.approx(reference.predict(queries) * correction / correction.mean(), abs=4e-3)
    assert similarities.numpy() == pytest.approx(np.exp(-gamma * min_squared_distances), abs=1e-4)


def test_fit_head_keeps_accuracy_with_sampled_centres():
    x, y = generate_blobs([400, 400, 3], 8)
    test_set = generate_blobs([300] * 3, 8, seed=1)
    exact_accuracy = compute_accuracy(fit_head(create_training_set(x, y), 1000).head, *test_set)
    sampled_head = fit_head(create_training_set(x, y), 60).head
    assert len(sampled_head.centres) == 60
    assert compute_accuracy(sampled_head, *test_set) > exact_accuracy - 0.03


def test_fit_head_learns_nonlinear_boundary():
    x = np.random.default_rng(0).normal(size=(1200, 2))
    y = (x.prod(1) > 0).astype(int)
    assert compute_accuracy(fit_head(create_training_set(x[:200], y[:200]), 128).head, x[200:], y[200:]) > 0.9


def test_fit_head_weights_duplicates_by_frequency():
    x = np.repeat([[0.0, 0], [0, 0], [3, 3], [3, 3]], [9, 1, 1, 9], axis=0)
    y = np.repeat([0, 1, 0, 1], [9, 1, 1, 9])
    fitted_head = fit_head(merge_duplicates(x, y, np.repeat([0, 1], 10)), 128).head
    assert compute_accuracy(fitted_head, x, y) == 0.9


def test_pseudo_labels_are_accurate_and_excluded_from_similarity():
    x, y = generate_blobs([2] * 5, 16)
    unlabelled, true_labels = generate_blobs([60] * 5, 16, seed=1)
    data = create_training_set(x, y)
    rows, pseudo_labels = assign_pseudo_labels(data, unlabelled.astype(np.float32), 1000, should_select=True)
    assert len(rows) > 50
    assert (pseudo_labels == true_labels[rows]).mean() > 0.95
    fitted_head = fit_head(data.add_pseudo_labels(unlabelled[rows], pseudo_labels), 1000).head
    assert fitted_head(torch.from_numpy(x).float())[1].min() > 0.99
    assert fitted_head(torch.from_numpy(unlabelled[rows]).float())[1].max() < 0.9


def test_prior_prevents_collapse_of_class_fractions_without_calibration():
    x = np.random.default_rng(0).normal(size=1000) + np.repeat([-1, 1], 500)
    probabilities = 1 / (1 + np.exp(np.outer(0.2 * (x - 1), [1, -1])))  # underconfident, and biased to class 0
    assert estimate_class_fractions(probabilities).min() < 0.05
    assert estimate_class_fractions(probabilities, UNCALIBRATED_PRIOR_WEIGHT).min() > 0.35


def test_estimate_class_fractions_recovers_uneven_mix():
    x = np.random.default_rng(0).normal(size=5000) + np.repeat([-1, 1], [4500, 500])
    probabilities = 1 / (1 + np.exp(np.outer(x, [2, -2])))
    assert estimate_class_fractions(probabilities) == pytest.approx([0.9, 0.1], abs=0.02)
