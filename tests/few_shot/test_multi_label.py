import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import sklearn.metrics
import synthetic_data
import torch
from helpers import call_main
from hypothesis import given
from hypothesis import strategies as st

from curlrun import CurlrunError, FewShotClassifier, load_classifier
from curlrun.data.tags import detect_separator, format_tags, parse_tags, reject_tag_lists
from curlrun.evaluation.multi_label import compute_multi_label_metrics
from curlrun.few_shot import learner
from curlrun.few_shot.multi_label_head import TagTrainingSet, fit_calibration, select_ridge_settings

TAGS = np.array(["billing", "card", "delivery", "refund"])
TEXT_MODEL_OPTIONS = ["--model", str(Path(__file__).parents[1] / "fixtures/format-1/data/bert")]


def generate_tagged_vectors(row_count, separation=3.0, seed=0):
    """Return vectors in which feature i is raised by `separation` if the row has tag i, and the boolean tags."""
    rng = np.random.default_rng(seed)
    indicators = rng.random((row_count, len(TAGS))) < [0.4, 0.3, 0.2, 0.1]
    return separation * indicators @ np.eye(len(TAGS), 12) + rng.normal(size=(row_count, 12)), indicators


def generate_tagged_texts(row_count, seed=0):
    rng = np.random.default_rng(seed)
    _, indicators = generate_tagged_vectors(row_count, seed=seed)
    topic_lists = ([*np.flatnonzero(row), 5] for row in indicators)
    texts = [" ".join(synthetic_data.generate_sentence(topic, rng) for topic in topics) for topics in topic_lists]
    return texts, indicators


def list_tags(indicators):
    return [TAGS[row].tolist() for row in indicators]


def join_tags(indicators, separator=";"):
    return list(map(separator.join, list_tags(indicators)))


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (None, []),
        (" a ;;b  c;a", ["a", "b c"]),
        ('["a;b", 7, null]', ["a;b", "7"]),
        ("['a', \"it's\"]", ["a", "it's"]),
        ("['a' 'b']", ["a", "b"]),
        ("[]", []),
        ("[urgent];[bug]", ["[urgent]", "[bug]"]),
    ],
)
def test_parse_tags_reads_each_notation(cell, expected):
    assert parse_tags(pl.Series([cell], dtype=pl.String), ";").to_list() == [expected]


@given(st.lists(st.lists(st.text("a1;,[]'\"", min_size=1, max_size=4), unique=True, max_size=3), max_size=8))
def test_parse_tags_inverts_format_tags(tag_lists):
    assert parse_tags(format_tags(tag_lists, ";"), ";").to_list() == tag_lists


def test_detect_separator_ignores_commas_in_tags_and_in_lists():
    assert detect_separator(["food, drink|travel", None]) == "|"
    assert detect_separator(['["a", "b"]']) == ";"


@pytest.mark.parametrize("labels", [["a", "b", "a;b"], ["a|b", "b|c"], ["a", "b", "a, b"], ["['a']", "['b']"]])
def test_reject_tag_lists_refuses_lists(labels):
    with pytest.raises(CurlrunError, match=r"multi_label=True.*multi_label=False"):
        reject_tag_lists(labels)


@pytest.mark.parametrize("labels", [["Salem, OR", "Bend, OR", "Reno, NV"], ["R&D; IT", "Sales"], ["[none]", "a"]])
def test_reject_tag_lists_accepts_class_names(labels):
    reject_tag_lists(labels)


def test_multi_label_metrics_match_scikit_learn():
    true_tags, predicted_tags = np.random.default_rng(0).random((2, 50, 4)) < 0.3
    metrics = compute_multi_label_metrics(true_tags, predicted_tags, TAGS.tolist())
    for average in ("micro", "macro"):
        expected = sklearn.metrics.f1_score(true_tags, predicted_tags, average=average)
        assert metrics[f"{average}_f1"] == pytest.approx(100 * expected)
    assert metrics["exact_match"] == pytest.approx(100 * sklearn.metrics.accuracy_score(true_tags, predicted_tags))
    constant_rows = [np.tile(np.unpackbits(np.uint8(code))[4:], (50, 1)) for code in range(1, 16)]
    expected = max(sklearn.metrics.f1_score(true_tags, rows, average="micro") for rows in constant_rows)
    assert metrics["constant_baseline"] == pytest.approx(100 * expected)


def test_micro_f1_interval_covers_true_value_if_errors_are_correlated_in_rows():
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(200):
        true_tags = rng.random((60, 8)) < 0.5
        predicted_tags = true_tags ^ (rng.random((60, 1)) < 0.2)
        metrics = compute_multi_label_metrics(true_tags, predicted_tags, list(range(8)))
        covered_count += metrics["low"] <= 80 <= metrics["high"]
    assert 184 <= covered_count < 200


def test_fit_calibration_recovers_slope_and_intercepts():
    rng = np.random.default_rng(0)
    scores = rng.random((3000, 2))
    indicators = rng.logistic(size=scores.shape) < 6 * scores + [-3, -5]
    calibration = fit_calibration(scores, indicators, np.ones(len(scores)))
    assert calibration.slope == pytest.approx(6, abs=0.4)
    assert calibration.intercepts == pytest.approx([-3, -5], abs=0.3)
    assert 0.5 > calibration.thresholds[0] > calibration.thresholds[1]


@pytest.mark.parametrize("are_names_informative", [True, False])
def test_select_ridge_settings_weights_names_by_their_evidence(are_names_informative):
    rng = np.random.default_rng(0)
    names, unrelated_names = rng.normal(size=(2, 8, 200))
    indicators = rng.random((40, 8)) < 0.2
    embeddings = indicators @ names + 3 * rng.normal(size=(40, 200))
    data = TagTrainingSet.from_items(embeddings, indicators, np.ones(40), np.arange(40))
    settings = select_ridge_settings(data.add_names(names if are_names_informative else unrelated_names, np.arange(8)))
    assert (settings.name_weight > 0.5) == are_names_informative


def test_fit_returns_tags_in_the_form_of_y():
    x, indicators = generate_tagged_vectors(80)
    test_x, test_indicators = generate_tagged_vectors(400, seed=1)
    classifier = FewShotClassifier().fit(x, list_tags(indicators))
    expected = classifier.predict_proba(test_x) >= classifier.thresholds_
    assert classifier.predict(test_x).tolist() == list_tags(expected)
    assert np.array_equal(classifier.decision_function(test_x) > 0, expected)
    assert [] in list_tags(expected)
    micro_f1 = classifier.score(test_x, list_tags(test_indicators))
    assert micro_f1 == pytest.approx(sklearn.metrics.f1_score(test_indicators, expected, average="micro"))
    assert 60 < classifier.forecast_.low < 100 * micro_f1 < classifier.forecast_.high
    assert classifier.forecast_.is_above_chance

    cells = pd.Series(join_tags(indicators, "+")).replace("", np.nan)
    assert FewShotClassifier(multi_label="+").fit(x, cells).predict(test_x).tolist() == list_tags(expected)
    for matrix in [indicators, indicators.astype(int).tolist(), scipy.sparse.csr_array(indicators)]:
        assert np.array_equal(FewShotClassifier().fit(x, matrix).predict(test_x), expected)
    assert FewShotClassifier(names=TAGS.tolist()).fit(x, indicators).classes_.tolist() == TAGS.tolist()
    frame = pd.DataFrame(indicators, columns=TAGS).iloc[:, ::-1]
    classifier = FewShotClassifier().fit(x, frame)
    assert np.array_equal(classifier.predict(test_x), expected[:, ::-1])
    assert classifier.score(test_x, pd.DataFrame(test_indicators, columns=TAGS)) == pytest.approx(micro_f1)


@pytest.mark.parametrize("relation", ["none", "duplicates", "groups"])
def test_multi_label_forecast_is_chance_on_noise(relation):
    excesses = []
    for seed in range(3):
        x, indicators = generate_tagged_vectors(60, separation=0, seed=seed)
        rows = np.arange(60).repeat(1 if relation == "none" else 3)
        jitter = np.random.default_rng(seed).normal(size=(len(rows), 12)) * (0.2 if relation == "groups" else 0)
        groups = rows if relation == "groups" else None
        forecast = FewShotClassifier().fit(x[rows] + jitter, indicators[rows], groups=groups).forecast_
        assert not forecast.is_above_chance
        assert forecast.tested == (180 if relation == "groups" else 60)
        excesses.append(forecast.micro_f1 - forecast.constant_baseline)
    assert np.mean(excesses) < 1


def test_multi_label_fit_follows_sample_weights():
    x, indicators = generate_tagged_vectors(120)
    corrupted = np.concatenate([indicators[:60], ~indicators[60:]])
    test_set = generate_tagged_vectors(200, seed=1)
    weighted = FewShotClassifier().fit(x, corrupted, sample_weight=np.repeat([1, 0.001], 60))
    assert weighted.score(*test_set) > FewShotClassifier().fit(x, corrupted).score(*test_set) + 0.2


@pytest.mark.parametrize("row_count", [1, 2, 10])
def test_multi_label_fit_explains_missing_forecast(row_count):
    x, _ = generate_tagged_vectors(row_count)
    classifier = FewShotClassifier(multi_label=True).fit(x, ([["a"], []] * 5)[:row_count])
    assert "too few labels" in str(classifier.forecast_)
    assert np.isfinite(classifier.predict_proba(x)).all()


@pytest.mark.parametrize(
    ("parameters", "y", "message"),
    [
        ({}, ["a", "b", "a;b"], "look like lists of tags"),
        ({}, [[], [], []], "No item has a tag"),
        ({}, [["a", "b"], []], "each of the 3 rows"),
        ({}, [["a", 1], [], []], "mixes labels"),
        ({}, np.array([[0, 2], [1, 0], [0, 0]]), "must be 0 or 1; got 2"),
        ({"names": ["a"]}, np.eye(3), "3 columns, but 1 distinct tags"),
        ({"names": ["refnud"]}, [["refund"], [], []], "'refnud' has no labelled item"),
        ({"fast": True}, np.eye(3), "fast=True requires texts"),
        ({"multi_label": True}, None, "requires the tags"),
    ],
)
def test_multi_label_fit_rejects_invalid_input(parameters, y, message):
    with pytest.raises(CurlrunError, match=message):
        FewShotClassifier(**parameters).fit(np.eye(3), y)


def test_multi_label_guide_example_runs(capsys):
    guide = (synthetic_data.PROJECT_ROOT / "docs/multi-label.md").read_text(encoding="utf-8")
    exec(guide.partition("```python")[2].partition("```")[0], {})
    assert "Expect a micro-F1" in capsys.readouterr().out


def test_multi_label_classifier_is_saved_and_loaded():
    x, indicators = generate_tagged_vectors(40)
    classifier = FewShotClassifier().fit(x, indicators)
    classifier.save("model")
    loaded = load_classifier("model")
    assert loaded.forecast_ == classifier.forecast_
    assert np.array_equal(loaded.predict(x), classifier.predict(x))
    assert np.array_equal(loaded.thresholds_, classifier.thresholds_)
    with pytest.raises(CurlrunError, match="does not apply to a multi-label"):
        loaded.answer(x, precision=0.9)


def test_multi_label_export_onnx_matches_predictions():
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    x, indicators = generate_tagged_vectors(40)
    classifier = FewShotClassifier().fit(x, indicators)
    classifier.export_onnx("model.onnx")
    actual, *_ = onnxruntime.InferenceSession("model.onnx").run(None, classifier.encoder_.onnx_inputs(x))
    assert np.array_equal(actual, classifier.predict(x))


def test_multi_label_cross_validation_excludes_each_fold_from_tuning(monkeypatch):
    index_sets = []

    def record_indices(encoder, inputs, groups, *_):
        index_sets.append(set(groups.index))
        return encoder

    monkeypatch.setattr(learner, "tune_encoder", record_indices)
    texts, indicators = generate_tagged_texts(30)
    FewShotClassifier(TEXT_MODEL_OPTIONS[1], tune=True).fit(texts, list_tags(indicators))
    for index in np.flatnonzero(indicators.any(1)):
        assert sum(index not in indices for indices in index_sets[:5]) == 1


def test_multi_label_fit_tunes_an_image_model():
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    images = [synthetic_data.generate_image(index % 3, rng) for index in range(9)]
    model = synthetic_data.save_tiny_dinov2().partition("=")[2]
    tag_lists = [["a"], ["b", "c"], []] * 3
    classifier = FewShotClassifier(model, tune=True, forecast=False).fit(images, tag_lists)
    assert classifier.tuned_
    assert classifier.predict(images).tolist() == tag_lists


@pytest.mark.parametrize("file_name", ["train.csv", "train.jsonl", "train.parquet"])
def test_fit_command_requires_multi_label_option_for_lists(file_name):
    texts, indicators = generate_tagged_texts(30)
    table = pl.DataFrame({"text": texts, "label": [tags or None for tags in list_tags(indicators)]})
    table.with_columns(pl.col("label").list.join(", ")).write_csv("train.csv")
    table.write_ndjson("train.jsonl")
    table.write_parquet("train.parquet")
    with pytest.raises(SystemExit, match=r"look like lists.* --multi-label\..* --no-multi-label\."):
        call_main("fit", file_name, "model", *TEXT_MODEL_OPTIONS)
    call_main("fit", file_name, "model", "--multi-label", "--no-tune", *TEXT_MODEL_OPTIONS)
    classifier = load_classifier("model")
    assert classifier.classes_.tolist() == TAGS.tolist()
    assert classifier.used_ == {"labelled": 30, "names": 4, "unlabelled": 0}


def test_fit_command_reads_lists_as_classes_if_told():
    np.savez("train.npz", x=np.eye(6), y=["a", "b", "a;b"] * 2)
    call_main("fit", "train.npz", "model", "--no-multi-label")
    assert load_classifier("model").classes_.tolist() == ["a", "a;b", "b"]


def test_fit_command_reads_an_indicator_matrix():
    x, indicators = generate_tagged_vectors(30)
    np.savez("train.npz", x=x, y=indicators)
    call_main("fit", "train.npz", "model", "--item", "x", "--label", "y", "--multi-label")
    expected = FewShotClassifier().fit(x, indicators).predict_proba(x)
    assert load_classifier("model").predict_proba(x) == pytest.approx(expected)


@pytest.mark.parametrize("cells", [(0, 1), (0.0, 1.0), (False, True), (None, "X"), ("no", " Yes")])
def test_commands_read_a_column_for_each_tag(cells):
    texts, indicators = generate_tagged_texts(30)
    table = pl.DataFrame(
        {tag: [cells[int(flag)] for flag in flags] for tag, flags in zip(TAGS.tolist(), indicators.T, strict=True)}
    )
    table = table.with_columns(text=pl.Series(texts))
    table.head(20).write_csv("train.csv", separator=";")
    table.tail(10).write_parquet("test.parquet")
    label_option = "--label", ",".join(TAGS)
    call_main("fit", "train.csv", "model", *label_option, "--multi-label", *TEXT_MODEL_OPTIONS)
    call_main("score", "model", "test.parquet", *label_option, "--json", "score.json")
    expected = FewShotClassifier(TEXT_MODEL_OPTIONS[1]).fit(texts[:20], list_tags(indicators[:20]))
    assert load_classifier("model").predict_proba(texts) == pytest.approx(expected.predict_proba(texts))
    micro_f1 = json.loads(Path("score.json").read_text())["micro_f1"]
    assert micro_f1 == pytest.approx(100 * expected.score(texts[20:], list_tags(indicators[20:])))


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        ("NA", ["--label", "a,b", "--multi-label"], "column 'b' of train.csv has 'NA'"),
        ("1", ["--label", "a,b"], "add --multi-label"),
        ("1", ["--label", "a,b", "--item", "text,b", "--multi-label"], "also named for another role"),
    ],
)
def test_fit_command_rejects_invalid_tag_columns(cell, options, message):
    synthetic_data.write_csv("train.csv", [["text", "a", "b"], ["w1", "1", "0"], ["w2", "0", cell]])
    with pytest.raises(SystemExit, match=message):
        call_main("fit", "train.csv", "model", *options, *TEXT_MODEL_OPTIONS)


def test_fit_command_checks_the_spelling_of_tags(capsys):
    np.savez("train.npz", x=np.eye(5), y=["a", "b", "A;b", "", "NA"])
    arguments = ["fit", "train.npz", "model", "--multi-label"]
    with pytest.raises(SystemExit, match="--missing-labels NA"):
        call_main(*arguments)
    arguments += ["--missing-labels", "NA"]
    with pytest.raises(SystemExit, match="--case merge"):
        call_main(*arguments)
    call_main(*arguments, "--case", "merge")
    assert "1 rows with no label" in capsys.readouterr().out
    assert load_classifier("model").classes_.tolist() == ["A", "b"]


def test_commands_fit_predict_and_score_tags(capsys):
    x, indicators = generate_tagged_vectors(160)
    cells = np.array(join_tags(indicators, "/"), "U40")
    np.savez("train.npz", x=x[:60], y=cells[:60])
    call_main("fit", "train.npz", "model", "--multi-label", "/")
    assert "Expect a micro-F1" in capsys.readouterr().out
    cells[-1] += "/other"
    np.savez("test.npz", x=x[50:], y=np.char.replace(cells[50:], "card", "Card"))
    predicted_tags = load_classifier("model").predict_proba(x) >= load_classifier("model").thresholds_

    call_main("predict", "model", "test.npz", "predictions.csv")
    rows = csv.DictReader(Path("predictions.csv").read_text(encoding="utf-8-sig").splitlines())
    assert [row["label"] for row in rows] == join_tags(predicted_tags[50:], "/")

    call_main("score", "model", "test.npz", "--json", "score.json")
    score = json.loads(Path("score.json").read_text())
    hit_count = (predicted_tags & indicators)[60:].sum()
    assert score["micro_f1"] == pytest.approx(200 * hit_count / (predicted_tags[60:].sum() + indicators[60:].sum() + 1))
    assert score["scored"] == 100
    assert score["skipped"] == {"items that the model was trained on": 10}
    assert score["unknown_labels"] == {"other": 1}
    assert score["label_aliases"] == {"Card": "card"}
    assert all(set(row["label"].split("/")) != set(row["predicted"].split("/")) for row in score["worst_errors"])
    assert f"Micro-F1: {score['micro_f1']:.1f}%" in capsys.readouterr().out
