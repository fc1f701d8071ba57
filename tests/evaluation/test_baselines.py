import numpy as np
import pytest
import torch
from synthetic_data import generate_blobs

import curlrun
from curlrun.config.schema import EvalConfig
from curlrun.encoders.embedding import Embedder, Loader
from curlrun.experiment import baselines
from curlrun.experiment.baselines import compute_baselines


def evaluate_raw_features(scale):
    x, group_ids = generate_blobs([40] * 5, 6, 1.5)
    dataset = curlrun.dataset_from("blobs", (x * scale).astype(np.float32), group_ids, "test")
    return compute_baselines(dataset, None, EvalConfig(), seed=0)["raw features"]["metrics"]


@pytest.mark.parametrize("scale", [2.0**-30, 2.0**30])
def test_raw_baseline_is_invariant_to_feature_scale(scale):
    assert evaluate_raw_features(scale) == evaluate_raw_features(1.0)


class CountingIdentity(curlrun.Encoder):
    dim = 6
    item_count = 0

    def forward(self, x):
        self.item_count += len(x)
        return x


def evaluate_untrained_encoder(**settings):
    x, group_ids = generate_blobs([3000, 500, 500], 6, 1.0)
    dataset = curlrun.dataset_from("blobs", x.astype(np.float32), group_ids, "test")
    encoder = CountingIdentity()
    embedder = Embedder(encoder, None, Loader(dataset.items, torch.device("cpu")), torch.float32)
    scores = compute_baselines(dataset, embedder, EvalConfig(draws=2, **settings), seed=0)["untrained"]
    return scores, encoder.item_count


def test_untrained_baseline_of_a_large_task_uses_a_sample(monkeypatch):
    expected, _ = evaluate_untrained_encoder()
    monkeypatch.setattr(baselines, "MAX_UNSAMPLED_ITEM_COUNT", 1000)
    monkeypatch.setattr(baselines, "MAX_TEST_COUNT", 400)
    monkeypatch.setattr(baselines, "MAX_SAMPLED_CLASS_SIZE", 200)
    actual, item_count = evaluate_untrained_encoder()
    assert item_count == 3 * 200 + 400
    assert actual["test_sample_size"] == 400
    assert "test_sample_size" not in expected
    row = actual["metrics"]["top-1"]
    assert row["mu"] == pytest.approx(expected["metrics"]["top-1"]["mu"], abs=row["mu-ci95"])
    assert "tr" not in row


def test_untrained_baseline_is_not_sampled_for_neighbour_metrics(monkeypatch):
    expected, _ = evaluate_untrained_encoder(neighbours=[1])
    monkeypatch.setattr(baselines, "MAX_UNSAMPLED_ITEM_COUNT", 1000)
    assert evaluate_untrained_encoder(neighbours=[1])[0] == expected
