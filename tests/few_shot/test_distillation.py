"""The static student of `fast=True`: its accuracy, its storage, and the honesty of its forecast."""

from dataclasses import replace

import numpy as np
import pytest
import synthetic_data
import torch

from curlrun import FewShotClassifier, load_classifier
from curlrun.data.conversion import convert_items
from curlrun.encoders.base import build_encoder, construct_encoder
from curlrun.encoders.static import StaticWords
from curlrun.encoders.word_table import MeanWords
from curlrun.few_shot import distillation, student
from curlrun.inference.trained import TrainedEncoder

TEXTS, LABELS = synthetic_data.generate_intents(3, 8)
POOL = synthetic_data.generate_intents(3, 60, seed=1)[0]
TEST_TEXTS, TEST_LABELS = synthetic_data.generate_intents(3, 40, seed=2)


def create_word_encoder(texts):
    torch.manual_seed(0)
    settings = {"dim": None, "word_dim": 64, "min_count": 1, "start_scale": 1.0}
    module = build_encoder(MeanWords, settings, convert_items(texts), np.arange(len(texts)))
    return TrainedEncoder(module, 1.0, "text", [], torch.device("cpu"))


def test_student_of_a_transformer_is_accurate_and_is_stored_like_any_classifier():
    torch.manual_seed(0)
    synthetic_data.save_tiny_transformer()
    classifier = FewShotClassifier("bert", tune=False, forecast=False, fast=True).fit(TEXTS, LABELS, POOL)
    classifier.save("model")
    loaded = load_classifier("model")
    assert type(loaded.encoder_.module) is StaticWords
    assert loaded.score(TEST_TEXTS, TEST_LABELS) > 0.8
    assert loaded.forecast_ == classifier.forecast_
    np.testing.assert_allclose(loaded.predict_proba(TEST_TEXTS), classifier.predict_proba(TEST_TEXTS))
    np.testing.assert_allclose(loaded.predict_proba([""]), [[1 / 3] * 3], atol=1e-6)
    assert loaded.fitted_.find_training_items([TEXTS[0], "t7w1 t8w2"]).tolist() == [True, False]


def test_student_learns_words_that_occur_only_in_unlabelled_texts():
    pool = [f"{text} marker{index // 60}" for index, text in enumerate(POOL)]
    classifier = FewShotClassifier(create_word_encoder(POOL), fast=True).fit(TEXTS, LABELS, pool)
    assert classifier.predict(["marker0", "marker1", "marker2"]).tolist() == ["c0", "c1", "c2"]
    assert classifier.forecast_.low < 100 * classifier.score(TEST_TEXTS, TEST_LABELS) <= classifier.forecast_.high


def test_forecast_is_chance_on_random_labels_that_the_student_memorises(monkeypatch):
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{word}" for word in rng.integers(2000, size=6)) for _ in range(80)]
    labels = rng.permutation(80) % 2
    training_sets = []

    def record_texts(encoder, student_texts, probabilities):
        training_sets.append(set(student_texts))
        return student.fit_student(encoder, student_texts, probabilities)

    monkeypatch.setattr(distillation, "fit_student", record_texts)
    classifier = FewShotClassifier(create_word_encoder(texts), fast=True).fit(texts, labels, list(texts))
    assert classifier.score(texts, labels) > 0.95
    assert classifier.forecast_.accuracy == pytest.approx(50, abs=15)
    assert not classifier.forecast_.is_above_chance
    assert not set(texts) & set.intersection(
        *training_sets
    )  # each is absent from one fold's student, as a pool text too


@pytest.mark.filterwarnings("ignore:The encoder reads only part")
def test_static_words_matches_mean_words():
    encoder = create_word_encoder([*POOL, "fin café"])
    module = construct_encoder(StaticWords, {"derived": encoder.module.arguments["derived"]})
    module.load_state_dict(encoder.module.state_dict())
    texts = ["", "ﬁn, CAFE\u0301 unseen", " ", *TEST_TEXTS[:3], " ".join(POOL)]
    np.testing.assert_allclose(replace(encoder, module=module).embed(texts), encoder.embed(texts), atol=1e-6)


def test_student_projects_the_scores_of_many_classes(monkeypatch):
    monkeypatch.setattr(student, "MAX_SCORE_DIM", 2)  # the centred scores of 3 classes have rank 2
    probabilities = np.eye(3, dtype=np.float32).repeat(60, 0)
    encoder, head = student.fit_student(create_word_encoder(POOL), POOL, probabilities)
    predictions = head(torch.from_numpy(encoder.embed(TEST_TEXTS)))[0].argmax(1).numpy()
    assert encoder.module.dim == 2 + student.TOPIC_DIM
    assert np.mean(predictions == np.arange(3).repeat(40)) > 0.9


def test_student_is_distilled_from_class_names_without_a_forecast():
    names = {f"c{topic}": " ".join(f"t{topic}w{index}" for index in range(6)) for topic in range(3)}
    classifier = FewShotClassifier(create_word_encoder(POOL), names=names, fast=True).fit(POOL)
    assert classifier.score(TEST_TEXTS, TEST_LABELS) > 0.8
    assert classifier.forecast_.accuracy is None
