"""Training a finished run for longer."""

import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from synthetic_data import PROJECT_ROOT

import curlrun
from curlrun import CurlrunError
from curlrun.errors import Interrupted
from curlrun.reporting import run_report
from curlrun.reporting.run_discovery import find_run_groups
from curlrun.training.optimizers import compute_lr_factor
from curlrun.training.trainer import Trainer


@pytest.fixture(autouse=True)
def omit_plots(monkeypatch):
    monkeypatch.setattr(run_report, "iter_run_plots", lambda _: [])


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def call_before_each_step(monkeypatch, function):
    train_step = Trainer.train_step
    monkeypatch.setattr(Trainer, "train_step", lambda self, batch: [function(self), train_step(self, batch)])


def test_extension_continues_all_weights_with_a_new_schedule(run, monkeypatch):
    run("objective=moco", "train.projection=8", "train.warmup=0.5", folder="run")
    expected_files = read_files("run")
    learning_rates = {}
    states = []

    def record_state(trainer):
        learning_rates[trainer.step] = float(trainer.optimizers[0].param_groups[0]["lr"])
        states.append({name: tensor.clone() for name, tensor in trainer.model.state_dict().items()})

    call_before_each_step(monkeypatch, record_state)
    results = curlrun.run("resume=run", "train.steps=10")
    assert learning_rates == pytest.approx({4 + step: 0.005 * compute_lr_factor(step, 6, 0.5) for step in range(6)})
    for name, tensor in states[0].items():
        owner, _, key = name.partition(".")
        assert torch.equal(tensor, load_file(f"run/{owner}.safetensors")[key])
    assert [point["step"] for point in results["curves"]["training"]] == [4, 5, 10]
    assert results["folder"] == str(Path("run/extended/10-steps"))
    assert "Extended: training finished" in Path(results["folder"], "run.html").read_text()
    assert read_files("run") == expected_files


def test_extension_resumes_bit_for_bit(run, monkeypatch):
    run("objective=byol", folder="first")
    shutil.copytree("first", "second")
    expected = curlrun.run("resume=first", "train.steps=10")
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="resume=second/extended/10-steps"):
        call_before_each_step(patch, lambda trainer: trainer.step == 6 and signal.raise_signal(signal.SIGTERM))
        curlrun.run("resume=second", "train.steps=10")
    actual = curlrun.run("resume=second", "train.steps=10")
    weights = [load_file(Path(results["folder"], "encoder.safetensors")) for results in (actual, expected)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_report_separates_extension_from_run_of_equal_length(run):
    run(folder="runs/short")
    run("train.steps=8", "seed=1", folder="runs/long")
    curlrun.run(f"resume={curlrun.run('resume=runs/short', 'train.steps=6')['folder']}", "train.steps=8")
    [groups] = find_run_groups(Path("runs"))[0].values()
    assert sorted(group.format_label() for group in groups) == [
        "digits train.steps=4",
        "digits train.steps=6 (extended from 4 to 6 steps)",
        "digits train.steps=8",
        "digits train.steps=8 (extended from 4 to 6 to 8 steps)",
    ]


def test_extension_rejects_invalid_requests(run):
    run("train.projection=8", folder="run")
    with pytest.raises(CurlrunError, match=r"train\.steps=3 must be a number above 4"):
        curlrun.run("resume=run", "train.steps=3")
    with pytest.raises(CurlrunError, match=r"train\.lr was"):
        curlrun.run("resume=run", "train.steps=8", "train.lr=0.1")
    assert not Path("run/extended").exists()
    with pytest.raises(CurlrunError, match="only by resuming"):
        run("train.extended_from=[2]")
    Path("run/objective.safetensors").unlink()
    with pytest.raises(CurlrunError, match="did not store objective"):
        curlrun.run("resume=run", "train.steps=8")


def test_format_2_run_is_extended_on_its_split():
    shutil.copytree(PROJECT_ROOT / "tests/fixtures/format-1/data", ".", dirs_exist_ok=True)
    shutil.copytree(PROJECT_ROOT / "tests/fixtures/format-2/vectors-finished", "stored")
    stored = curlrun.run("resume=stored")
    results = curlrun.run("resume=stored", f"train.steps={stored['training']['steps'] + 2}")
    assert results["data"]["fingerprint"] == stored["data"]["fingerprint"]
    assert results["training"]["code"].startswith("unknown+")
