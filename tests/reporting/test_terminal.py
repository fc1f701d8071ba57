import json
import math
import re
from pathlib import Path

import pytest
import synthetic_data

from curlrun.reporting.formats import write_html
from curlrun.reporting.report import write_report
from curlrun.reporting.run_report import build_run_page
from curlrun.reporting.terminal import print_run_summary

SCREEN_ROW_COUNT = 24
SCREEN_COLUMN_COUNT = 80


def count_screen_rows(text):
    text = re.sub(r"(?m)^step .*\n(?=step )", "", text)  # in a terminal, one bar replaces the progress lines
    return sum(max(1, math.ceil(len(line) / SCREEN_COLUMN_COUNT)) for line in text.splitlines())


def test_default_run_prints_one_screen_that_ends_with_the_result(monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    process = synthetic_data.run_module(new_interpreter=True)
    assert process.returncode == 0, process.stderr
    assert "wandb sync" in process.stdout
    assert count_screen_rows(process.stdout + process.stderr) < SCREEN_ROW_COUNT  # make echoes one more line
    [results_file] = Path("outputs").rglob("results.json")
    accuracy = json.loads(results_file.read_text())["metrics"]["top-1"]["tr"]
    assert process.stdout.splitlines()[-1].split()[:2] == ["top-1", f"{accuracy:.1f}"]
    for title in ("Accuracy (%)", "Baselines (%)", "guarantees (%)", "on distinct groups"):
        assert title in results_file.with_name("run.log").read_text()
        assert title in results_file.with_name("run.html").read_text()


@pytest.mark.parametrize(
    "overrides",
    [
        ["+experiment=table", "dataset.path=t.csv", "dataset.item=message", "dataset.group=ticket"],
        ["+experiment=cifar100_cpu", "eval.trained=false"],
    ],
)
def test_run_prints_one_screen_on_other_data(run, overrides, capsys):
    synthetic_data.write_csv("t.csv", synthetic_data.generate_ticket_rows())
    run(*overrides, "eval.baselines=true", "eval.theory=true")
    output = capsys.readouterr().out
    assert count_screen_rows(output) <= SCREEN_ROW_COUNT
    assert output.splitlines()[-1].startswith("top-1")


def test_withheld_metrics_show_their_reason_in_every_output(run, capsys):
    reason = "held-out items that may have been trained on"
    results = run(folder="runs/a")
    results |= {"metrics": {}, "theory": {}, "baselines": {"untrained": {"metrics": {}}}}
    results["data"] |= {"left_out": {reason: 355}, "held_out_items": 0, "classes": 0, "labelled": 0}
    Path("runs/a/results.json").write_text(json.dumps(results))
    capsys.readouterr()
    print_run_summary(results, Path("runs/a"))
    assert capsys.readouterr().out.endswith(f"{reason} (355).\n")
    write_html(build_run_page(results, None, []), Path("run.html"))
    assert f"{reason} (355)" in Path("run.html").read_text()
    write_report(Path("runs"))
    assert f"{reason} (355)" in Path("runs/report.md").read_text()


def test_run_page_shows_commit_and_dtype(run):
    results = run()
    results["environment"] |= {"commit": "0123abc", "dtype": "bfloat16"}
    write_html(build_run_page(results, None, []), Path("run.html"))
    page = Path("run.html").read_text()
    assert "<td>commit</td><td>0123abc</td>" in page
    assert "<td>dtype</td><td>bfloat16</td>" in page
