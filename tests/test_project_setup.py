"""The Makefile and the settings in pyproject.toml."""

import os
import shlex
import shutil
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from synthetic_data import PROJECT_ROOT

PROJECT = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
DEPRECATION_CATEGORIES = [DeprecationWarning, PendingDeprecationWarning, FutureWarning]
requires_make = pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")


def run_make(*arguments, **environment):
    """Run make without the variables of an enclosing `make test`."""
    command = ["make", "--no-print-directory", "-f", str(PROJECT_ROOT / "Makefile"), *arguments]
    environment = {"PATH": os.environ["PATH"]} | environment
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def write_shell_script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@requires_make
@pytest.mark.parametrize("target", ["run", "table1"])
def test_makefile_forwards_every_override(target):
    overrides = ["objective=supcon", "+experiment=gaussian", "train.steps=3", "name=it's ${seed}"]
    process = run_make("--dry-run", target, "PY=python", "RECIPE=cpu", *overrides)
    arguments = [argument.removesuffix(";") for argument in shlex.split(process.stdout)]
    assert set(overrides) <= set(arguments)
    assert "RECIPE=cpu" not in arguments


@requires_make
@pytest.mark.parametrize("datasets", ["cifar", "cifar100 wiki", "imdb", ""])
@pytest.mark.parametrize("target", ["table1", "losses"])
def test_makefile_rejects_data_that_selects_no_job(target, datasets):
    process = run_make(target, "PY=echo", f"DATA={datasets}")
    assert process.returncode != 0
    assert f"DATA={datasets}" in process.stderr
    assert process.stdout == ""


@requires_make
def test_makefile_does_not_echo_recipes():
    assert run_make("run", "PY=true").stdout == ""


@requires_make
def test_makefile_finds_python_when_the_pinned_version_is_missing():
    Path(".python-version").write_text("3.14")
    Path("pyproject.toml").touch()
    for name in ("python3", "python3.14", "python3.15"):
        write_shell_script(Path("shims", name), f'test -f .python-version && exit 1; exec "{sys.executable}" "$@"')
    process = run_make("--dry-run", "run", PATH=f"{Path('shims').resolve()}:{os.environ['PATH']}")
    assert f"{sys.executable} -m venv .venv" in process.stdout


@pytest.mark.parametrize("category", DEPRECATION_CATEGORIES)
@pytest.mark.parametrize("module", ["curlrun.pipeline", "scripts.api", __name__])
def test_pytest_raises_deprecations_of_project_calls(category, module):
    with pytest.raises(category):
        warnings.warn_explicit("deprecated", category, "caller.py", 1, module=module)


def test_dependencies_have_lower_bounds():
    groups = [PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()]
    requirements = [Requirement(line) for group in groups for line in group]
    unbounded_names = {requirement.name for requirement in requirements if ">=" not in str(requirement.specifier)}
    assert unbounded_names == {"curlrun"}


@pytest.mark.parametrize(("name", "python_version"), [("onnxruntime", "3.15")])
def test_dependencies_exclude_libraries_without_a_build(name, python_version):
    requirements = [Requirement(line) for group in PROJECT["optional-dependencies"].values() for line in group]
    [marker] = [requirement.marker for requirement in requirements if requirement.name == name]
    assert not marker.evaluate({"python_version": python_version})


def test_citation_has_the_package_version():
    assert yaml.safe_load((PROJECT_ROOT / "CITATION.cff").read_text(encoding="utf-8"))["version"] == PROJECT["version"]
