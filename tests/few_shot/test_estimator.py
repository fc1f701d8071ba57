from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import synthetic_data
import torch
from helpers import run_python
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import check_estimator
from synthetic_data import generate_blobs, generate_intents

import curlrun
from curlrun import CurlrunError, FewShotClassifier, load_classifier
from curlrun.few_shot import fine_tuning
from curlrun.few_shot.cross_validation import CrossValidationResult

TRAINING_PACKAGES = ["training", "objectives", "samplers", "experiment", "reporting", "pipeline", "runs"]
SPLITTER_MODULES = ["curlrun.data.assemble", "curlrun.data.splits", "curlrun.data.copies"]
LIST_PREDICTION_IMPORTS = """
import sys
import curlrun

classifier = curlrun.load_classifier("model")
assert isinstance(classifier, curlrun.FewShotClassifier)
classifier.answer([[0, 0, 0, 0]], precision=0.5)
classifier.save("copy")
print(*sys.modules)
"""


def create_examples(kind):
    """Return a model directory (None for vectors), items and labels."""
    if kind == "vector":
        return None, generate_blobs([5] * 3)[0], np.repeat([3, 5, 8], 5)
    if kind == "text":
        return synthetic_data.save_tiny_transformer().partition("=")[2], *generate_intents()
    rng = np.random.default_rng(0)
    class_indices = np.repeat(np.arange(3), 3)
    images = [synthetic_data.generate_image(class_index, rng) for class_index in class_indices]
    return synthetic_data.save_tiny_dinov2().partition("=")[2], images, np.array(["猫", "=b", "c"])[class_indices]


@pytest.mark.filterwarnings("ignore")
def test_classifier_passes_scikit_learn_checks():
    check_estimator(FewShotClassifier())


def test_fit_is_invariant_to_feature_scale_and_offset():
    x, y = generate_blobs([6] * 3)
    transformed = x * [1, 1000, 0.001, 1] + [0, 0, 0, 1e9]
    expected = FewShotClassifier().fit(x, y).predict_proba(x)
    assert FewShotClassifier().fit(transformed, y).predict_proba(transformed) == pytest.approx(expected, abs=1e-3)


def test_fit_warns_about_singleton_class_and_predicts_it():
    x, y = generate_blobs([1, 30, 30], 16)
    test_x, test_y = generate_blobs([200] * 3, 16, seed=1)
    with pytest.warns(UserWarning, match="one item .*: 'biling' .a typo for 'billing'") as warnings:
        classifier = FewShotClassifier().fit(x, np.array(["biling", "billing", "other"])[y])
    assert warnings[0].filename == __file__
    assert (classifier.predict(test_x[test_y == 0]) == "biling").mean() > 0.6


@pytest.mark.parametrize(
    ("texts", "labels", "message"),
    [
        (["a", "b", "c"], ["x", None, "y"], "missing label .* row 1"),
        (["a", "b", "c"], [1, np.nan, 2], "missing label .* row 1"),
        (["a", "b", "c"], ["x", " ", "y"], "missing label .* row 1"),
        (["a", "b", "c"], ["x", "x", "x"], "only one class, 'x'"),
        (["a", "b", "c"], ["x", "y"], "one label for each of the 3"),
        (["the a", "b", "The  A"], ["x", "x", "y"], "'The  A' has two labels, 'x' and 'y'"),
        (["a", None, "c"], ["x", "x", "y"], "takes strings"),
        ("labels.csv", ["x"], "list of items"),
    ],
)
def test_fit_rejects_invalid_input(texts, labels, message):
    synthetic_data.save_tiny_transformer()
    with pytest.raises(CurlrunError, match=message):
        FewShotClassifier("bert").fit(texts, labels)


def test_fit_omits_hints_about_training_parameters(monkeypatch):
    monkeypatch.setattr(fine_tuning, "TOP_LAYERS_LR_TIMES_DIM", 1e30)
    synthetic_data.save_tiny_transformer()
    with pytest.raises(CurlrunError) as error:
        FewShotClassifier("bert", forecast=False).fit(*generate_intents())
    assert "lr" in [hint.parameter for hint in error.value.hints]
    assert "lr" not in str(error.value)


def test_fit_prints_progress_only_if_verbose(capsys):
    FewShotClassifier().fit(*generate_blobs([3, 3]))
    assert capsys.readouterr().out == ""
    FewShotClassifier(verbose=True).fit(*generate_blobs([3, 3]))
    assert "6 labelled vectors in 2 classes." in capsys.readouterr().out


def test_tuning_raises_accuracy_without_side_effects(monkeypatch):
    monkeypatch.setattr(fine_tuning, "TOP_LAYERS_LR_TIMES_DIM", 2)  # the model's initial weights are random
    torch.manual_seed(0)
    synthetic_data.save_tiny_transformer()
    texts, labels = generate_intents(6, 30)
    test_texts, test_labels = generate_intents(6, 100, seed=1)
    frozen = FewShotClassifier("bert", tune=False).fit(texts, labels)
    initial_embeddings = frozen.encoder_.embed(texts)
    rng_state = torch.get_rng_state()
    with torch.no_grad():
        tuned = FewShotClassifier(frozen.encoder_, forecast=False).fit(texts, labels)
        repeated = FewShotClassifier(frozen.encoder_, forecast=False).fit(texts, labels)
    assert tuned.score(test_texts, test_labels) > frozen.score(test_texts, test_labels)
    assert np.array_equal(tuned.predict_proba(test_texts), repeated.predict_proba(test_texts))
    assert np.array_equal(frozen.encoder_.embed(texts), initial_embeddings)
    assert torch.equal(torch.get_rng_state(), rng_state)
    with pytest.raises(CurlrunError, match=r"requires a forecast.*forecast=True"):
        tuned.answer(texts, 0.9)


@pytest.mark.parametrize(
    ("labels", "names", "expected_count"),
    [
        (["card_arrival", "lostCard"], True, 2),
        (["card_arrival", "lostCard"], False, 0),
        (["class_1", "class_2"], True, 0),
        (["A", "B"], True, 0),
        (["退款", "投诉"], True, 2),
        ([3, 4], {3: "the t0w1"}, 1),
    ],
)
def test_fit_uses_class_names_that_are_words(labels, names, expected_count):
    synthetic_data.save_tiny_transformer()
    classifier = FewShotClassifier("bert", names, tune=False).fit(generate_intents(2)[0], np.repeat(labels, 5))
    assert classifier.used_["names"] == expected_count
    assert len(classifier.head_.centres) == 10 + expected_count


def test_unlabelled_items_raise_accuracy():
    test_set = generate_blobs([100] * 10, 32, 1.5, seed=99)
    gains = []
    for seed in range(5):
        x, y = generate_blobs([2] * 10, 32, 1.5, seed)
        unlabelled, _ = generate_blobs([60] * 10, 32, 1.5, 50 + seed)
        baseline_accuracy = FewShotClassifier().fit(x, y).score(*test_set)
        gains.append(FewShotClassifier().fit(x, y, unlabelled).score(*test_set) - baseline_accuracy)
    assert np.mean(gains) > 0.05


def test_fit_accepts_run_directory_as_model(run, monkeypatch):
    monkeypatch.setattr(CrossValidationResult, "is_no_worse", lambda *_: True)  # so that it tunes on pseudo-labels
    synthetic_data.write_articles(Path("articles"))
    run_directory = run("+experiment=texts", "dataset.path=articles", "train.steps=30")["folder"]
    texts, labels = generate_intents(4, 6)
    assert cross_val_score(FewShotClassifier(run_directory), pd.Series(texts), labels, cv=2).mean() > 0.9
    tuned = FewShotClassifier(run_directory, tune=True, forecast=False).fit(
        texts, labels, generate_intents(4, 20, seed=2)[0]
    )
    assert tuned.tuned_
    assert tuned.used_["unlabelled"] > 0
    assert tuned.score(*generate_intents(4, 20, seed=1)) > 0.9


@pytest.mark.parametrize(
    "labels",
    [[7, 9], [True, False], ["007", "7"], np.array([1, 2], np.uint8), np.array(["2020", "2021"], "M8[D]"), [2.0, 3.0]],
)
def test_save_preserves_label_dtype_and_answers(labels):
    x, class_indices = generate_blobs([20, 20], 16, 1.5)
    y = np.asarray(labels)[class_indices]
    classifier = FewShotClassifier().fit(x, pd.Series(y) if isinstance(labels, list) else y)
    classifier.save("model")
    loaded = load_classifier("model")
    assert loaded.predict(x).dtype == y.dtype
    assert loaded.score(x, y) > 0.7
    assert loaded.forecast_ == classifier.forecast_
    assert all(map(np.array_equal, loaded.answer(x, 0.6), classifier.answer(x, 0.6)))
    assert [path.name for path in Path("model").iterdir()] == ["classifier.safetensors"]


def test_save_writes_released_tensor_keys():
    FewShotClassifier().fit(*generate_blobs([5, 5])).save("model")
    keys = safetensors.torch.load_file("model/classifier.safetensors")
    actual = {key.removeprefix("curlrun.attached.") for key in keys if key.startswith("curlrun.attached.")}
    head_keys = {"centres", "weights", "labelled", "gamma", "sharpness"}
    head_keys |= {"linear_weights", "intercepts", "linear_range"}
    added_keys = {"record.prediction", "labelled_items.keys", "labelled_items.sketches"}
    assert actual == head_keys | {"record.confidence", "record.right", "record.similarity"} | added_keys


@pytest.mark.parametrize("kind", ["text", "image", "vector"])
def test_load_classifier_needs_no_other_file(kind):
    model, items, labels = create_examples(kind)
    classifier = FewShotClassifier(model, tune=True, forecast=False).fit(items, labels)
    assert classifier.tuned_ == (kind != "vector")
    classifier.save("model")
    if model:
        Path(model).rename("moved")
    assert np.array_equal(load_classifier("model").predict_proba(items), classifier.predict_proba(items))
    assert np.array_equal(curlrun.load("model").embed(items), classifier.encoder_.embed(items))


def test_load_classifier_imports_no_training_code():
    FewShotClassifier().fit(*generate_blobs([5, 5])).save("model")
    modules = set(run_python("-c", LIST_PREDICTION_IMPORTS).split())
    assert {name for name in modules if name.startswith("curlrun.few_shot.")} == {"curlrun.few_shot.estimator"}
    assert modules & {f"curlrun.{name}" for name in TRAINING_PACKAGES} == set()
    assert modules & set(SPLITTER_MODULES) == set()


@pytest.mark.parametrize("kind", ["text", "image", "vector"])
def test_export_onnx_matches_predictions(kind):
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    model, items, labels = create_examples(kind)
    classifier = FewShotClassifier(model, tune=False).fit(items, labels)
    classifier.save("model")
    loaded = load_classifier("model")
    loaded.export_onnx("classifier.onnx")
    session = onnxruntime.InferenceSession("classifier.onnx")
    predicted_labels, probabilities, similarities = session.run(None, loaded.encoder_.onnx_inputs(items))
    assert predicted_labels.tolist() == classifier.predict(items).tolist()
    assert probabilities == pytest.approx(classifier.predict_proba(items), abs=2e-3)
    assert similarities == pytest.approx(classifier.answer(items).similarity, abs=2e-3)
    assert set(session.get_modelmeta().custom_metadata_map) == {"classes", "least_similarity"}


def test_empty_label_error_names_the_row_of_the_input():
    x = np.arange(5.0)[::-1, None]  # fit sorts vectors
    with pytest.raises(CurlrunError, match=r"an empty string\) in row 1"):
        FewShotClassifier().fit(x, ["a", " ", "a", "b", "b"], missing_labels=[])
