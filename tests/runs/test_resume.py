import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from forked_python import ForkedPython
from safetensors.torch import load_file
from synthetic_data import QUICK_OVERRIDES, generate_blobs, run_module

import curlrun
from curlrun import CurlrunError, pipeline
from curlrun.errors import Interrupted
from curlrun.signals import install_signal_handler
from curlrun.training.trainer import MetricsBuffer, Trainer

KILL_COUNT = int(os.environ.get("CURLRUN_TEST_KILLS", 2))
RECIPES = {
    "images": "+experiment=cifar100_cpu encoder.widths=[8,8,16] train.batch_size=96 dataset.blocks=3",
    "text": "+experiment=imdb encoder.hidden=8 train.batch_size=60",
    "words": "+experiment=word2vec dataset.path={articles} objective.subsample=0 train.batch_size=256",
    "sgd": "+experiment=cifar100_cpu_supervised encoder.widths=[8,8] train.batch_size=32 train.optimizer=sgd",
}


def build_overrides(recipe, step_count):
    recipe_overrides = RECIPES[recipe].format(articles=os.environ["CURLRUN_WIKI"]).split()
    return [*QUICK_OVERRIDES, *recipe_overrides, f"train.steps={step_count}", "eval.trained=false"]


def assert_same_weights(actual_directory, expected_directory):
    actual = load_file(Path(actual_directory, "encoder.safetensors"))
    expected = load_file(Path(expected_directory, "encoder.safetensors"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def start_run(*overrides, run_directory):
    """Start a process that saves a checkpoint at every step, and return it once it has saved two."""
    process = ForkedPython("-m", "curlrun", *overrides, "train.checkpoint_seconds=0", f"hydra.run.dir={run_directory}")
    while not Path(run_directory, "checkpoint.previous.safetensors").exists():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.005)
    return process


@pytest.fixture
def interrupt_run(monkeypatch):
    """A function that runs in the directory `stopped`, and raises a signal during step 8."""
    train_step = Trainer.train_step

    def run_until_signal(*overrides, signal_number=signal.SIGTERM):
        def train_step_and_signal(self, host_batch):
            train_step(self, host_batch)
            if self.step == 8:
                signal.raise_signal(signal_number)

        with (
            # A shell starts a background job with SIGINT ignored.
            install_signal_handler([signal.SIGINT], signal.default_int_handler),
            monkeypatch.context() as patch,
            pytest.raises(Interrupted, match=r"To resume: python -m curlrun resume="),
        ):
            patch.setattr(Trainer, "train_step", train_step_and_signal)
            curlrun.run(*overrides, folder="stopped")
        assert load_file("stopped/checkpoint.safetensors")["step"] == 8

    return run_until_signal


@pytest.mark.parametrize("recipe", ["images", "text"])
def test_resume_after_sigkill_is_bit_identical(recipe):
    """The process saves at every step, so SIGKILL is likely to arrive during a save."""
    rng = random.Random(0)
    overrides = build_overrides(recipe, 120)
    expected = curlrun.run(*overrides)
    for index in range(KILL_COUNT):
        with start_run(*overrides, run_directory=f"run{index}") as process:
            time.sleep(rng.uniform(0, 0.8 * expected["seconds"]["training"]))
            process.kill()
        assert not Path(f"run{index}/results.json").exists()
        assert curlrun.run(f"resume=run{index}")["curves"] == expected["curves"]
        assert_same_weights(f"run{index}", expected["folder"])


@pytest.mark.parametrize("recipe", list(RECIPES))
def test_resume_after_sigint_works_in_moved_directory(recipe, interrupt_run):
    overrides = build_overrides(recipe, 20)
    interrupt_run(*overrides, signal_number=signal.SIGINT)
    shutil.move("stopped", "moved k=4")
    curlrun.run("resume=moved k=4")
    assert_same_weights("moved k=4", curlrun.run(*overrides)["folder"])
    assert not list(Path("moved k=4").glob("checkpoint*"))


def test_sigterm_prints_resume_command_and_exits_with_143():
    with start_run(*QUICK_OVERRIDES, "train.steps=100000", run_directory="my run") as process:
        with pytest.raises(CurlrunError, match="Another process"):
            curlrun.run("resume=my run")
        process.terminate()
        assert "python -m curlrun 'resume=" in process.communicate()[1]
        assert process.returncode == 143


def test_resume_of_finished_run_skips_training(run, monkeypatch):
    results = run()
    monkeypatch.delattr(Trainer, "train_step")
    assert curlrun.run(f"resume={results['folder']}", "train.steps=4") == results


def test_resume_rejects_changed_config_or_data(interrupt_run):
    shutil.copytree(os.environ["CURLRUN_WIKI"], "articles")
    interrupt_run(*QUICK_OVERRIDES, "+experiment=texts", "dataset.path=articles", "train.steps=12")
    with pytest.raises(CurlrunError, match=r"train\.steps was 12 and is now 30"):
        curlrun.run("resume=stopped", "train.steps=30")
    Path("articles/Topic_1.txt").unlink()
    with pytest.raises(CurlrunError, match=r"data has changed.*items was 480 and is 440"):
        curlrun.run("resume=stopped")
    assert curlrun.run("resume=stopped", f"dataset.path={os.environ['CURLRUN_WIKI']}")["training"]["steps"] == 12


def test_resume_rejects_arbitrary_target_in_stored_config(interrupt_run):
    interrupt_run(*QUICK_OVERRIDES, "train.steps=12")
    config_path = Path("stopped/config.yaml")
    config_path.write_text(
        config_path.read_text().replace("_target_: digits", "_target_: curlrun.data.paths.os.getcwd")
    )
    with pytest.raises(CurlrunError, match="not part of curlrun"):
        curlrun.run("resume=stopped")


def test_resume_reports_truncated_checkpoint_and_loads_previous(interrupt_run):
    interrupt_run(*QUICK_OVERRIDES, "train.steps=12", "train.checkpoint_seconds=0")
    checkpoint_path = Path("stopped/checkpoint.safetensors")
    os.truncate(checkpoint_path, 5000)
    with pytest.raises(CurlrunError, match=r"checkpoint\.safetensors is truncated.*Delete it"):
        curlrun.run("resume=stopped")
    checkpoint_path.unlink()
    assert_same_weights(
        curlrun.run("resume=stopped")["folder"], curlrun.run(*QUICK_OVERRIDES, "train.steps=12")["folder"]
    )


def test_checkpoint_write_error_is_reported_and_preserves_checkpoint(interrupt_run):
    interrupt_run(*QUICK_OVERRIDES, "train.steps=12", "train.checkpoint_seconds=0")
    process = run_module(
        "resume=stopped", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    )
    assert process.returncode == 1
    assert "Could not write stopped/checkpoint.safetensors" in process.stderr
    assert "Traceback" not in process.stderr
    assert_same_weights(
        curlrun.run("resume=stopped")["folder"], curlrun.run(*QUICK_OVERRIDES, "train.steps=12")["folder"]
    )


def test_resume_after_evaluation_error_skips_training(run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(pipeline, "evaluate_encoder", lambda *_: 1 / 0)
        run(folder="run")
    expected = run()
    monkeypatch.delattr(Trainer, "train_step")
    assert curlrun.run("resume=run")["metrics"] == expected["metrics"]


def test_checkpoint_includes_pending_losses(interrupt_run, monkeypatch):
    iter_transfers = MetricsBuffer.iter_completed_transfers
    monkeypatch.setattr(
        MetricsBuffer, "iter_completed_transfers", lambda self, wait: iter_transfers(self, wait) if wait else []
    )
    interrupt_run(*QUICK_OVERRIDES, "train.steps=12")
    assert [point["step"] for point in curlrun.run("resume=stopped")["curves"]["training"]] == [5, 10, 12]


def test_checkpoint_is_not_saved_after_nan_loss(run, monkeypatch):
    monkeypatch.setattr(curlrun.BlockLoss, "forward", lambda _, z, mask: z.sum() * torch.nan)
    with pytest.raises(CurlrunError, match="nan by step 1"):
        run("train.checkpoint_seconds=0", folder="run")
    assert not list(Path("run").glob("checkpoint*"))


def test_resume_after_reporting_error_writes_report(run):
    Path("run/run.html").mkdir(parents=True)
    with pytest.raises(CurlrunError, match="Could not write"):
        run(folder="run")
    Path("run/run.html").rmdir()
    curlrun.run("resume=run")
    assert Path("run/run.html").is_file()
    assert '"finished"' in Path("run/status.json").read_text()


def test_resume_accepts_moved_vectors_and_rejects_changed_vectors(interrupt_run):
    x, y = generate_blobs([20] * 8)
    Path("old").mkdir()
    for name, array in {"old/x": x, "old/g": y, "other": -x}.items():
        np.save(name, array)
    interrupt_run(
        *QUICK_OVERRIDES, "+experiment=vectors", "dataset.path=old/x.npy", "dataset.group=old/g.npy", "train.steps=12"
    )
    Path("old").rename("new")
    results = curlrun.run("resume=stopped", "dataset.path=new/x.npy", "dataset.group=new/g.npy")
    assert curlrun.run("resume=stopped", f"dataset.path={shutil.copy('new/x.npy', 'x.npy')}") == results
    with pytest.raises(CurlrunError, match=r"finished, on other data .*curlrun\.judge"):
        curlrun.run("resume=stopped", "dataset.path=other.npy")


def test_launcher_signal_is_delivered_despite_later_signal(interrupt_run, monkeypatch):
    def raise_after_sigusr2(signal_number):
        raise_signal(signal.SIGUSR2)
        raise_signal(signal_number)

    def record_checkpoint_existence(*_):
        checkpoint_existence.append(Path("stopped/checkpoint.safetensors").exists())

    checkpoint_existence = []
    raise_signal = signal.raise_signal
    monkeypatch.setattr(signal, "raise_signal", raise_after_sigusr2)
    with install_signal_handler([signal.SIGUSR2], record_checkpoint_existence):
        interrupt_run(*QUICK_OVERRIDES, "train.steps=12")
    assert checkpoint_existence == [True]
