"""The Makefile's targets for the paper's tables and plots, on generated data."""

import os
import re
import subprocess
from pathlib import Path

from forked_python import run_forked_python
from helpers import read_results
from synthetic_data import PROJECT_ROOT

QUICK_VARIABLES = "RECIPE=cpu SEEDS=0 train.steps=2 eval.draws=2 eval.tasks=10 eval.probes=1 device=cpu".split()
SMALL_CONVNET = ["encoder.widths=[12,8,8,8]", "encoder.whiten=false"]
COMMAND_LOG = Path("commands.log")


def run_make(*arguments):
    """Run make with a `PY` that records each command's arguments in a file, and return its standard output."""
    recorder_path = Path("record_command").resolve()
    recorder_path.write_text(f"#!/bin/sh\n{{ printf '%s\\0' \"$@\"; echo; }} >> '{Path.cwd() / COMMAND_LOG}'\n")
    recorder_path.chmod(0o755)
    variables = f"PY={recorder_path}", f"OUT={Path.cwd()}"
    command = ["make", "-C", PROJECT_ROOT, *variables, *arguments]
    environment = {"PATH": os.environ["PATH"]}  # without the variables of an enclosing `make test`
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr
    return process.stdout


def run_targets(*arguments):
    """Run the Python commands of `make ARGUMENTS` in order, each in a forked process."""
    COMMAND_LOG.write_text("")
    run_make(*arguments)
    for line in COMMAND_LOG.read_text().splitlines():
        process = run_forked_python(*line.split("\0")[:-1])
        assert process.returncode == 0, process.stdout[-3000:] + process.stderr


def test_make_paper_reports_every_table_and_plot():
    run_targets("table1", *QUICK_VARIABLES, "DATA=wiki3029")
    run_targets("table2", *QUICK_VARIABLES, "DATA=wiki3029 imdb", "objective.k=8")  # the generated data has few blocks
    run_targets("paper", *QUICK_VARIABLES, "DATA=cifar100", *SMALL_CONVNET)
    report = Path("paper-cpu/report.md").read_text()
    for expected in (
        "quickthoughts",
        "by block size",
        "against blocks a class",
        "against block size",
        "against labels a class",
        "through training",
    ):
        assert expected in report
    assert "Runs left out" not in report
    table2_results = read_results("paper-cpu/table2").values()
    trainings = [results["training"] for results in table2_results if results["data"]["benchmark"] == "cifar100"]
    assert len(trainings) == 3
    assert len({training["blocks"] * (training["block_size"] + 1) for training in trainings}) == 1
    assert len({training["items_per_step"] for training in trainings}) == 1


def test_make_compare_and_transfer_share_one_report():
    run_targets("compare", "transfer", *QUICK_VARIABLES, "eval.trained=false", *SMALL_CONVNET)
    report = Path("methods-cpu/report.md").read_text()
    for expected in ("What training is told", "rotation", "against classes in training", "never saw"):
        assert expected in report


def test_make_theory_passes_overrides_to_the_tour():
    assert re.search(r"-m scripts\.tour .*/theory.* 'train\.steps=10'", run_make("-n", "theory", "train.steps=10"))


def test_make_losses_tunes_and_sweeps_noise():
    run_targets("losses", *QUICK_VARIABLES, "DATA=wiki3029", "LOSSES=hard")
    splits = [results["data"]["split"] for results in read_results("losses-cpu/losses").values()]
    assert sorted(splits) == ["test", *["val"] * 9]
    configs = [results["config"] for results in read_results("losses-cpu/noise").values()]
    assert len({(config["dataset"]["noise"], config["objective"]["block_size"]) for config in configs}) == 9
    assert "against the share of items in a wrong group" in Path("losses-cpu/report.md").read_text()


def test_make_losses_grids_have_interior_points():
    grids = re.findall(r'"(sweep\.data=[^"]*)"', run_make("-n", "losses"))
    assert {"moco", "byol", "vicreg", "barlow_twins"} < {re.search(r"objective=(\w+)", grid)[1] for grid in grids}
    assert min(len(override.split(",")) for grid in grids for override in grid.split() if "," in override) >= 3


def test_make_claims_tunes_both_twins_and_trains_lstm():
    grid = "train.matrix_lr=0.02,0.05", "objective.temperature=0.07"
    run_targets("claims", *QUICK_VARIABLES, "DATA=cifar100", *SMALL_CONVNET, "eval.trained=false", *grid)
    runs = [(results["config"]["name"], results["data"]["split"]) for results in read_results("claims-cpu").values()]
    names = "cifar100_cpu", "cifar100_cpu_supervised"
    assert sorted(runs) == [(name, split) for name in names for split in ("test", "val", "val")]
    run_targets("claims", *QUICK_VARIABLES, "DATA=imdb", "encoder.hidden=4", "objective.k=8", "eval.trained=false")
    configs = [results["config"] for results in read_results("claims-cpu/lstm").values()]
    components = {(config["encoder"]["_target_"], config["objective"]["_target_"]) for config in configs}
    assert components == {("lstm", "block"), ("lstm", "quickthoughts")}


def test_make_help_lists_targets():
    help_text = run_make("help")
    for target in ("run", "test", "table1", "table2", "figures", "paper", "bench", "measure-gpu"):
        assert target in help_text


def test_make_paper_runs_jobs_of_its_three_parts():
    jobs = {
        target: set(run_make("-n", target).partition("for job in")[2].partition(";")[0].split())
        for target in ("table1", "table2", "figures", "paper")
    }
    assert all(jobs.values())
    assert jobs["paper"] == jobs["table1"] | jobs["table2"] | jobs["figures"]
