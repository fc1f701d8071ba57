from pathlib import Path

import numpy as np
import pytest
import synthetic_data

from curlrun.reporting.run_summary import describe_comparison


def train_on_vectors(run, x, group_ids):
    np.savez("v.npz", x=x, group=group_ids)
    overrides = "+experiment=vectors", "dataset.path=v.npz", "eval.baselines=true", "eval.draws=20", "train.steps=60"
    return run(*overrides, folder="trained")


def build_scores(**columns):
    return {"metrics": {"top-1": {key.replace("_", "-"): value for key, value in columns.items()}}}


def test_comparison_precedes_the_tables(run, capsys):
    x, group_ids = synthetic_data.generate_blobs([40] * 40, 6, 0.3)
    results = train_on_vectors(run, np.hstack([x, np.random.default_rng(0).normal(size=(1600, 60))]), group_ids)
    output = capsys.readouterr().out
    assert output.index("beats the baselines") < output.index("Accuracy")
    assert "--model trained\n" in output
    page = Path("trained/run.html").read_text()
    assert page.index("beats the baselines") < page.index("<table")
    results["config"]["encoder"]["_target_"] = "my_parts.Spectrum"
    assert describe_comparison(results, "trained")[1].endswith("OUTPUT.npy --encoder-class my_parts.Spectrum")


def test_comparison_is_inconclusive_on_noise(run):
    results = train_on_vectors(run, np.random.default_rng(0).normal(size=(1600, 20)), np.arange(1600) % 40)
    assert "not clearly better" in describe_comparison(results, "")[0]


@pytest.mark.parametrize(
    ("gap", "expected_finding", "expected_advice"),
    [
        (9, "beats", "--model RUN"),
        (1, "not clearly better", "+experiment=table_pretrained"),
        (-9, "do not use it", "+experiment=table_pretrained"),
    ],
)
def test_comparison_uses_best_baseline_and_unseen_shots(gap, expected_finding, expected_advice):
    results = build_scores(mu_5=99, mu_5_unseen=50 + gap, mu_5_unseen_ci95=2) | {
        "baselines": {"untrained": build_scores(mu_5=10), "TF-IDF": build_scores(mu_5=50, mu_5_ci95=2)},
        "data": {"benchmark": None, "kind": "text"},
        "config": {"eval": {"shots": 5}, "dataset": {"_target_": "table"}, "encoder": {"_target_": "gru"}},
    }
    finding, advice = describe_comparison(results, "RUN")
    assert expected_finding in finding
    assert "(TF-IDF: 50.0%)" in finding
    assert expected_advice in advice
    results["data"]["benchmark"] = "imdb"
    assert not describe_comparison(results, "RUN")
