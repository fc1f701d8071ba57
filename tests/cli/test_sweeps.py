"""Sweeps, launchers and tuning."""

import os
import re
import shlex
import shutil
import sys
import threading
from pathlib import Path

import pytest
import submitit
from helpers import call_main, read_results
from synthetic_data import QUICK_OVERRIDES, run_module
from wandb_runs import read_runs

from curlrun import CurlrunError
from curlrun.cli import sweeps
from curlrun.cli.config import compose_hydra_config
from curlrun.cli.sweeps import _select_run_directory, run_sweep
from curlrun.reporting.run_discovery import find_run_groups


def read_split_results(split):
    return [results for results in read_results().values() if results["data"]["split"] == split]


def run_sweep_for_states(*overrides):
    return [job.state for job in run_sweep([*overrides, *QUICK_OVERRIDES])]


def test_sweep_records_failed_jobs_and_isolates_the_others(run):
    process = run_module("-m", "objective.k=1,0,500,2", "wandb.mode=offline", *QUICK_OVERRIDES)
    assert process.returncode == 1
    assert "2 of 4 jobs failed" in process.stderr
    assert "needs at least 501 blocks" in process.stderr
    assert "needs at least 501 blocks" in process.stdout
    wandb_runs = read_runs("outputs")
    exit_codes = {wandb_run.config["objective"]["k"]: wandb_run.exit_code for wandb_run in wandb_runs}
    assert exit_codes == {1: 0, 0: 1, 500: 1, 2: 0}
    assert {wandb_run.name for wandb_run in wandb_runs} == {f"digits k={k}" for k in (1, 0, 500, 2)}
    assert len({wandb_run.id for wandb_run in wandb_runs}) == 4
    assert len({wandb_run.group for wandb_run in wandb_runs}) == 1
    assert sum("objective.k=0 is not valid" in path.read_text() for path in Path().rglob("run.log")) == 1
    [last_results] = [results for results in read_results().values() if results["config"]["objective"]["k"] == 2]
    assert last_results["metrics"] == run("objective.k=2")["metrics"]


def test_run_sweep_returns_results_and_changes_no_global_state():
    argv = list(sys.argv)
    job_results = run_sweep(["study=choice(first,second)", *QUICK_OVERRIDES])
    all_results = [read_results(job.run_directory).popitem()[1] for job in job_results]
    assert [results["config"]["study"] for results in all_results] == ["first", "second"]
    expected_values = [results["metrics"]["top-1"]["mu-5-unseen"] for results in all_results]
    assert [job.metric_value for job in job_results] == expected_values
    assert sys.argv == argv
    assert not [value for value in os.environ.values() if all_results[0]["config"]["wandb"]["group"][-26:] in value]


def test_sweep_summary_covers_jobs_in_several_directories(capsys):
    call_main("-m", "name=first,second", *QUICK_OVERRIDES)
    output = capsys.readouterr().out
    assert output.count(" finished ") == 2
    assert "python -m curlrun report outputs/sweeps\n" in output


def test_sweep_is_rejected_under_torchrun(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(CurlrunError, match="torchrun"):
        run_sweep(["seed=0,1"])


def test_job_directory_name_is_stable():
    values = {"name": "my café/1", "seed": 0, "device": "cpu", "train": {"lr": 0.1}}
    assert _select_run_directory(Path(), values).path.name == "my_café_1-17554e2e96"


def test_sweep_skips_jobs_that_finished_on_the_same_data():
    shutil.copytree(os.environ["CURLRUN_WIKI"], "articles")
    overrides = "+experiment=texts", "dataset.path=articles"
    assert run_sweep_for_states(*overrides, "seed=0") == ["finished"]
    first_results = read_results()
    assert run_sweep_for_states(*overrides, "seed=0,1") == ["skipped", "finished"]
    assert len(read_results()) == 2
    Path("articles/Topic_0.txt").unlink()
    assert run_sweep_for_states(*overrides, "seed=0") == ["finished"]
    assert len(read_results()) == 3
    assert first_results.items() <= read_results().items()


def test_sweep_treats_changed_word_vectors_as_another_job():
    vectors_path = Path(shutil.copy(os.environ["CURLRUN_VECTORS"], "vectors.txt"))
    overrides = "+experiment=wiki3029_cpu", "encoder.vectors=vectors.txt"
    run_sweep_for_states(*overrides)
    vectors_path.write_text(vectors_path.read_text().replace(" -", " "))
    assert run_sweep_for_states(*overrides) == ["finished"]
    sections, excluded_runs = find_run_groups(Path("outputs"))
    assert not excluded_runs
    [run_groups] = sections.values()
    assert [list(run_group.varied) for run_group in run_groups] == [["files"], ["files"]]


@pytest.mark.parametrize("launcher", ["parallel", "submitit_local"])
def test_launcher_jobs_share_a_new_cache(launcher, monkeypatch):
    monkeypatch.setenv("CURLRUN_CACHE", str(Path("cache").resolve()))
    process = run_module(f"+launch={launcher}", "+experiment=wiki3029_cpu", "seed=0,1", *QUICK_OVERRIDES)
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.count(" finished ") == 2
    assert len(read_results()) == 2


def test_sweep_waits_for_other_jobs_after_one_is_killed(monkeypatch, capsys):
    # The second job continues only after the launcher has raised for the first.
    Path("fatal.py").write_text(
        "import os, pathlib, time, curlrun\n"
        "class Loss(curlrun.BlockLoss):\n"
        "    def check(self, blocks):\n"
        "        if self.k == 1:\n"
        "            os.kill(os.getpid(), 9)\n"
        "        while not pathlib.Path('launcher_raised').exists():\n"
        "            time.sleep(0.1)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=os.pathsep)
    wait_for_jobs = sweeps._wait_for_submitit_jobs

    def release_and_wait_for_jobs(hydra_config):
        Path("launcher_raised").touch()
        wait_for_jobs(hydra_config)

    monkeypatch.setattr(sweeps, "_wait_for_submitit_jobs", release_and_wait_for_jobs)
    monkeypatch.setattr(submitit.Job, "_results_timeout_s", 1)
    with pytest.raises(SystemExit, match=r"1 of 2 jobs failed\.\nJob 0: The launcher lost the job"):
        call_main("+launch=submitit_local", "++objective._target_=fatal.Loss", "objective.k=1,2", *QUICK_OVERRIDES)
    output = capsys.readouterr().out
    assert "did not end" in output
    assert " finished " in output
    assert not list(Path().rglob(".jobs-*"))


def test_sweep_waits_for_running_slurm_job(monkeypatch):
    Path("sacct").write_text("#!/bin/sh\nprintf 'JobID|State|NodeList\\n7_0|FAILED|node\\n7_1|RUNNING|node\\n'")
    Path("sacct").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    hydra_config = compose_hydra_config(["+launch=slurm", "++hydra.launch_id=test"]).hydra
    lost_job, running_job = (submitit.SlurmJob(hydra_config.launcher.submitit_folder, f"7_{n}") for n in (0, 1))
    for job in (lost_job, running_job):
        job.paths.folder.mkdir(parents=True)
        job.paths.submitted_pickle.touch()
    threading.Timer(1.5, running_job.paths.result_pickle.touch).start()
    sweeps._wait_for_submitit_jobs(hydra_config)
    assert running_job.paths.result_pickle.exists()


def test_sweep_reports_job_that_is_lost_before_it_starts():
    Path("blocked").touch()  # Hydra cannot create the second job's directory
    first_job, second_job = run_sweep(["name=first,blocked", "hydra.sweep.dir=${name}", *QUICK_OVERRIDES])
    assert first_job.state == "finished"
    assert second_job.index == 1
    assert "File exists" in second_job.error


def test_sweep_accepts_settings_of_the_experiments_components():
    overrides = "encoder.scale=0.5", "dataset.train_on=coarse", "objective.temperature=0.2", "eval.trained=false"
    call_main("+sweep=table1", "sweep.recipe=cpu", "seed=0", *overrides, *QUICK_OVERRIDES, "train.batch_size=12")
    assert [results["config"]["encoder"]["scale"] for results in read_results().values()] == [0.5, 0.5]


@pytest.mark.parametrize(("sweep", "max_items_per_block"), [("table2", 11), ("noise", 6)])
@pytest.mark.parametrize("recipe", ["paper", "best", "cpu"])
def test_sweep_negatives_fit_in_batch_of_largest_blocks(sweep, max_items_per_block, recipe):
    settings = compose_hydra_config([f"+sweep={sweep}"]).sweep
    for dataset, k in settings.k[recipe].items():
        assert k < settings.batch_size[recipe][dataset] // max_items_per_block


def test_sweeper_receives_metric_of_each_job(capsys, monkeypatch):
    Path("spy.py").write_text(
        "from hydra.experimental.callback import Callback\n"
        "class Spy(Callback):\n"
        "    def on_job_end(self, config, job_return, **_):\n"
        "        print('returned', repr(job_return.return_value))\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    run_sweep(["objective.k=1,0", "+hydra.callbacks.spy._target_=spy.Spy", *QUICK_OVERRIDES])
    [results] = read_results().values()
    expected = [repr(results["metrics"]["top-1"]["mu-5-unseen"]), "0.0"]
    assert re.findall("returned (.*)", capsys.readouterr().out) == expected


def test_validation_sweep_prints_command_for_best_setting(capsys):
    grid = "train.lr=1e-6,1e-5,0.01,0", "seed=0,1", "eval.figure=avg-2/mu", "name=my run", "hydra.sweep.dir=my runs"
    with pytest.raises(SystemExit, match="2 of 8 jobs failed"):
        call_main("-m", *grid, "eval.split=val", *QUICK_OVERRIDES, "train.steps=20")
    output = capsys.readouterr().out
    best_runs = [results for results in read_split_results("val") if results["config"]["train"]["lr"] == 0.01]
    mean = sum(results["metrics"]["avg-2"]["mu"] for results in best_runs) / 2
    assert f"Best of 3 on validation data: train.lr=0.01, with avg-2/mu {mean:.2f}." in output
    assert "train.lr=0.01 is at the grid's edge" in output
    assert not read_split_results("test")

    call_main(*shlex.split(re.search("on test data: python -m curlrun (.*)", output)[1]))
    assert "Best of" not in capsys.readouterr().out
    configs = [results["config"] for results in read_split_results("test")]
    actual = sorted((config["seed"], config["name"], config["train"]["lr"]) for config in configs)
    assert actual == [(seed, "my run", 0.01) for seed in range(3)]
    assert len(read_results("my runs")) == 9


def test_tune_compares_custom_loss_with_built_in_loss():
    Path("custom_loss.py").write_text(
        "import curlrun\n"
        "class Pull(curlrun.Objective):\n"
        "    def __init__(self, weight: float):\n"
        "        super().__init__()\n"
        "        self.weight = weight\n"
        "    def forward(self, z, mask):\n"
        "        return self.weight * (z[:, 0] - z[:, 1]).square().mean()\n"
    )
    overrides = *QUICK_OVERRIDES, "train.steps=15", "seed=0,1"
    call_main("tune", "objective.temperature=0.1,100,0", *overrides)
    process = run_module(
        "objective._target_=custom_loss.Pull", "objective.weight=1,-1", *overrides, module="curlrun.tune"
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert len(read_split_results("val")) == 4
    assert len(read_split_results("test")) == 4
    assert re.search(r"Paired differences.*\nPull weight=-?1 +block T=.* 2 +-\d+\.\d\d ± ", process.stdout, re.DOTALL)


def test_tune_fails_if_every_job_of_the_grid_fails():
    with pytest.raises(SystemExit, match=r"2 of 2 jobs failed\.\nJob 0: .*train\.lr"):
        call_main("tune", "train.lr=0,-1", *QUICK_OVERRIDES)
