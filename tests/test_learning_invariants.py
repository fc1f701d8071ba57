"""Properties of the losses, optimisers and classifiers that an accuracy threshold cannot detect."""

from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import synthetic_data
import torch

import curlrun

TINY_BERT = Path(__file__).parent / "fixtures/format-1/data/bert"


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
@pytest.mark.parametrize(("k", "block_count"), [(1, 3), (2, 7), ("all", 4)])
def test_block_loss_gradient_matches_finite_differences(k, block_count, loss):
    z = torch.from_numpy(np.random.default_rng(0).normal(size=(block_count, 3, 2))).requires_grad_()
    mask = torch.ones(block_count, 3, dtype=torch.bool)
    mask[0, 2] = False
    block_loss = curlrun.BlockLoss(k, loss)
    assert torch.autograd.gradcheck(lambda embeddings: block_loss(embeddings, mask), z)


def test_embedding_lr_sets_step_size_of_word_vectors(run):
    """AdamW's first step changes each weight by the learning rate."""
    synthetic_data.write_articles(Path("articles"), 6, 20)
    overrides = "+experiment=texts dataset.path=articles encoder.word_dim=8 eval.trained=false train.warmup=0".split()
    overrides += "train.precision=float32 train.weight_decay=0 train.lr=0.001 train.embedding_lr=0.03".split()
    run(*overrides, "train.steps=0", folder="initial")
    run(*overrides, "train.steps=1", folder="trained")
    update = curlrun.load("trained").words().vectors - curlrun.load("initial").words().vectors
    assert float(abs(update).max()) == pytest.approx(0.03, rel=1e-3)


def test_mean_classifier_is_invariant_to_class_size():
    features = np.array([[1.0, 0.0]] * 9 + [[0.0, 1.0]])
    classifier = curlrun.MeanClassifier().fit(features, ["majority"] * 9 + ["minority"])
    assert classifier.predict([[0.4, 0.6]]).tolist() == ["minority"]


def test_pseudo_labels_change_the_head_and_not_the_tuned_encoder(monkeypatch):
    monkeypatch.setattr("curlrun.few_shot.cross_validation.CrossValidationResult.is_no_worse", lambda *_: True)
    texts, labels = synthetic_data.generate_intents(3, 6)
    unlabelled_texts, _ = synthetic_data.generate_intents(3, 12, 1)
    baseline, classifier = (
        curlrun.FewShotClassifier(str(TINY_BERT), tune=True, forecast=False, device="cpu").fit(texts, labels, pool)
        for pool in (None, unlabelled_texts)
    )
    np.testing.assert_allclose(classifier.transform(texts), baseline.transform(texts), atol=1e-5)
    assert np.abs(classifier.predict_proba(texts) - baseline.predict_proba(texts)).max() > 1e-3


def test_forecast_widens_binomial_interval_for_overlapping_folds():
    forecast = curlrun.FewShotClassifier(device="cpu").fit(*synthetic_data.generate_blobs([20] * 3, 4, 2.0)).forecast_
    correct_count = round(forecast.accuracy / 100 * forecast.tested)
    interval = scipy.stats.binomtest(correct_count, forecast.tested).proportion_ci()
    width_ratio = (forecast.high - forecast.low) / (100 * (interval.high - interval.low))
    assert width_ratio == pytest.approx(1.45, abs=0.03)
