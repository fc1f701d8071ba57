"""A classifier's cross-validated estimates, compared with its measured results on Gaussian classes."""

import contextlib
import copy
from dataclasses import replace

import numpy as np
import pytest
import synthetic_data
import torch
from synthetic_data import generate_blobs

from curlrun import CurlrunError, FewShotClassifier
from curlrun.few_shot import learner
from scripts.few_shot import compute_calibration_error

CLASS_COUNT = 30
DIM = 24
NOISE_STD = 1.0


@pytest.fixture(scope="module")
def classifiers():
    """Classifiers that are fitted to independent samples of 5 items per class."""
    return [
        FewShotClassifier(seed=seed).fit(*generate_blobs([5] * CLASS_COUNT, DIM, NOISE_STD, seed)) for seed in range(40)
    ]


@pytest.fixture(scope="module")
def evaluation_set():
    return generate_blobs([100] * CLASS_COUNT, DIM, NOISE_STD, seed=1000)


def test_forecast_interval_covers_accuracy(classifiers, evaluation_set):
    is_covered = [
        classifier.forecast_.low <= 100 * classifier.score(*evaluation_set) <= classifier.forecast_.high
        for classifier in classifiers
    ]
    assert np.mean(is_covered) >= 0.9
    assert max(classifier.forecast_.high - classifier.forecast_.low for classifier in classifiers) < 20


def test_answer_confidence_is_calibrated(classifiers, evaluation_set):
    x, y = evaluation_set
    all_answers = [classifier.answer(x) for classifier in classifiers]
    assert np.mean([compute_calibration_error(answers.confidence, answers.label == y) for answers in all_answers]) < 5


def test_answer_meets_precision_by_abstaining(classifiers, evaluation_set):
    x, y = evaluation_set
    all_answers = []
    for classifier in classifiers:
        with contextlib.suppress(CurlrunError):  # the precision may be unattainable
            all_answers.append(classifier.answer(x, precision=0.95))
    assert len(all_answers) > 30
    assert np.mean([(answers.label == y).mean() for answers in all_answers]) < 0.93
    assert np.mean([(answers.label == y)[answers.answered].mean() >= 0.95 for answers in all_answers]) >= 0.9
    assert np.mean([answers.answered.mean() for answers in all_answers]) > 0.5


@pytest.mark.parametrize(
    ("precision", "message"),
    [(0.9999, r"precision=0.9999 exceeds 0\.9.* from 150 out-of-fold"), (95, "precision=95 must be between 0 and 1")],
)
def test_answer_rejects_invalid_precision(classifiers, evaluation_set, precision, message):
    with pytest.raises(CurlrunError, match=message):
        classifiers[0].answer(evaluation_set[0], precision)


def test_answer_flags_outliers_and_few_inliers(classifiers, evaluation_set):
    outliers = 3 * np.random.default_rng(0).normal(size=(200, DIM))
    assert (
        0.01 < np.mean([classifier.answer(evaluation_set[0]).out_of_scope.mean() for classifier in classifiers]) < 0.06
    )
    assert classifiers[0].answer(outliers).out_of_scope.mean() > 0.95
    assert classifiers[0].answer(outliers, 0.5).answered.mean() < 0.05


def test_forecast_is_chance_on_noise_with_duplicates_and_unlabelled_items():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 20))
    y = np.arange(200) % 4
    unlabelled = np.vstack([x, rng.normal(size=(300, 20))])
    classifier = FewShotClassifier().fit(np.tile(x, (3, 1)), np.tile(y, 3), unlabelled)
    assert classifier.forecast_.low < 25 < classifier.forecast_.high
    assert classifier.forecast_.tested == 200
    assert classifier.predict_proba(rng.normal(size=(500, 20))).max(1).mean() < 0.35


def test_forecast_is_withheld_with_few_labels():
    classifier = FewShotClassifier().fit(*generate_blobs([3, 3], noise_std=0.3))
    assert classifier.forecast_.accuracy is None
    assert "too few labels" in str(classifier.forecast_)
    assert 0.7 < classifier.predict_proba(generate_blobs([50, 50], noise_std=0.3, seed=1)[0]).max(1).mean() < 0.99


def test_forecast_tests_nothing_with_one_item_per_class():
    with pytest.warns(UserWarning, match="only one item"):
        classifier = FewShotClassifier().fit([[0, 1], [5, 2]], ["a", "b"])
    assert classifier.forecast_.tested == 0
    assert classifier.predict([[1, 1], [4, 2]]).tolist() == ["a", "b"]


def test_forecast_lists_confused_classes():
    x, y = generate_blobs([10] * 6, 16, 0.3)
    x[y == 4] = generate_blobs([10] * 6, 16, 0.3, seed=1)[0][y == 1]
    forecast = FewShotClassifier().fit(x, np.array(list("abcdef"))[y]).forecast_
    assert [confusion[:2] for confusion in forecast.confusions] == [("b", "e")]
    assert "b and e" in str(forecast)


def test_cross_validation_excludes_each_fold_from_tuning(monkeypatch):
    index_sets = []
    tune_encoder = learner.tune_encoder

    def record_indices(encoder, inputs, class_groups, *arguments):
        index_sets.append(set(class_groups.index))
        return tune_encoder(encoder, inputs, class_groups, *arguments)

    synthetic_data.save_tiny_transformer()
    monkeypatch.setattr(learner, "tune_encoder", record_indices)
    classifier = FewShotClassifier("bert").fit(*synthetic_data.generate_intents(8))
    *fold_index_sets, final_indices = index_sets
    assert classifier.tuned_
    assert final_indices == set(range(40))
    assert classifier.forecast_.tested == 40
    assert sorted(index for indices in fold_index_sets for index in final_indices - indices) == list(range(40))


def test_cross_validation_rejects_harmful_tuning(monkeypatch):
    def zero_top_layer(encoder, *_):
        module = copy.deepcopy(encoder.module)
        torch.nn.init.zeros_(module.body.encoder.layer[-1].output.LayerNorm.weight)
        return replace(encoder, module=module)

    synthetic_data.save_tiny_transformer()
    texts, labels = synthetic_data.generate_intents(8, 10)
    frozen = FewShotClassifier("bert", tune=False).fit(texts, labels)
    monkeypatch.setattr(learner, "tune_encoder", zero_top_layer)
    classifier = FewShotClassifier("bert").fit(texts, labels)
    assert not classifier.tuned_
    assert classifier.forecast_ == frozen.forecast_
    assert np.array_equal(classifier.predict_proba(texts), frozen.predict_proba(texts))
