"""The `curlrun` command: subcommands, help, standard error and exit statuses."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import synthetic_data
from helpers import call_main, read_results
from synthetic_data import QUICK_OVERRIDES, run_module

from curlrun.cli.config import CONFIG_DIRECTORY, USER_DATA_EXPERIMENTS
from curlrun.cli.main import SUBCOMMANDS


def test_help_lists_subcommands_and_choices_without_importing_torch():
    arguments = [sys.executable, "-X", "importtime", "-m", "curlrun", "--help"]
    process = subprocess.run(arguments, capture_output=True, text=True)
    experiments = [path.stem for path in (CONFIG_DIRECTORY / "experiment").glob("*.yaml")]
    subcommands = [f"curlrun {name} " for name in SUBCOMMANDS]
    for expected in [
        *subcommands,
        *experiments,
        *USER_DATA_EXPERIMENTS,
        "rotation",
        "adjacent",
        "objective.block_size",
    ]:
        assert expected in process.stdout
    assert " hydra\n" in process.stderr
    assert " torch\n" not in process.stderr


@pytest.mark.parametrize("subcommand", SUBCOMMANDS)
def test_subcommand_equals_its_module(subcommand, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    with pytest.raises(SystemExit, match="0"):
        call_main(subcommand, "--help")
    help_text = capsys.readouterr().out
    assert f"curlrun {subcommand}" in help_text
    assert run_module("--help", module=f"curlrun.{subcommand}").stdout == help_text


def test_main_suggests_similar_subcommand():
    with pytest.raises(SystemExit, match="did you mean report"):
        call_main("repot", "outputs")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--cfg job train.steps=7", "steps: 7"),
        ("-c job --resolve", "name: digits"),
        ("+launch=slurm --cfg hydra", "SlurmLauncher"),
        ("--info defaults-tree", "encoder: mlp"),
    ],
)
def test_main_prints_hydra_information(arguments, expected, capsys):
    call_main(*arguments.split())
    assert expected in capsys.readouterr().out


def test_main_trains_on_path_with_special_characters_and_keeps_stderr_empty():
    synthetic_data.write_image_groups(Path("Café (2024), 01"))
    overrides = "+experiment=images", "dataset.path=Café (2024), 01", "hydra.run.dir=out/k=4"
    process = run_module(*overrides, *QUICK_OVERRIDES, new_interpreter=True)
    assert process.stderr == ""  # in particular, no report of leaks from nanobind at exit
    assert process.returncode == 0
    assert "μ-5" in process.stdout
    assert Path("out/k=4/results.json").exists()


@pytest.mark.parametrize("override", ["objective.kk=1", "objective.k=0"])
def test_main_reports_user_error_in_one_line(override):
    process = run_module(override)
    assert process.returncode == 1
    assert process.stderr.count("\n") == 1
    assert "objective.k" in process.stderr
    assert not list(Path().glob("outputs/*/*"))


def test_main_transliterates_for_terminal_without_greek(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    output = run_module(*QUICK_OVERRIDES, "eval.theory=true", encoding="cp1252").stdout
    assert "mu-5-unseen" in output
    assert " |" in output  # the separator of columns
    assert "?" not in output
    assert "\\u" not in output


def run_with_dataset_statement(statement):
    """Run the console script with a data set, in the working directory, whose function executes `statement`."""
    Path("faulty.py").write_text(f"import ctypes, signal, sys\ndef read():\n    {statement}\n")
    script = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); import curlrun.cli.main as m; m.main()"
    arguments = [sys.executable, "-P", "-c", script, "dataset._target_=faulty.read", *QUICK_OVERRIDES]
    return subprocess.run(arguments, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("statement", "exit_status", "expected"),
    [
        ("ctypes.string_at(0)", -signal.SIGSEGV, "Segmentation fault"),
        ("signal.raise_signal(signal.SIGXCPU)", -signal.SIGXCPU, 'faulty.py", line 3'),
        ("signal.raise_signal(signal.SIGTERM)", 128 + signal.SIGTERM, "Stopped by SIGTERM."),
        ("sys.exit(3)", 3, "Error: SystemExit: 3"),
    ],
)
def test_main_explains_abnormal_exit_on_stderr(statement, exit_status, expected):
    process = run_with_dataset_statement(statement)
    assert expected in process.stderr
    assert process.returncode == exit_status


def test_main_explains_closed_stdout_on_stderr():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "w") as closed_pipe:
        arguments = [sys.executable, "-m", "curlrun", *QUICK_OVERRIDES]
        process = subprocess.run(arguments, stdout=closed_pipe, stderr=subprocess.PIPE, text=True)
    assert process.returncode == 1
    assert "Broken pipe" in process.stderr


def test_judge_evaluates_with_other_settings_or_data(run):
    trained = run("+experiment=texts", f"dataset.path={os.environ['CURLRUN_WIKI']}", folder="run")
    call_main("judge", "run", "eval.shots=2", "--output", "again")
    [judged] = read_results("again").values()
    assert judged["metrics"]["top-1"]["mu"] == trained["metrics"]["top-1"]["mu"]
    assert "mu-2" in judged["metrics"]["top-1"]
    call_main("judge", "run", "dataset=imdb")
    assert [results["data"]["benchmark"] for results in read_results("run/judged").values()] == ["imdb"]
    for override, message in [
        ("eval.split=val", "was trained on 100%"),
        ("dataset=digits", "takes text items"),
        ("train.lr=1", "cannot change"),
    ]:
        with pytest.raises(SystemExit, match=message):
            call_main("judge", "run", override)


def test_judge_excludes_trained_classes_from_unseen(run):
    np.savez("vectors.npz", *synthetic_data.generate_blobs([20] * 30))
    run("+experiment=vectors", "dataset.path=vectors.npz", folder="run")
    call_main("judge", "run", "dataset.unseen=0.35", "--output", "again")
    assert [results["data"]["unseen_classes"] for results in read_results("again").values()] == [6]
