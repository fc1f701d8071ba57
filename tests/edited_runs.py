"""Stored runs for tests of reports and tuning: edited copies of one real run's results."""

import copy
import json
import tempfile
from functools import cache
from pathlib import Path

from synthetic_data import QUICK_OVERRIDES

import curlrun

VALIDATION_SPLIT = {"data.split": "val", "config.eval.split": "val"}


@cache
def compute_template_results():
    with tempfile.TemporaryDirectory() as directory:
        return curlrun.run(*QUICK_OVERRIDES, "eval.theory=true", "eval.trained=false", folder=directory)


def write_run(accuracy, changes, grid=None):
    """Store a run under `runs/`, with `changes` by dotted path, and return its directory.

    Its primary metric is `accuracy`, and its top-1 μ is 100 − `accuracy`.
    """
    results = copy.deepcopy(compute_template_results())
    results["metrics"]["top-1"] |= {"mu-5-unseen": accuracy, "mu": 100 - accuracy}
    for path, value in changes.items():
        *parent_keys, key = path.split(".")
        parent = results
        for parent_key in parent_keys:
            parent = parent.setdefault(parent_key, {})
        parent[key] = value
    directory = Path("runs", f"{len(list(Path().glob('runs/*'))):02}")
    directory.mkdir(parents=True)
    (directory / "results.json").write_text(json.dumps(results))
    if grid:
        (directory / "grid.json").write_text(grid.model_dump_json())
    return directory
