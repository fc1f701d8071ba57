"""The keys that `curlrun judge` may change."""

import re

import pytest
from helpers import call_main, read_results


def test_judge_rejects_keys_that_describe_training(run):
    run("objective=supervised", folder="run")
    for override in ["seed=1", "dataset.noise=0.9", "dataset.blocks=3", "dataset.disjoint=true", "dataset.labels=2"]:
        with pytest.raises(SystemExit, match=re.escape(override.partition("=")[0]) + " cannot change"):
            call_main("judge", "run", override)
    assert not read_results("run/judged")


def test_judge_keeps_training_keys_when_dataset_is_replaced(run):
    run("dataset.noise=0.2", "dataset.blocks=30", folder="run")
    call_main("judge", "run", "dataset=digits", "dataset.labels=10", "seed=0")
    [results] = read_results("run/judged").values()
    assert [results["config"]["dataset"][key] for key in ("noise", "blocks", "labels")] == [0.2, 30, 10]
