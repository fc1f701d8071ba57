"""Exported classifiers, run by the predictor that is exported with them."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest
import synthetic_data
import torch
from helpers import run_python
from PIL import Image

from curlrun import CurlrunError, FewShotClassifier
from curlrun.cli import export as export_command
from curlrun.config.registry import find_component
from curlrun.data.conversion import convert_items
from curlrun.data.pixels import ImageResize
from curlrun.encoders.base import build_encoder
from curlrun.inference import export
from curlrun.inference.trained import TrainedEncoder

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
pytestmark = pytest.mark.filterwarnings("ignore:The encoder reads only part")

TEXTS, LABELS = synthetic_data.generate_intents(3, 12)
NEW_TEXTS = synthetic_data.generate_intents(3, 20, seed=1)[0]
UNUSUAL_TEXTS = ["", " ", "ΟΔΟΣ ﬁn, café 東京 🙂 می\u200cرود", " ".join(NEW_TEXTS[:30]), " ".join(NEW_TEXTS * 40)]
ISOLATED_SCRIPT = """
import json, sys

class AllowlistFinder:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] not in {*sys.stdlib_module_names, "predictor", "numpy", "onnxruntime", "tokenizers"}:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, AllowlistFinder())
sys.path.insert(0, "exported")
from predictor import Predictor

texts = json.load(sys.stdin)
print(json.dumps([Predictor().predict(texts), Predictor().predict_proba(texts).tolist()]))
"""


def create_encoder(name, raw_items, **settings):
    torch.manual_seed(0)
    items = convert_items(raw_items)
    module = build_encoder(find_component(name, "encoder"), settings, items, np.arange(len(items)))
    return TrainedEncoder(module.eval(), 1.0, items.kind, list(items.shape), torch.device("cpu"))


def load_predictor(directory="exported"):
    spec = importlib.util.spec_from_file_location("predictor", Path(directory, "predictor.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Predictor()


def fit_transformer_classifier():
    torch.manual_seed(0)
    synthetic_data.save_tiny_transformer()
    encoder = create_encoder("transformer", TEXTS, model="bert", prefix="t9w1 ", max_tokens=1024)
    return FewShotClassifier(encoder, tune=False).fit(TEXTS, LABELS)


def fit_word_classifier(**settings):
    texts = [*TEXTS, *UNUSUAL_TEXTS[2:3]]
    encoder = create_encoder("mean_words", texts, dim=None, word_dim=16, min_count=1, start_scale=1.0, **settings)
    return FewShotClassifier(encoder).fit(TEXTS, LABELS)


def test_export_predicts_without_torch_and_curlrun():
    classifier = fit_transformer_classifier()
    classifier.save("model")
    export_command.main(["model", "exported"])
    texts = [*NEW_TEXTS, *UNUSUAL_TEXTS]
    labels, probabilities = json.loads(run_python("-c", ISOLATED_SCRIPT, input=json.dumps(texts)))
    assert labels == classifier.predict(texts).tolist()
    np.testing.assert_allclose(probabilities, classifier.predict_proba(texts), atol=1e-4)
    assert str(classifier.forecast_).splitlines()[0] in Path("exported/README.md").read_text()

    export.quantise_graph(Path("exported/model.onnx"))
    operators = [node.op_type for node in onnx.load("exported/model.onnx").graph.node]
    assert operators.count("MatMulIntegerToFloat") == 6  # the layers of one transformer block, and not the head
    np.testing.assert_allclose(load_predictor().predict_proba(texts), probabilities, atol=0.05)


def test_export_hashes_unknown_words_and_withholds_uncertain_labels():
    classifier = fit_word_classifier(unknown_scale=0.5)
    classifier.export("exported")
    predictor = load_predictor()
    texts = [*NEW_TEXTS, *UNUSUAL_TEXTS, "unseen words", "t0w1 t1w1"]
    np.testing.assert_allclose(predictor.predict_proba(texts), classifier.predict_proba(texts), atol=1e-4)
    expected = classifier.answer(texts, precision=0.8)
    answers = predictor.answer(texts, precision=0.8)
    assert 0 < expected.answered.sum() < len(texts)
    assert [answer["label"] is not None for answer in answers] == expected.answered.tolist()
    assert [answer["out_of_scope"] for answer in answers] == expected.out_of_scope.tolist()
    with pytest.raises(ValueError, match=r"precision=0\.99 is unsupported"):
        predictor.answer(texts, precision=0.99)


def test_export_preprocesses_images_as_the_classifier_does():
    rng = np.random.default_rng(0)
    images = [synthetic_data.generate_image(index % 2, rng, 16) for index in range(8)]
    encoder = create_encoder("convnet", images, dim=4, widths=[4, 4])
    encoder.module.image_resize = ImageResize(20, 20, True, Image.Resampling.BILINEAR, "even")
    classifier = FewShotClassifier(encoder).fit(images, [0, 1] * 4)
    Image.fromarray(rng.integers(256, size=(30, 50, 4), dtype=np.uint8)).save("transparent.png")
    Image.fromarray(rng.integers(4096, size=(40, 24), dtype=np.uint16)).save("twelve-bit.png")
    Image.new("RGB", (16, 16)).save("pages.tiff", save_all=True, append_images=[Image.fromarray(images[0])])
    items = ["transparent.png", "twelve-bit.png", "pages.tiff", images[1]]
    classifier.export("exported")
    np.testing.assert_allclose(load_predictor().predict_proba(items), classifier.predict_proba(items), atol=1e-4)


def test_export_applies_the_thresholds_of_a_multi_label_vector_classifier():
    vectors = np.random.default_rng(0).normal(size=(90, 3)) + 1e6
    tags = [[tag for tag, value in zip("abc", row, strict=True) if value > 1e6 + 0.3] for row in vectors]
    classifier = FewShotClassifier().fit(vectors[:60], tags[:60])
    classifier.export("exported", check=vectors[60:])
    predictor = load_predictor()
    expected = classifier.answer(vectors[60:])
    assert predictor.predict(vectors[60:]) == list(expected.label)
    confidences = [answer["confidence"] for answer in predictor.answer(vectors[60:])]
    np.testing.assert_allclose(confidences, expected.confidence, atol=1e-4)
    with pytest.raises(ValueError, match="3 finite numbers"):
        predictor.predict([[0, 1, np.nan]])


def test_int8_export_is_written_only_if_it_agrees(monkeypatch, capsys):
    fit_word_classifier().save("model")
    Path("check.txt").write_text("\n".join(NEW_TEXTS))
    export_command.main(["model", "exported", "--int8", "--check", "check.txt"])
    assert "for 60 of 60 checked items" in capsys.readouterr().out

    def quantise_with_rotated_labels(path):
        config_path = path.with_name("classifier.json")
        config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"labels": ["c1", "c0", "c2"]}))

    monkeypatch.setattr(export, "quantise_graph", quantise_with_rotated_labels)
    paths = set(Path().rglob("*"))
    with pytest.raises(SystemExit, match="under 98%"):
        export_command.main(["model", "new/exported", "--int8", "--check", "check.txt"])
    assert set(Path().rglob("*")) == paths


def test_export_rejects_invalid_arguments_before_tracing():
    classifier = FewShotClassifier().fit(*synthetic_data.generate_blobs([4, 4]))
    classifier.save("model")
    with pytest.raises(SystemExit, match=r"--int8 requires .* Add --check"):
        export_command.main(["model", "exported", "--int8"])
    with pytest.raises(SystemExit, match="model is not empty"):
        export_command.main(["model", "model"])
    with pytest.raises(CurlrunError, match="no item to check"):
        classifier.export("exported", check=[])
