"""The guarantee on distinct groups, against simulated tasks and the accuracy table."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from curlrun import CurlrunError, certify_distinct_groups, evaluate
from curlrun.groups import Groups
from curlrun.theory.distinct_groups import compute_overlapping_bound, sample_balanced_blocks
from scripts.guarantee_coverage import SCENARIOS, WAYS, simulate_accuracy, simulate_trial


def generate_one_hot_embeddings(group_sizes, std=0.0):
    y = np.repeat(np.arange(len(group_sizes)), group_sizes)
    return np.eye(len(group_sizes))[y] + std * np.random.default_rng(0).normal(size=(len(y), len(group_sizes))), y


@pytest.mark.parametrize("name", ["heavy tails", "rare outliers", "new groups, heavy tails"])
def test_distinct_group_bound_holds_in_simulation(name):
    bounds = np.array([simulate_trial(SCENARIOS[name], seed) for seed in range(10)])
    accuracies = [simulate_accuracy(SCENARIOS[name], way_count, chunk_count=1) for way_count in WAYS]
    assert (bounds <= accuracies).all()
    assert (bounds.mean(0) > 100 / np.array(WAYS)).all()


def test_distinct_group_bound_is_vacuous_for_noise():
    bounds = np.array([simulate_trial(SCENARIOS["noise, heavy tails"], seed) for seed in range(5)])
    assert (bounds <= 100 / np.array(WAYS)).all()


def test_distinct_group_bound_is_vacuous_for_constant_embeddings():
    guarantee = certify_distinct_groups(np.ones((600, 3)), np.arange(600) % 6, [5])["ways"]["avg-5"]
    assert guarantee["measured"] == pytest.approx(20)
    assert guarantee["vacuous"]


@pytest.mark.parametrize(("mean", "variable_count"), [(0.5, 100), (0.9, 30)])
def test_overlapping_bound_has_nominal_coverage_for_repeated_scores(mean, variable_count):
    """Finner's inequality is an equality if the scores that depend on one variable are identical."""
    samples = np.repeat(np.random.default_rng(0).random((400, variable_count)) < mean, 20, 1).astype(float)
    bounds = np.array([compute_overlapping_bound(scores, 20, 20, 0.25, 0.05) for scores in samples])
    assert np.mean(bounds <= mean) >= 0.95
    assert bounds.mean() > mean - 0.2


def test_distinct_group_measurement_matches_accuracy_table_for_uneven_groups():
    x, y = generate_one_hot_embeddings([20, 30, 50, 100, 200, 40])
    x += np.random.default_rng(1).normal(size=x.shape) * np.where(y < 2, 1.0, 0.3)[:, None]
    table = evaluate(x, y, x, y, ways=(2, 5), trained=False, draws=300)
    for task, guarantee in certify_distinct_groups(x, y, (2, 5))["ways"].items():
        assert guarantee["measured"] == pytest.approx(table[task]["mu-5-unseen"], abs=1)


def test_perfect_encoder_measures_100_on_five_groups():
    guarantees = certify_distinct_groups(*generate_one_hot_embeddings([400] * 5))["ways"]
    assert list(guarantees) == ["avg-2", "avg-5"]
    assert guarantees["avg-5"]["measured"] == 100
    assert 93 < guarantees["avg-5"]["guaranteed"] < 100


@pytest.mark.parametrize(("new_groups", "disjoint_task_count"), [(False, 30), (True, 5)])
def test_effective_task_count_is_near_disjoint_task_count(new_groups, disjoint_task_count):
    x, y = generate_one_hot_embeddings([36] * 9 + [500])
    guarantee = certify_distinct_groups(x, y, [2], new_groups=new_groups)["ways"]["avg-2"]
    assert 0.85 * disjoint_task_count < guarantee["effective_tasks"] <= disjoint_task_count


def test_distinct_group_bound_decreases_with_confidence():
    x, y = generate_one_hot_embeddings([12] * 6, std=0.2)
    bounds = [certify_distinct_groups(x, y, [2], confidence=level)["ways"]["avg-2"] for level in (0.8, 0.99)]
    assert bounds[0]["guaranteed"] > bounds[1]["guaranteed"]


def test_distinct_group_certificate_counts_small_groups_and_is_json():
    x, y = generate_one_hot_embeddings([4, 3, 9, 1, 8])
    certificate = certify_distinct_groups(torch.from_numpy(x).float(), y.astype(str), np.array([3, 4]), np.int64(3))
    certificate = json.loads(json.dumps(certificate))
    assert (certificate["groups"], certificate["groups_left_out"]) == (3, 2)
    assert list(certificate["ways"]) == ["avg-3"]


@given(st.lists(st.integers(1, 5), min_size=1, max_size=6), st.integers(2, 4), st.integers(0, 3), st.integers(0, 99))
def test_balanced_blocks_have_distinct_items_of_their_group(block_counts, items_per_block, remainder, seed):
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.repeat(np.arange(len(block_counts)), np.array(block_counts) * items_per_block + remainder))
    group_indices = rng.integers(len(block_counts), size=12)
    blocks = sample_balanced_blocks(Groups.from_group_ids(y), group_indices, items_per_block, rng)
    assert blocks.min() >= 0
    assert (y[blocks] == group_indices[:, None]).all()
    assert all(len(set(block)) == items_per_block for block in blocks)
    permutation_counts = np.ceil(np.bincount(group_indices, minlength=len(block_counts)) / block_counts)
    assert (np.bincount(blocks.ravel(), minlength=len(y)) <= permutation_counts[y]).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.full((20, 4), np.nan)}, "NaN"),
        ({"y": [0, 1]}, "one label for each of the 20 rows"),
        ({"shots": 10}, "at least 2 groups of more than shots=10 rows; got 0"),
        ({"shots": 0}, "shots must be an integer of at least 1"),
        ({"ways": 5}, "ways=5 must be a list"),
        ({"ways": [5000]}, "limit"),
        ({"confidence": 95}, "between 0 and 1"),
    ],
)
def test_certify_distinct_groups_rejects_invalid_input(arguments, message):
    with pytest.raises(CurlrunError, match=message):
        certify_distinct_groups(**{"x": np.ones((20, 4)), "y": np.arange(20) % 2} | arguments)
