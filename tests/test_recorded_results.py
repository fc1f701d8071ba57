"""Loss curves, metrics and predictions of tiny configs equal those of commit 3593228, except in the few-shot cases.

Only public names are used, so the tests are independent of the package's structure. To add a case, run
`python tests/test_recorded_results.py NAME` with the reference version on PYTHONPATH.
Re-record a case, after deleting its entry, only if its method changes on purpose.
"""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import synthetic_data
import torch

import curlrun

FIXTURES = Path(__file__).resolve().parent / "fixtures"
RECORDED_FILE = FIXTURES / "recorded_results.json"
TINY_BERT = FIXTURES / "format-1/data/bert"

RELATIVE_TOLERANCE = 1e-3
ABSOLUTE_TOLERANCE = 2e-4
ACCURACY_TOLERANCE = 0.5  # percentage points; rounding can reorder two nearly equal scores in a few sampled tasks
KNN_TOLERANCE = 3.0  # one test item: rounding decides ties between equidistant neighbours
RESULT_SECTIONS = ["curves", "metrics", "unseen_classes", "scores", "baselines", "theory", "data", "training"]

COMMON_OVERRIDES = (
    "device=cpu train.precision=float32 train.compile=false train.steps=12 wandb.mode=disabled "
    "eval.draws=3 eval.tasks=10 eval.probes=0 eval.baselines=false eval.theory=false"
)
THEORY = "eval.theory=true eval.probes=2 eval.block_size=3"
VECTORS = (
    "+experiment=vectors dataset.path=vectors.npz dataset.item=x dataset.group=group "
    "encoder.dim=6 encoder.hidden=[16] train.batch_size=48 train.lr=0.02"
)
IMAGES = "dataset.path=photos dataset.size=16 encoder.widths=[6,8] encoder.dim=6 train.batch_size=24"
WORDS = "encoder.word_dim=8 train.batch_size=60"
TEXTS = f"+experiment=texts dataset.path=articles {WORDS}"
TABLE = "dataset.path=messages.csv dataset.item=message dataset.group=ticket dataset.label=topic"
RUN_OVERRIDES = {
    "mlp": f"{VECTORS} {THEORY} eval.baselines=true eval.more_shots=[2] seed=3",
    "clipped_sgd": f"{VECTORS} train.optimizer=sgd train.lr=0.5 train.clip=0.05",
    "finite_k_hinge": f"{VECTORS} {THEORY} objective=hinge objective.k=2 objective.block_size=2 train.tuples=one",
    "supervised": f"{VECTORS} objective=supervised ~objective.block_size",
    "supcon": f"{VECTORS} objective=supcon train.projection=5",
    "noise": f"{VECTORS} dataset.noise=0.3 dataset.labels=6 eval.split=val",
    "gaussian": f"+experiment=gaussian dataset.size=400 dataset.dim=6 objective.k=all train.batch_size=64 {THEORY}",
    "convnet_muon": (
        f"+experiment=images {IMAGES} eval.baselines=true train.augment.orientations=8 "
        "train.augment.zoom=0.3 train.augment.colour=0.3 train.augment.cutout=0.2"
    ),
    "augmentation_pairs": f"+experiment=images_ungrouped {IMAGES} encoder.layer=null",
    "rotation": f"+experiment=images_ungrouped {IMAGES} encoder.layer=2 objective=rotation ~objective.block_size "
    "~objective.temperature",
    "gru_dropout": f"{TEXTS} encoder=gru encoder.dim=6 encoder.hidden=5 encoder.dropout=0.3",
    "mean_words": f"{TEXTS} {THEORY} encoder.dim=6 train.embedding_lr=0.03 eval.baselines=true",
    "quickthoughts": f"{TEXTS} objective=quickthoughts",
    "word2vec": "+experiment=word2vec dataset.path=articles encoder.word_dim=8 objective.subsample=0.02 "
    "train.batch_size=256",
    "table": f"+experiment=table {TABLE} {WORDS} {THEORY}",
    "pairs": f"+experiment=pairs dataset.path=pairs.csv dataset.item=question dataset.other=answer {WORDS} {THEORY}",
    "transformer_keep_better": f"+experiment=table_pretrained {TABLE} encoder.model={TINY_BERT} train.batch_size=30 "
    "train.lr=0.003",
}


def write_datasets():
    """Write every data set that RUN_OVERRIDES names into the working directory."""
    features, groups = synthetic_data.generate_blobs([30] * 10, dim=6)
    np.savez("vectors.npz", x=features, group=groups)
    synthetic_data.write_image_groups(Path("photos"), 6, 15)
    synthetic_data.write_articles(Path("articles"), 8, 30)
    synthetic_data.write_csv("messages.csv", synthetic_data.generate_ticket_rows(30, 8))
    rng = np.random.default_rng(1)
    pairs = [
        [synthetic_data.generate_sentence(index % 12, rng), synthetic_data.generate_sentence(index % 12, rng)]
        for index in range(150)
    ]
    synthetic_data.write_csv("pairs.csv", [["question", "answer"], *pairs])


def create_queries(kind):
    rng = np.random.default_rng(2)
    if kind == "text":
        return [synthetic_data.generate_sentence(topic, rng) for topic in range(2)]
    if kind == "image":
        return [synthetic_data.generate_image(group, rng, 16) for group in range(2)]
    return rng.normal(size=(2, 6))


def compute_run_results(name):
    results = curlrun.run(*COMMON_OVERRIDES.split(), *RUN_OVERRIDES[name].split(), folder=name)
    sections = {section: results[section] for section in RESULT_SECTIONS if section in results}
    encoder = curlrun.load(name)
    sections["embeddings"] = encoder.embed(create_queries(encoder.kind)).tolist()
    for key in ["paths", "files", "told"]:  # these depend on the host or on wording
        sections["training"].pop(key, None)
    return sections


def fit_vector_classifier():
    features, labels = synthetic_data.generate_blobs([12] * 4, dim=6)
    unlabelled, _ = synthetic_data.generate_blobs([30] * 4, dim=6, seed=1)
    return curlrun.FewShotClassifier(device="cpu", seed=1).fit(features, labels, unlabelled)


def fit_text_classifier():
    texts, labels = synthetic_data.generate_intents(3, 10)
    unlabelled, _ = synthetic_data.generate_intents(3, 12, 1)
    return curlrun.FewShotClassifier(str(TINY_BERT), tune=True, device="cpu").fit(texts, labels, unlabelled)


CLASSIFIER_FITTERS = {"few_shot_vectors": fit_vector_classifier, "few_shot_texts": fit_text_classifier}


def compute_classifier_results(name):
    CLASSIFIER_FITTERS[name]().save(name)
    classifier = curlrun.load_classifier(name)
    queries = create_queries(classifier.encoder_.kind)
    forecast = classifier.forecast_
    return {
        "tuned": classifier.tuned_,
        "used": classifier.used_,
        "forecast": {field: getattr(forecast, field) for field in ["accuracy", "low", "high", "tested"]},
        "embeddings": classifier.encoder_.embed(queries).tolist(),
        "probabilities": classifier.predict_proba(queries).tolist(),
        "similarity": classifier.answer(queries).similarity.tolist(),
    }


def compute_results(name):
    """Return the results of a case as {"section/key/...": scalar}."""
    if name in RUN_OVERRIDES:
        return dict(flatten_values(compute_run_results(name)))
    return dict(flatten_values(compute_classifier_results(name)))


def flatten_values(value, path=""):
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield path, value
        return
    for key, child in value.items():
        yield from flatten_values(child, f"{path}/{key}".lstrip("/"))


def add_tolerance(path, expected):
    if not isinstance(expected, float):
        return expected
    if "/knn" in path:
        return pytest.approx(expected, abs=KNN_TOLERANCE)
    if path.startswith(("metrics", "unseen_classes", "scores", "baselines")):
        return pytest.approx(expected, abs=ACCURACY_TOLERANCE)
    return pytest.approx(expected, rel=RELATIVE_TOLERANCE, abs=ABSOLUTE_TOLERANCE)


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recorded")
    with contextlib.chdir(directory):
        write_datasets()
    return directory


@pytest.mark.parametrize("name", [*RUN_OVERRIDES, *CLASSIFIER_FITTERS])
def test_results_match_recorded_values(name, dataset_directory, monkeypatch):
    monkeypatch.chdir(dataset_directory)
    float32_capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": False}  # FewShotClassifier has no precision
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: float32_capabilities)
    recorded = json.loads(RECORDED_FILE.read_text())[name]
    actual = compute_results(name)
    mismatches = {
        path: (actual.get(path), expected)
        for path, expected in recorded.items()
        if actual.get(path, "missing") != add_tolerance(path, expected)
    }
    assert mismatches == {}


def record_cases(names):
    recorded = json.loads(RECORDED_FILE.read_text()) if RECORDED_FILE.exists() else {}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.environ["CURLRUN_CACHE"] = directory
        write_datasets()
        for name in names:
            rounded = json.loads(
                json.dumps(compute_results(name)), parse_float=lambda text: float(f"{float(text):.7g}")
            )
            recorded.setdefault(name, rounded)
    lines = [f"{json.dumps(name)}:{json.dumps(values, separators=(',', ':'))}" for name, values in recorded.items()]
    RECORDED_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record_cases(sys.argv[1:])
