import shutil

import numpy as np
import pytest
import synthetic_data
import torch

from curlrun import CurlrunError, FewShotClassifier, load_classifier
from curlrun.few_shot import fine_tuning, learner
from curlrun.few_shot.class_names import add_name_prior, compute_name_scores, shift_names_without_items
from curlrun.few_shot.head import fit_head, merge_duplicates


def create_descriptions(class_count):
    """Return, by label, a text that consists of several texts of the class."""
    texts, labels = synthetic_data.generate_intents(class_count, 6, seed=7)
    return {label: " ".join(np.array(texts)[np.array(labels) == label]) for label in np.unique(labels).tolist()}


def test_compute_name_scores_ignores_an_offset_of_all_names():
    x, y = synthetic_data.generate_blobs([20] * 3, noise_std=0.1)
    names = np.stack([x[y == index].mean(0) for index in range(3)]) + 100
    assert compute_name_scores(names, x).argmax(1).tolist() == y.tolist()


def test_shift_names_without_items_moves_only_those_names():
    embeddings = np.array([[1.0, 0], [3, 0], [2, 10], [7, 10]])
    shifted = shift_names_without_items(embeddings, np.array([0, 0, 0, 1]), np.array([False, False, True, True]))
    assert shifted.tolist() == [[1, 0], [3, 0], [2, 10], [7, 0]]


def test_add_name_prior_turns_the_boundary_towards_the_names():
    x = np.array([[-1.0, -1], [-1, -1.1], [1, 1], [1, 1.1]])
    data = merge_duplicates(x, np.array([0, 0, 1, 1]), np.arange(4))
    head = fit_head(data, 100, should_select=False).head
    query = torch.tensor([[1.0, -1.3]])
    assert head(query)[0].argmax() == 0
    add_name_prior(head, np.array([[-1.0, 0], [1, 0]]), data)
    assert head(query)[0].argmax() == 1


@pytest.mark.parametrize("tune", [False, True])
def test_fit_without_labels_learns_from_descriptions(tune):
    torch.manual_seed(0)
    synthetic_data.save_tiny_transformer()
    texts, labels = synthetic_data.generate_intents(3, 40)
    FewShotClassifier("bert", names=create_descriptions(3), tune=tune).fit(texts).save("model")
    classifier = load_classifier("model")
    assert classifier.score(texts, labels) > 0.6
    assert classifier.tuned_ == tune
    assert classifier.used_["labelled"] == 0
    assert "no item is labelled" in str(classifier.forecast_)


def test_fit_without_labels_accepts_one_text():
    synthetic_data.save_tiny_transformer()
    classifier = FewShotClassifier("bert", names=["sports", "politics"]).fit(["a text"])
    assert np.isfinite(classifier.predict_proba(["another text"])).all()


@pytest.mark.parametrize("class_index", [0, 2])
def test_fit_predicts_a_class_that_has_only_a_description(class_index):
    torch.manual_seed(0)
    synthetic_data.save_tiny_transformer()
    texts, labels = map(np.array, synthetic_data.generate_intents(3, 12))
    descriptions = create_descriptions(3)
    label = sorted(descriptions)[class_index]
    is_labelled = labels != label
    classifier = FewShotClassifier("bert", names=descriptions, tune=False).fit(texts[is_labelled], labels[is_labelled])
    assert np.mean(classifier.predict(texts[~is_labelled]) == label) > 0.5
    assert set(classifier.forecast_.recalls) == set(descriptions) - {label}


def test_fit_rejects_a_class_with_neither_items_nor_words():
    synthetic_data.save_tiny_transformer()
    with pytest.raises(CurlrunError, match="'c3' has no labelled item"):
        FewShotClassifier("bert", names=["sports", "c3"]).fit(["a text", "another text"])


def test_fit_with_unlabelled_texts_tunes_once_for_each_fold_and_once_on_all_labels(monkeypatch):
    calls = []
    monkeypatch.setattr(learner, "tune_encoder", lambda encoder, *_: calls.append(encoder) or encoder)
    monkeypatch.setattr(learner.CrossValidationResult, "is_no_worse", lambda *_: False)
    monkeypatch.setattr(learner.CrossValidationResult, "is_significantly_worse", lambda *_: False)
    synthetic_data.save_tiny_transformer()
    pool, _ = synthetic_data.generate_intents(4, 20, seed=1)
    FewShotClassifier("bert").fit(*synthetic_data.generate_intents(), pool)
    assert len(calls) == 6


@pytest.mark.parametrize(("quality", "expected"), [("default", "bert"), ("best", "larger")])
def test_quality_selects_the_default_model(monkeypatch, quality, expected):
    synthetic_data.save_tiny_transformer()
    shutil.copytree("bert", "larger")
    monkeypatch.setattr(fine_tuning, "select_default_model", lambda *_: "bert")
    monkeypatch.setitem(fine_tuning.LARGER_MODELS, "bert", "larger")
    classifier = FewShotClassifier(tune=False, quality=quality).fit(*synthetic_data.generate_intents())
    assert classifier.fitted_.base_model == expected


@pytest.mark.parametrize(("name", "expected_prefix"), [("e5-small-v2", "query: "), ("e5-other", "")])
def test_load_initial_encoder_gives_e5_its_prefix(tmp_path, name, expected_prefix):
    synthetic_data.save_tiny_transformer()
    (tmp_path / "bert").rename(name)
    encoder, _ = fine_tuning.load_initial_encoder(name, ["a text"], torch.device("cpu"))
    assert encoder.module.prefix == expected_prefix


@pytest.mark.parametrize("names", [{0: "w1 w2", 1: None, 2: "w3 w4"}, ["card", "loan", "savings"]])
def test_refit_of_a_loaded_classifier_keeps_descriptions_and_classes_without_items(names):
    synthetic_data.save_tiny_transformer()
    texts, _ = synthetic_data.generate_intents(2, 3)
    labels = list(names)[:2] * 3
    FewShotClassifier("bert", names=names, tune=False).fit(texts, labels).save("model")
    classifier = load_classifier("model")
    assert classifier.names == names
    assert classifier.fit(texts, labels).classes_.tolist() == list(names)
