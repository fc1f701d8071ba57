"""The options of `curlrun report`, and its tables for a paper."""

import itertools
import shutil
import subprocess
from pathlib import Path

import pytest
from edited_runs import VALIDATION_SPLIT, write_run
from helpers import call_main
from wandb_runs import list_table_rows, read_runs

from curlrun.reporting.comparison_plots import iter_comparison_plots
from curlrun.reporting.run_discovery import find_run_groups
from curlrun.serialization.schemas import Grid

ACCURACIES = {("first", "logistic"): 60, ("first", "hinge"): 70, ("second", "logistic"): 50, ("second", "hinge"): 40}


@pytest.fixture
def method_runs():
    """Two losses on two data sets, whose recipes and tuned temperatures differ."""
    for index, ((data_name, loss), accuracy) in enumerate(ACCURACIES.items()):
        temperature = index + 1.0
        changes = {"data.name": data_name, "config.name": f"digits_{data_name}", "config.objective.loss": loss}
        changes["config.objective.temperature"] = temperature
        values = {"objective.temperature": [0.5, temperature, 9.0]}
        grid = Grid(values=values, metric_name="top-1/mu", is_best=True, edge_keys=[])
        write_run(0, changes | VALIDATION_SPLIT, grid)
        for seed in (0, 1, 2):
            write_run(accuracy + seed, changes | {"config.seed": seed})


def read_fragment_rows(path="runs/paper-table.tex"):
    lines = [line.removeprefix(r"\relax ") for line in Path(path).read_text().splitlines() if " & " in line]
    return [line.removesuffix(r" \\").split(" & ") for line in lines]


def test_paper_table_has_methods_by_data_sets_and_appendix_has_tuned_values(method_runs):
    call_main("report", "runs")
    assert read_fragment_rows() == [
        ["Method", "first", "second"],
        ["hinge", r"\textbf{71.0 ± 1.0}", "41.0 ± 1.0"],
        ["logistic", "61.0 ± 1.0", r"\textbf{51.0 ± 1.0}"],
    ]
    assert ["logistic", "second", "T", "3.0", "0.5, 3.0, 9.0"] in [
        row[:5] for row in read_fragment_rows("runs/paper-appendix.tex")
    ]
    assert "| hinge | **71.0 ± 1.0** | 41.0 ± 1.0 |" in Path("runs/report.md").read_text()
    assert "<strong>71.0 ± 1.0</strong>" in Path("runs/report.html").read_text()


@pytest.mark.parametrize("reference", ["logistic", "objective.loss=logistic"])
def test_report_applies_metric_reference_and_filter(method_runs, reference):
    filters = "--where", "data=first", "--where", "seed!=0"
    call_main("report", "runs", "--metric", "top-1/mu", "--reference", reference, *filters, "--output", "paper")
    assert read_fragment_rows("paper/paper-table.tex") == [
        ["Method", "first", r"$\Delta$ first"],
        ["logistic", r"\textbf{38.5 ± 0.7}", "--"],
        ["hinge", "28.5 ± 0.7", "$-$10.0 ± 0.0"],
    ]
    assert "| loss=hinge T=2.0 | loss=logistic T=1.0 | B is better | 2 |" in Path("paper/report.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--metric top-1/mu-6", "No run has the metric top-1/mu-6: did you mean"),
        ("--reference supcon", "matches no row: choose from hinge; logistic"),
        ("--reference seed=0", "matches several rows"),
        ("--where train.lrr!=1", "did you mean train.lr"),
        ("--where seed=7", "No finished run under runs has seed=7"),
        ("--where seed", "expected KEY=VALUE"),
        ("--plot train.lr", "Cannot plot against train.lr"),
    ],
)
def test_report_rejects_invalid_option(method_runs, arguments, message):
    with pytest.raises(SystemExit, match=message):
        call_main("report", "runs", *arguments.split())
    assert not Path("runs/report.md").exists()


def test_paper_table_does_not_credit_undone_fine_tuning():
    write_run(60, {"config.objective.loss": "hinge"})
    write_run(97, {"training.keep_better.kept_original": True})
    write_run(95, {"config.seed": 1})
    call_main("report", "runs")
    assert read_fragment_rows()[1:] == [
        ["hinge", r"\textbf{60.0}"],
        ["logistic (fine-tuning undone in 1 of 2 seeds)", "96.0 ± 1.4"],
    ]
    assert "restored the pretrained weights" in Path("runs/paper-table.tex").read_text()


def test_paper_table_distinguishes_custom_classes_with_one_name():
    for version in ("old", "new"):
        write_run(50, {"config.objective._target_": f"{version}.Loss", "training.code": version})
    call_main("report", "runs")
    assert len({row[0] for row in read_fragment_rows()[1:]}) == 2


def test_paper_table_prefers_lower_value_of_a_loss():
    write_run(0, {"scores.alignment": 0.25, "config.objective.loss": "hinge"})
    write_run(0, {"scores.alignment": 0.5})
    call_main("report", "runs", "--metric", "alignment")
    assert read_fragment_rows()[1:] == [["hinge", r"\textbf{0.25}"], ["logistic", "0.50"]]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_fragments_compile_with_markup_in_names(method_runs):
    write_run(99, {"config.name": r"[50%_a&b] \input{x} ~^ 猫", "data.name": "first"})
    call_main("report", "runs", "--reference", "hinge")
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\usepackage[T1]{fontenc}"
    body = r"\ref{tab:paper-table-1}\input{paper-table}\appendix\input{paper-appendix}"
    Path("runs/main.tex").write_text(preamble + r"\begin{document}" + body + r"\end{document}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "main.tex"]
    process = subprocess.run(command, cwd="runs", capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout[-2000:]
    assert "tab:paper-table-1" in Path("runs/main.aux").read_text()


def test_plots_use_any_swept_key():
    for index, (lr, optimizer) in enumerate(itertools.product([0.1, 0.01], ["sgd", "adamw"])):
        write_run(index, {"config.train.lr": lr, "config.train.optimizer": optimizer})
    [groups] = find_run_groups(Path("runs"))[0].values()
    [plot] = iter_comparison_plots(groups)
    assert plot.x_label == "train.lr"
    assert {series.label: (series.x, series.y) for series in plot.series} == {
        "train.optimizer=adamw": ([0.01, 0.1], [3, 1]),
        "train.optimizer=sgd": ([0.01, 0.1], [2, 0]),
    }
    [plot] = iter_comparison_plots(groups, "top-1/mu", ["train.optimizer"])
    assert plot.x_categories == ["adamw", "sgd"]
    assert {series.label: series.y for series in plot.series} == {"train.lr=0.01": [97, 98], "train.lr=0.1": [99, 100]}


def test_wandb_receives_plots_and_numeric_guarantees():
    write_run(50, {"config.train.optimizer": "sgd", "theory.guaranteed": 0})
    write_run(60, {"theory.guaranteed": 0})
    call_main("report", "runs", "--plot", "train.optimizer", "--wandb", "offline")
    [logged] = read_runs("runs/wandb")
    rows = [row for table in logged.tables for row in list_table_rows(table)]
    assert [row["Guaranteed"] for row in rows if "Guaranteed" in row] == [None, None]
    assert not [row for row in rows if "vacuous" in row.values()]
    [plot_file] = Path("runs/report-plots").glob("*.png")
    assert [file.read_bytes() for file in Path("runs/wandb").rglob("*.png")] == [plot_file.read_bytes()]
