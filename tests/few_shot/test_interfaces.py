from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.special
from helpers import call_main
from synthetic_data import generate_blobs, generate_intents, write_csv

from curlrun import CurlrunError, FewShotClassifier, load_classifier
from curlrun.data.class_names import read_class_descriptions
from curlrun.data.sources import SourceOptions, open_source

MODEL = str(Path(__file__).parents[1] / "fixtures/format-1/data/bert")
TEXT_MODEL_OPTIONS = ["--model", MODEL, "--no-tune"]


@pytest.mark.parametrize(
    ("value", "content", "expected"),
    [
        ("billing, lost card,", None, {"billing": None, "lost card": None}),
        ("classes.txt", "food, drink\n\ntravel\n", {"food, drink": None, "travel": None}),
        ("classes", "a\nb\n", {"a": None, "b": None}),
        ("classes.csv", "label,description\na,the first\nb,\n", {"a": "the first", "b": None}),
        ("classes.tsv", "Name\tDescription\na\tthe first\n", {"a": "the first"}),
        ("classes.csv", "label\na\nb\n", {"a": None, "b": None}),
    ],
)
def test_read_class_descriptions_reads_each_form(value, content, expected):
    if content:
        Path(value).write_text(content)
    assert read_class_descriptions(value) == expected


@pytest.mark.parametrize(
    ("value", "content", "message"),
    [
        ("missing.csv", None, "does not exist"),
        ("a,b,a", None, "'a' 2 times"),
        (",", None, "names no class"),
        ("classes.csv", "label,descripton\na,b\n", "no column 'description'"),
        ("classes.csv", "label,description\n,first\n", "no label for the description 'first'"),
    ],
)
def test_read_class_descriptions_rejects_invalid_input(value, content, message):
    if content:
        Path(value).write_text(content)
    with pytest.raises(CurlrunError, match=message):
        read_class_descriptions(value)


def test_fit_command_adds_descriptions_and_notices_a_misspelt_class():
    texts, _ = generate_intents(3, 4)
    write_csv("train.csv", [["text", "label"], *zip(texts, np.repeat(["billing", "refund", "7"], 4), strict=True)])
    write_csv("classes.csv", [["label", "description"], ["biling", "t0w1"]])
    with pytest.raises(SystemExit, match=r"'biling' has no labelled item.*'billing'"):
        call_main("fit", "train.csv", "model", "--classes", "classes.csv", *TEXT_MODEL_OPTIONS)
    write_csv("classes.csv", [["label", "description"], ["7", "t2w1"], ["other", "t3w1"]])
    call_main("fit", "train.csv", "model", "--classes", "classes.csv", *TEXT_MODEL_OPTIONS)
    assert load_classifier("model").used_["names"] == 4


@pytest.mark.parametrize("file_name", ["texts.txt", "texts.csv", "empty-labels.csv"])
def test_fit_command_fits_without_labels_and_has_no_forecast(file_name, capsys):
    texts, _ = generate_intents(2, 10)
    Path("texts.txt").write_text("\n".join(texts))
    write_csv("texts.csv", [["text"], *zip(texts)])
    write_csv("empty-labels.csv", [["text", "label"], *([text, ""] for text in texts)])
    call_main("fit", file_name, "model", "--classes", "refund,billing", *TEXT_MODEL_OPTIONS)
    assert "There is no forecast" in capsys.readouterr().out
    assert load_classifier("model").classes_.tolist() == ["billing", "refund"]


def test_fit_command_prints_the_forecasts_of_teacher_and_student(capsys):
    write_csv("train.csv", [["text", "label"], *zip(*generate_intents(2, 3), strict=True)])
    call_main("fit", "train.csv", "model", "--fast", *TEXT_MODEL_OPTIONS)
    teacher_line, student_line = capsys.readouterr().out.splitlines()[-4:-2]
    assert teacher_line.startswith("Teacher: There is no forecast")
    assert student_line.startswith("Student: There is no forecast")
    assert load_classifier("model").fast


@pytest.mark.parametrize("class_count", [2, 3])
def test_decision_function_returns_logits_of_probabilities(class_count):
    x, y = generate_blobs([6] * class_count)
    classifier = FewShotClassifier().fit(x, y)
    logits = classifier.decision_function(x)
    logits = np.column_stack([np.zeros(len(x)), logits]) if class_count == 2 else logits
    assert scipy.special.softmax(logits, 1) == pytest.approx(classifier.predict_proba(x), abs=1e-5)
    assert np.array_equal(classifier.transform(x), classifier.encoder_.embed(x))


def test_score_matches_integers_to_the_classes_of_the_fit_command():
    x, y = generate_blobs([6, 6], noise_std=0.1)
    np.savez("train.npz", x=x, y=y)
    call_main("fit", "train.npz", "model")
    assert load_classifier("model").score(x, y) == 1


def test_fit_follows_fractional_sample_weights():
    x, y = generate_blobs([30, 30], 8, 0.5)
    is_flipped = np.arange(60) % 2 == 0
    classifier = FewShotClassifier().fit(x, y ^ is_flipped, sample_weight=np.where(is_flipped, 0.001, 1))
    assert classifier.score(*generate_blobs([100, 100], 8, 0.5, seed=1)) > 0.85


@pytest.mark.parametrize("weights", [[1, 1, 1], [1, 1, -1, 1], [1, np.nan, 1, 1], [0, 0, 0, 0]])
def test_fit_rejects_invalid_sample_weights(weights):
    with pytest.raises(CurlrunError, match="sample_weight"):
        FewShotClassifier().fit(np.eye(4), [0, 0, 1, 1], sample_weight=weights)


def test_fit_joins_text_columns_and_predict_selects_them_by_name():
    bodies, labels = generate_intents(2, 4)
    frame = pd.DataFrame({"subject": ["t0w1", None] * 4, "body": bodies, "label": labels})
    texts = [f"t0w1\n{body}" if index % 2 == 0 else body for index, body in enumerate(bodies)]
    classifier = FewShotClassifier(MODEL, tune=False).fit(frame[["subject", "body"]], labels)
    expected = classifier.predict_proba(texts)
    classifier.save("model")
    assert np.array_equal(load_classifier("model").predict_proba(frame.iloc[:, ::-1]), expected)
    with pytest.raises(CurlrunError, match="no column 'subject'"):
        classifier.predict(frame[["body"]])
    with pytest.raises(CurlrunError, match="3 columns, but the classifier was fitted to one"):
        FewShotClassifier(MODEL, tune=False).fit(bodies, labels).predict(frame)
    with pytest.raises(CurlrunError, match="'label' of X equals y"):
        FewShotClassifier(MODEL).fit(frame, frame["label"])

    frame.to_csv("train.csv")
    call_main("fit", "train.csv", "joined", "--item", "subject", "--item", "body", *TEXT_MODEL_OPTIONS)
    assert load_classifier("joined").predict_proba(frame) == pytest.approx(expected, abs=1e-4)
    call_main("predict", "joined", "train.csv", "predictions.parquet")
    assert pl.read_parquet("predictions.parquet")["confidence"].to_numpy() == pytest.approx(expected.max(1), abs=1e-4)


def test_open_source_prefers_a_column_whose_name_has_a_comma():
    write_csv("table.csv", [["a", "b", "a,b"], ["first", "second", "whole"], ["", "", "x"]])
    for item, expected in [("a,b", ["whole", "x"]), ("b,a", ["second\nfirst", None])]:
        assert open_source("table.csv", SourceOptions("text", item)).read_rows()["item"].to_list() == expected
    with pytest.raises(CurlrunError, match="another role"):
        open_source("table.csv", SourceOptions("text", "b,a", columns={"label": "a"}))


def test_save_keeps_an_earlier_classifier_unless_overwrite_is_set():
    for labels in ("aabb", "ccdd", "eeff"):
        classifier = FewShotClassifier().fit(np.eye(4), list(labels))
        classifier.save("model")
    classifier.save("model", overwrite=True)
    actual = {path.stem: load_classifier(path).classes_[0] for path in Path("model").iterdir()}
    assert actual == {"classifier-1": "a", "classifier-2": "c", "classifier": "e"}
