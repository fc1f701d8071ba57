"""Selection on validation data, over every run of a grid."""

from pathlib import Path

import pytest
from edited_runs import VALIDATION_SPLIT, write_run
from helpers import call_main, read_results
from synthetic_data import QUICK_OVERRIDES

from curlrun.cli.sweeps import JobResult, summarize_sweep
from curlrun.experiment.comparison import get_primary_metric
from curlrun.experiment.tuning import _is_at_edge
from curlrun.reporting import report, run_report
from curlrun.reporting.caveats import TEST_COMPARISON_NOTE, UNDONE_NOTE
from curlrun.reporting.comparison_plots import iter_comparison_plots
from curlrun.reporting.run_discovery import find_run_groups


@pytest.fixture(autouse=True)
def omit_plots(monkeypatch):
    monkeypatch.setattr(report, "iter_comparison_plots", lambda *_: [])
    monkeypatch.setattr(run_report, "iter_run_plots", lambda *_: [])


def create_job(index, accuracy, settings, changes=VALIDATION_SPLIT):
    directory = write_run(accuracy, {f"config.{key}": value for key, value in settings.items()} | changes)
    overrides = [f"{key}={value}" for key, value in settings.items()]
    return JobResult(index, overrides, "runs", str(directory), "finished", metric_name="top-1/mu-5-unseen")


def summarize_grid(accuracies_by_lr, settings=None, changes=VALIDATION_SPLIT):
    """Store a run for each learning rate, and return the overrides of each best setting."""
    jobs = [
        create_job(index, accuracy, {"train.lr": lr} | (settings or {}), changes)
        for index, (lr, accuracy) in enumerate(accuracies_by_lr.items())
    ]
    return summarize_sweep(jobs, [])


def test_tune_tests_only_the_best_of_all_grids(capsys):
    overrides = *QUICK_OVERRIDES, "eval.trained=false", "train.steps=20", "seed=0"
    call_main("tune", "train.lr=1e-7,0.01", *overrides)
    assert "train.lr=0.01 is at the grid's edge" in capsys.readouterr().out
    call_main("tune", "train.lr=1e-6", *overrides)
    output = capsys.readouterr().out
    assert "Best of 3 on validation data: train.lr=0.01," in output
    assert any("train.lr=0.01" in line and " skipped " in line for line in output.splitlines())
    test_runs = [results for results in read_results().values() if results["data"]["split"] == "test"]
    assert [results["config"]["train"]["lr"] for results in test_runs] == [0.01]
    appendix = Path("outputs/sweeps/digits/paper-appendix.tex").read_text()
    assert r"logistic & digits & train.lr & 0.01\dag{} & 1e-07, 1e-06, 0.01 &" in appendix


@pytest.mark.parametrize(
    ("changes", "expected_lr"),
    [({}, 0.1), ({"config.train.steps": 9}, 0.3), ({"training.code": "edited"}, 0.3), ({"config.name": "other"}, 0.3)],
)
def test_selection_includes_only_runs_that_differ_in_swept_keys(changes, expected_lr):
    summarize_grid({0.1: 90, 0.2: 80}, changes=VALIDATION_SPLIT | changes)
    assert summarize_grid({0.3: 70, 0.4: 60}) == [[f"train.lr={expected_lr}", "eval.split=test"]]


def test_primary_metric_is_never_a_geometry_metric():
    write_run(0, {"metrics": {}, "scores": {"effective rank": 9.0}})
    assert get_primary_metric(read_results().popitem()[1]) is None


def test_selection_counts_failed_value_as_tried(capsys):
    jobs = [create_job(0, 80, {"train.lr": 0.1}), create_job(1, 90, {"train.lr": 0.2})]
    config = read_results().popitem()[1]["config"]
    config["train"]["lr"] = 0.3
    summarize_sweep([*jobs, JobResult(2, [], "runs", state="failed", error="diverged", config=config)], [])
    assert "edge" not in capsys.readouterr().out


def test_paper_table_shows_selected_setting_whatever_its_test_accuracy():
    summarize_grid({0.1: 60, 0.2: 70})
    summarize_grid({0.3: 80})
    summarize_grid({0.2: 99, 0.3: 75}, changes={})
    call_main("report", "runs")
    assert "train.lr=0.2 (not the best on validation data)" in Path("runs/report.md").read_text()
    rows = [line for line in Path("runs/paper-table.tex").read_text().splitlines() if line.startswith(r"\relax")]
    assert rows == [r"\relax logistic & 75.0 \\"]
    [plot] = iter_comparison_plots(find_run_groups(Path("runs"))[0]["digits, test split"])
    assert [series.y for series in plot.series] == [[99, 75]]


def test_sweep_marks_undone_fine_tuning_and_does_not_select_it(capsys):
    undone_job = create_job(0, 97, {"train.lr": 0.5}, VALIDATION_SPLIT | {"training.keep_better.kept_original": True})
    assert summarize_sweep([undone_job, create_job(1, 90, {"train.lr": 0.1})], [])[0][0] == "train.lr=0.1"
    output = capsys.readouterr().out
    assert "train.lr=0.5 (fine-tuning undone)" in output
    assert UNDONE_NOTE in output


@pytest.mark.parametrize(
    ("key", "changes", "has_note"),
    [("objective.k", {}, True), ("seed", {}, False), ("objective.k", VALIDATION_SPLIT, False)],
)
def test_sweep_and_report_say_when_settings_are_compared_on_test_data(key, changes, has_note, capsys):
    summarize_sweep([create_job(value, 50, {key: value}, changes) for value in (1, 2)], [])
    assert (TEST_COMPARISON_NOTE in capsys.readouterr().out) == has_note
    call_main("report", "runs")
    for file_name in ("report.md", "paper-table.tex"):
        assert (TEST_COMPARISON_NOTE in Path("runs", file_name).read_text()) == has_note


@pytest.mark.parametrize(
    ("key", "value", "tried_values", "expected"),
    [
        ("train.lr", 0.1, [0.1, 0.3], True),
        ("train.lr", 0.3, [0.1, 0.3], True),
        ("train.lr", 0.2, [0.1, 0.2, 0.3], False),
        ("train.weight_decay", 0.0, [0.0, 0.1], False),
        ("objective.k", 1, [1, 4], False),
        ("objective.k", 4, [4, "all"], True),
        ("objective.k", 4, [1, 4, "all"], False),
        ("objective.k", "all", [4, "all"], False),
        ("train.augment.flip", True, [False, True], False),
    ],
)
def test_is_at_edge_only_where_grid_can_be_extended(key, value, tried_values, expected):
    assert _is_at_edge(key, value, tried_values) == expected
