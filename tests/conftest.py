import gc
import os
import re

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ |= {"OMP_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1"}

import hypothesis
import pytest
import synthetic_data
import torch

import curlrun
from curlrun.reporting import formats

gc.set_threshold(50_000)  # as the command does: a full collection visits the million objects of torch's import
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"
hypothesis.settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")

PATH_VARIABLES = {
    "CURLRUN_DATA": "",
    "CURLRUN_WIKI": "articles",
    "CURLRUN_VECTORS": "vectors.txt",
    "CURLRUN_CACHE": "cache",
    "WANDB_DATA_DIR": "wandb",
    "WANDB_CACHE_DIR": "wandb",
    "WANDB_CONFIG_DIR": "wandb",
    "NETRC": "no-netrc",
}


@pytest.fixture(scope="session", autouse=True)
def public_data(tmp_path_factory):
    """The root of synthetic data in the public datasets' layouts. Every path in the environment is set under it."""
    root = tmp_path_factory.mktemp("public")
    synthetic_data.write_cifar100(root)
    synthetic_data.write_imdb(root / "aclImdb")
    synthetic_data.write_articles(root / "articles")
    synthetic_data.write_word_vectors(root / "vectors.txt")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        for name, relative_path in PATH_VARIABLES.items():
            patch.setenv(name, str(root / relative_path))
        patch.setenv("WANDB_MODE", "disabled")
        yield root


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def seed_torch():
    """Random weights must not depend on which tests ran before."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def plot_cache():
    return {}


@pytest.fixture(autouse=True)
def reuse_rendered_plots(request, plot_cache, monkeypatch):
    """Outside tests/reporting, render plots that differ only in their digits once: that is a third of a short run."""
    if request.path.parent.name == "reporting":
        return
    render_plot = formats.render_plot

    def render_cached_plot(plot, file_format):
        key = re.sub(r"\d+", "0", repr(plot)), file_format
        if key not in plot_cache:
            plot_cache[key] = render_plot(plot, file_format)
        return plot_cache[key]

    monkeypatch.setattr(formats, "render_plot", render_cached_plot)


@pytest.fixture
def kernel_device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def run():
    """`curlrun.run` with `QUICK_OVERRIDES`."""
    return lambda *overrides, **options: curlrun.run(*synthetic_data.QUICK_OVERRIDES, *overrides, **options)
