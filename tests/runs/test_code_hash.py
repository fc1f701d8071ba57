"""A result belongs to the code that produced it: sweeps, resumed runs and reports."""

import importlib
import re
import shlex
import shutil
import signal
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from helpers import call_main, read_results
from synthetic_data import QUICK_OVERRIDES

import curlrun
from curlrun.cli import sweeps
from curlrun.cli.config import compose_config
from curlrun.errors import Interrupted
from curlrun.experiment import resume
from curlrun.experiment.code_hash import hash_code, hash_run_code
from curlrun.objectives import block
from curlrun.reporting import run_report
from curlrun.reporting.run_discovery import find_run_groups
from curlrun.training.trainer import Trainer

LOSS_SOURCE = """
import curlrun
from . import constants

class Pull(curlrun.Objective):
    def forward(self, z, mask):
        from my_distances import compute_distance
        return constants.SIGN * compute_distance(z[:, 0], z[:, 1])

if __name__ == "__main__":
    from my_script import main
"""
SOURCES = {
    "my_parts/__init__.py": "",
    "my_parts/loss.py": LOSS_SOURCE,
    "my_parts/constants.py": "SIGN = 1\n",
    "my_parts/unused.py": "VALUE = 1\n",
    "my_distances.py": "def compute_distance(a, b):\n    return (a - b).square().mean()\n",
    "my_script.py": "raise RuntimeError('hashing imported this module')\n",
}
OVERRIDES = ["objective._target_=my_parts.loss.Pull", *QUICK_OVERRIDES, "eval.trained=false"]


@pytest.fixture(autouse=True)
def omit_plots(monkeypatch):
    monkeypatch.setattr(run_report, "iter_run_plots", lambda _: [])


def unload_user_modules():
    """Simulate a new process."""
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]
    importlib.invalidate_caches()


def edit_source(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))
    unload_user_modules()


def run_sweep(*overrides):
    return sweeps.run_sweep([*OVERRIDES, *overrides])


@pytest.fixture(autouse=True)
def user_modules(enter_temporary_directory, monkeypatch):
    Path("my_parts").mkdir()
    for path, source in SOURCES.items():
        Path(path).write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    unload_user_modules()
    yield
    unload_user_modules()


@pytest.fixture
def resume_command(monkeypatch):
    """The printed command of a run in `stopped` that received a signal during its second step."""
    train_step = Trainer.train_step

    def train_step_and_signal(self, host_batch):
        train_step(self, host_batch)
        if self.step == 2:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(Interrupted) as interruption:
        patch.setattr(Trainer, "train_step", train_step_and_signal)
        curlrun.run(*OVERRIDES, folder="stopped")
    return shlex.split(re.search("To resume: python -m curlrun (.*)", str(interruption.value))[1])


def test_code_hash_changes_only_with_imported_code():
    config = compose_config(*OVERRIDES)
    edits = [
        ("my_parts/loss.py", "z[:, 1]", "z[:, -1]", True),
        ("my_parts/constants.py", "1", "-1", True),
        ("my_distances.py", "square", "abs", True),
        ("my_parts/unused.py", "1", "2", False),
        ("my_parts/constants.py", "\n", "  # a comment\n\n", False),
    ]
    for path, old, new, expected in edits:
        previous_hash = hash_run_code(config)
        edit_source(path, old, new)
        assert (hash_run_code(config) != previous_hash) == expected, path


def test_code_hash_is_that_of_the_imported_version():
    config = compose_config(*OVERRIDES)
    expected = hash_run_code(config)
    Path("my_parts/constants.py").write_text("SIGN = -1\n")
    assert hash_run_code(config) == expected
    importlib.reload(sys.modules["my_parts.constants"])
    assert hash_run_code(config) != expected


def test_code_hash_covers_built_in_objective(monkeypatch):
    original_hash = hash_code([curlrun.BlockLoss])
    Path("block.py").write_text(Path(block.__file__).read_text() + "EDITED = True\n")
    monkeypatch.setattr(block, "__spec__", importlib.util.spec_from_file_location(block.__name__, "block.py"))
    assert hash_code([curlrun.BlockLoss]) != original_hash


def test_code_hash_covers_definitions_of_a_notebook(monkeypatch):
    notebook = type(sys)("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)

    def hash_after_cell(source):
        exec(source, vars(notebook))
        return hash_code([notebook.Loss])

    original_hash = hash_after_cell(
        "def scale(z): return 2 * z.mean()\nclass Loss:\n def forward(self, z): return scale(z)"
    )
    assert hash_after_cell("def plot(): pass\nmean = 1.0") == original_hash
    assert hash_after_cell("def scale(z): return 3 * z.mean()") != original_hash


def test_sweep_reruns_edited_code_and_report_separates_versions():
    [first_job] = run_sweep("seed=0")
    first_results = read_results()
    edit_source("my_parts/constants.py", "1", "-1")
    edited_jobs = run_sweep("seed=0,1")
    assert [job.state for job in edited_jobs] == ["finished", "finished"]
    assert edited_jobs[0].metric_value != first_job.metric_value
    assert first_results.items() <= read_results().items()

    sections, exclusions = find_run_groups(Path("outputs"))
    [groups] = sections.values()
    assert not exclusions
    assert sorted(len(group.runs) for group in groups) == [1, 2]
    assert [group.format_label() for group in groups] == [f"digits code={group.keys['code']}" for group in groups]

    edit_source("my_parts/constants.py", "-1", "1")
    [job] = run_sweep("seed=0")
    assert (job.state, job.run_directory) == ("skipped", first_job.run_directory)


def test_job_hashes_files_once_and_rerun_supersedes_earlier_run(monkeypatch):
    hashed_configs = []
    monkeypatch.setattr(resume, "_hash_external_files", hashed_configs.append)
    [first_job] = run_sweep()
    assert len(hashed_configs) == 1
    first_results = read_results()
    [second_job] = run_sweep("rerun=true")
    assert second_job.state == "finished"
    assert first_results.items() < read_results().items()
    _, [[excluded_directory, _]] = find_run_groups(Path(first_job.run_directory).parent)
    assert excluded_directory == Path(first_job.run_directory).name

    shutil.rmtree(first_job.run_directory)
    [job] = run_sweep()
    assert (job.state, job.run_directory) == ("skipped", second_job.run_directory)
    with pytest.raises(curlrun.CurlrunError, match="should be true or false"):
        compose_config("rerun=yes")


def test_printed_resume_command_accepts_custom_components(resume_command):
    call_main(*resume_command)
    [results] = read_results("stopped").values()
    assert results["training"]["code"] == hash_run_code(compose_config(*OVERRIDES))
    assert results["environment"]["numpy"] == version("numpy")


def test_resume_under_edited_code_records_both_hashes(resume_command):
    config = compose_config(*OVERRIDES)
    original_hash = hash_run_code(config)
    edit_source("my_parts/constants.py", "1", "-1")
    assert curlrun.run(*resume_command)["training"]["code"] == f"{original_hash}+{hash_run_code(config)}"


def test_requeued_job_of_rerun_keeps_its_directory(monkeypatch):
    run_job = sweeps._JobRunner.__call__
    monkeypatch.setattr(sweeps._JobRunner, "__call__", lambda *arguments: [run_job(*arguments), run_job(*arguments)][1])
    run_sweep("rerun=true")
    assert len(read_results()) == 1
