"""The standard streams and the optional columns of `predict`, and unreadable images in `embed`."""

import io
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import synthetic_data
import torch
from helpers import call_main
from PIL import Image

from curlrun import FewShotClassifier
from curlrun.config.registry import find_component
from curlrun.data.conversion import convert_items
from curlrun.encoders.base import build_encoder
from curlrun.inference.trained import TrainedEncoder

TEXTS, LABELS = synthetic_data.generate_intents(3, 6)
IMAGES = list(np.random.default_rng(0).integers(256, size=(6, 8, 8, 3), dtype=np.uint8))


def save_classifier(encoder_name, raw_items, labels, **settings):
    torch.manual_seed(0)
    items = convert_items(raw_items)
    module = build_encoder(find_component(encoder_name, "encoder"), settings, items, np.arange(len(items)))
    encoder = TrainedEncoder(module, 1.0, items.kind, list(items.shape), torch.device("cpu"))
    classifier = FewShotClassifier(encoder).fit(raw_items, labels)
    classifier.save("model")
    return classifier


def set_standard_input(monkeypatch, text):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


@pytest.fixture
def text_classifier():
    return save_classifier("mean_words", TEXTS, LABELS, dim=None, word_dim=16, min_count=1, start_scale=1.0)


@pytest.fixture
def image_classifier():
    Path("photos").mkdir()
    for index, image in enumerate(IMAGES):
        Image.fromarray(image).save(f"photos/{index}.png")
    return save_classifier("convnet", IMAGES, [0, 1] * 3, dim=4, widths=[4, 4])


def test_predict_writes_only_the_table_to_standard_output(text_classifier, monkeypatch, capsys):
    set_standard_input(monkeypatch, f"{TEXTS[0]}\n\n{TEXTS[-1]}\n")
    call_main("predict", "model", "-", "-")
    output, messages = capsys.readouterr()
    assert output.startswith("label,")
    assert pl.read_csv(output.encode())["label"].to_list() == ["c0", None, "c2"]
    assert "Wrote 3 rows to standard output. 1 have no item." in messages


def test_predict_resolves_piped_image_paths_in_the_working_directory(image_classifier, monkeypatch, capsys):
    set_standard_input(monkeypatch, '{"id": 7, "photo": "photos/1.png"}\n')
    call_main("predict", "model", "-", "-", "--item", "photo", "--input-format", "jsonl", "--output-format", "jsonl")
    row = json.loads(capsys.readouterr().out)
    assert row["label"] == str(image_classifier.predict(IMAGES[1:2])[0])
    assert row["id"] == 7


def test_predict_adds_the_runner_up_and_the_nearest_example(text_classifier):
    synthetic_data.write_csv("examples.csv", [["text", "topic"], ["t0w1", ""], *zip(TEXTS, LABELS, strict=True)])
    Path("new.txt").write_text("\n".join(TEXTS[::-1]))
    call_main("predict", "model", "new.txt", "out.csv", "--runner-up", "--examples", "examples.csv", "--label", "topic")
    output = pl.read_csv("out.csv").reverse()
    probabilities = text_classifier.predict_proba(TEXTS)
    assert output["runner_up"].to_list() == text_classifier.classes_[probabilities.argsort()[:, -2]].tolist()
    np.testing.assert_allclose(output["runner_up_confidence"], np.sort(probabilities)[:, -2], atol=1e-4)
    assert output["nearest_example"].to_list() == TEXTS
    assert output["nearest_label"].to_list() == LABELS.tolist()
    with pytest.raises(SystemExit, match="is an input file"):
        call_main("predict", "model", "new.txt", "examples.csv", "--examples", "examples.csv", "--label", "topic")


def test_predict_joins_tags_and_gives_a_runner_up_that_is_not_one_of_them():
    vectors = np.random.default_rng(0).normal(size=(60, 2))
    tags = [[tag for tag, value in zip("ab", row, strict=True) if value > 0] for row in vectors]
    FewShotClassifier().fit(vectors, tags).save("model")
    np.save("new.npy", [[1.5, 1.5], [1.5, -1.5], [-1, -1]])
    call_main("predict", "model", "new.npy", "out.parquet", "--runner-up")
    output = pl.read_parquet("out.parquet")
    assert output["label"].to_list() == ["a;b", "a", ""]
    assert output["runner_up"].to_list()[:2] == [None, "b"]


def test_embed_writes_nan_for_a_damaged_image(image_classifier, capsys):
    Path("photos/2.png").write_bytes(b"damaged")
    call_main("embed", "model", "photos", "out.npy")
    expected = image_classifier.encoder_.embed(IMAGES)
    expected[2] = np.nan
    np.testing.assert_allclose(np.load("out.npy"), expected, atol=1e-5)
    assert "2.png cannot be read" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="cannot be read"):
        call_main("embed", "model", "photos/2.png", "out.npy")
