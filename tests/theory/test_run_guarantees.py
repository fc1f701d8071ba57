"""The guarantees and bounds that a run stores, prints and plots."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
import synthetic_data

import curlrun
from curlrun.reporting.run_plots import iter_run_plots, plot_probe_losses
from curlrun.reporting.run_tables import build_run_tables
from curlrun.reporting.terminal import print_run_summary

COLLISION_BOUND_LABEL = "bound L≠ + 2τ/(1 − τ)·s(f)"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """A run on 5 Gaussian classes that are far apart."""
    directory = tmp_path_factory.mktemp("guarantees")
    y = np.arange(2000) % 5
    np.savez(directory / "data.npz", x=10 * np.eye(5)[y] + np.random.default_rng(0).normal(size=(2000, 5)), group=y)
    overrides = ["+experiment=vectors", f"dataset.path={directory / 'data.npz'}", "eval.theory=true", "eval.probes=2"]
    return curlrun.run(*overrides, *synthetic_data.QUICK_OVERRIDES, *overrides[2:], folder=directory / "run")


def find_table(results, title):
    [table] = [table for table in build_run_tables(results) if title in table.title]
    return table


def test_distinct_group_table_repeats_measured_accuracy(results):
    results = copy.deepcopy(results)
    results["metrics"]["avg-5"]["mu-5-unseen"] = 99.5
    *_, measured, guaranteed = find_table(results, "on distinct groups").rows[-1]
    assert measured.value == 99.5
    assert 70 < guaranteed.value < 99.5


def test_distinct_group_table_ignores_accuracy_on_other_labels(results):
    results = copy.deepcopy(results)
    results["metrics"]["avg-5"]["mu-5-unseen"] = 20.0
    results["theory"]["on_task"] = False
    assert find_table(results, "on distinct groups").rows[-1][-2].value > 99


def test_run_summary_prints_guarantee_beside_measurement(results, caplog):
    with caplog.at_level("INFO", "curlrun"):
        print_run_summary(results, Path("run"))
    guaranteed = results["theory"]["distinct_groups"]["new_items"]["ways"]["avg-5"]["guaranteed"]
    assert f"5 groups {guaranteed:.1f} ({results['metrics']['avg-5']['mu-5-unseen']:.1f})" in caplog.text


def test_block_match_rate_is_not_shown_as_accuracy(results):
    assert results["theory"]["few_shot"]["new_items"]["ways"]["5-way"]["estimate"] < 80
    assert "Estimate" not in find_table(results, "drawn with replacement").header
    assert not [series for plot in iter_run_plots(results) for series in plot.series if "estimate" in series.label]


@pytest.mark.parametrize("file_name", ["run.log", "run.html"])
def test_run_output_does_not_claim_absence_of_labels(results, file_name):
    assert not re.search("from no label|without labels", Path(results["folder"], file_name).read_text(), re.IGNORECASE)


def test_loss_plot_bounds_follow_from_its_losses(results):
    series = {series.label: np.array(series.y) for series in plot_probe_losses(results).series}
    points = results["curves"]["probes"]
    tau, l_neq, deviation = (np.array([point[key] for point in points]) for key in ("tau", "l_neq", "s"))
    assert series["bound (L_un − τ)/(1 − τ)"] == pytest.approx((series["L_un, held out"] - tau) / (1 - tau))
    assert series[COLLISION_BOUND_LABEL] == pytest.approx(l_neq + 2 * tau / (1 - tau) * deviation)


def test_run_log_has_collision_bound(results):
    pattern = rf"{re.escape(COLLISION_BOUND_LABEL)} +{results['theory']['bound_collisions']:.3g}"
    assert re.search(pattern, Path(results["folder"], "run.log").read_text())


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
@pytest.mark.parametrize("block_size", [1, 3])
def test_collision_bound_exceeds_simple_bound_for_uneven_classes(loss, block_size):
    certificate = curlrun.certify(*synthetic_data.generate_blobs([4, 6, 9]), loss, block_size, ways=[])
    tau = certificate["tau"]
    expected = certificate["l_neq"] + 2 * tau / (1 - tau) * certificate["s"]
    assert certificate["bound_collisions"] == pytest.approx(expected)
    assert certificate["l_sup_mu"] <= certificate["bound"] <= certificate["bound_collisions"]
