import numpy as np
import pytest
import scipy.stats

from curlrun.experiment.run_groups import RunGroup
from curlrun.reporting.comparison_tables import build_difference_table


def create_group(name, values, **keys):
    runs = [
        {
            "config": {"eval": {"shots": 5, "figure": "auto"}, "seed": seed},
            "data": {"benchmark": None},
            "training": {},
            "metrics": {"top-1": {"mu": value}},
        }
        for seed, value in enumerate(values)
    ]
    return RunGroup({"name": name, **keys}, runs, keys)


def simulate_rejection_rate(seed_count, true_gap):
    """Most of a seed's noise is common to both methods, as are its blocks and shots."""
    rng = np.random.default_rng(0)
    findings = []
    for _ in range(4000):
        a, b = 40 + 3 * rng.normal(size=seed_count) + 0.5 * rng.normal(size=(2, seed_count))
        findings.append(build_difference_table([create_group("b", b), create_group("a", a + true_gap)]).rows[0][2])
    return np.mean([finding != "not told apart" for finding in findings])


@pytest.mark.parametrize("seed_count", [2, 3, 10])
def test_difference_table_has_five_percent_false_positive_rate(seed_count):
    assert simulate_rejection_rate(seed_count, 0) == pytest.approx(0.05, abs=0.0099)


def test_difference_table_detects_gap_within_the_variance_over_seeds():
    assert simulate_rejection_rate(3, 3) > 0.9


def test_difference_table_matches_scipy_on_common_seeds():
    a = [41.0, 43.5, 39.0, 50.0]
    b = [40.0, 42.0, 38.5]
    [[*_, cell]] = build_difference_table([create_group("b", b), create_group("a", a)]).rows
    expected = scipy.stats.ttest_rel(a[:3], b).confidence_interval()
    assert (cell.value - cell.error, cell.value + cell.error) == pytest.approx((expected.low, expected.high))
    assert build_difference_table([create_group("b", b[:1]), create_group("a", a)]).rows == []


def test_difference_table_pairs_groups_with_equal_noise():
    groups = [
        create_group("x", [size, size + noise], **{"dataset.noise": noise, "objective.block_size": size})
        for noise in (0, 0.5)
        for size in (1, 2)
    ]
    pairs = [row[:2] for row in build_difference_table(groups).rows]
    assert pairs == [["noise=0 b=2", "noise=0 b=1"], ["noise=0.5 b=2", "noise=0.5 b=1"]]
