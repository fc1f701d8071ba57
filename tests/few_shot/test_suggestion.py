"""The selection of rows to label, and the search for label errors, from Python."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from synthetic_data import generate_blobs

from curlrun import CurlrunError, Encoder, FewShotClassifier, find_label_errors, suggest_items
from curlrun.data.conversion import convert_items
from curlrun.data.items import Arrays
from curlrun.data.training_items import TrainingItems
from curlrun.few_shot import suggestion
from curlrun.inference.trained import TrainedEncoder


def test_select_covering_rows_equals_exhaustive_greedy_search():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(65, 5)).astype(np.float32)
    weights = rng.random(60)
    directions = suggestion._compute_directions(points)
    similarities = np.maximum(directions @ directions[:60].T, 0)
    expected = list(range(60, 65))
    for _ in range(8):
        expected.append(int(np.argmax([similarities[[*expected, row]].max(0) @ weights for row in range(60)])))
    assert suggestion.select_covering_rows(points[:60], points[60:], weights, 8, 0).tolist() == expected[5:]


def test_sample_targets_estimates_the_total_weight_of_a_subset():
    weights = np.where(np.arange(20_000) < 100, 200.0, 1.0)
    rows, target_weights = suggestion._sample_targets(weights, 0)
    assert target_weights[rows < 100].sum() == 20_000
    assert target_weights[rows >= 10_000].sum() == pytest.approx(10_000, rel=0.1)


def test_suggest_items_selects_one_item_of_each_cluster():
    x, y = generate_blobs([100, 60, 30, 20, 10, 10], dim=8, noise_std=0.1)
    assert sorted(y[suggest_items(x, 6)]) == list(range(6))


def test_suggest_items_returns_each_distinct_unlabelled_item_once():
    x = np.tile(generate_blobs([5, 5])[0], (3, 1))
    assert sorted(suggest_items(x, 30, labelled=[10, 21])) == list(range(2, 10))


def test_suggest_items_does_not_repeat_a_row_of_discrete_features():
    x = np.random.default_rng(0).integers(2, size=(200, 2))
    assert len(suggest_items(x, 10)) == 4


def test_suggest_items_excludes_the_training_items_of_the_classifier():
    x, y = generate_blobs([15, 15])
    classifier = FewShotClassifier().fit(x[::2], y[::2])
    assert sorted(suggest_items(x, 30, classifier)) == list(range(1, 30, 2))


def test_suggest_items_finds_a_cluster_that_the_classifier_has_not_seen():
    x, y = generate_blobs([60, 60, 20], dim=8, noise_std=0.2)
    classifier = FewShotClassifier().fit(x[50:70], y[50:70])
    assert y[suggest_items(np.delete(x, np.s_[50:70], 0), 1, classifier) + 20].tolist() == [2]


def test_suggest_items_prefers_uncertain_items(monkeypatch):
    x = np.random.default_rng(0).normal(size=(600, 3))
    classifier = FewShotClassifier().fit(x[:40], x[:40, 0] > 0)
    confidence = classifier.answer(x[suggest_items(x, 20, classifier)]).confidence.mean()
    monkeypatch.setattr(suggestion, "BASE_WEIGHT", 1e6)
    assert confidence < classifier.answer(x[suggest_items(x, 20, classifier)]).confidence.mean() - 0.03


def test_suggest_items_indexes_the_whole_input_when_it_samples():
    x, y = generate_blobs([100, 100, 100], dim=8, noise_std=0.1)
    assert sorted(y[suggest_items(x, 2, labelled=[0], pool_size=60)]) == [1, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": []}, "X is empty"),
        ({"X": "texts.csv"}, "must be a list"),
        ({"count": 0}, "count must be an integer of at least 1"),
        ({"count": 1001}, "limit of 1,000"),
        ({"pool_size": 100_001}, "limit of 100,000"),
        ({"labelled": [2]}, "indices of the 2 items"),
        ({"classifier": "model"}, "must be a FewShotClassifier"),
        ({"classifier": FewShotClassifier(), "model": "bert"}, "cannot be combined"),
    ],
)
def test_suggest_items_rejects_invalid_arguments(arguments, message):
    with pytest.raises(CurlrunError, match=message):
        suggest_items(**{"X": [[0, 1], [1, 0]]} | arguments)


def test_find_label_errors_ranks_flipped_labels_first():
    x, y = generate_blobs([20] * 4, dim=10, noise_std=0.4)
    flipped_rows = np.arange(3, 80, 10)
    labels = y.copy()
    labels[flipped_rows] = (y[flipped_rows] + 1) % 4
    errors = find_label_errors(x, labels)
    assert sorted(errors.indices[:8]) == flipped_rows.tolist()
    assert errors.suggested_labels[:8].tolist() == y[errors.indices[:8]].tolist()


def test_find_label_errors_disagrees_with_random_labels_of_duplicates_at_chance():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 30)).repeat(2, 0)
    labels = rng.permutation(np.arange(100) % 4).repeat(2)
    assert len(find_label_errors(x, labels).indices) / 200 == pytest.approx(0.75, abs=0.13)


class LookupEncoder(Encoder):
    """Embeds a text as the vector of the first of its words that `vectors` has."""

    kinds = ("text",)

    def __init__(self, vectors):
        super().__init__()
        self.vectors = vectors
        self.dim = len(next(iter(vectors.values())))

    def prepare(self, items):
        words = [next(filter(self.vectors.__contains__, re.findall(r"\w+", text))) for text in items.texts]
        return Arrays(np.float32([self.vectors[word] for word in words]))

    def forward(self, vectors):
        return vectors


@pytest.mark.parametrize("are_names_informative", [True, False])
def test_find_label_errors_uses_class_names_by_their_evidence(are_names_informative):
    rng = np.random.default_rng(0)
    names = np.array(["billing", "card", "delivery", "refund"])
    y = np.arange(60) % 4
    x = 3 * np.eye(4, 200)[y] + rng.normal(size=(60, 200))
    name_vectors = np.eye(4, 200) if are_names_informative else rng.normal(size=(4, 200))
    texts = [f"text{index}" for index in range(60)]
    module = LookupEncoder(dict(zip([*texts, *names], [*x, *name_vectors], strict=True)))
    encoder = TrainedEncoder(module, 1.0, "text", [], torch.device("cpu"))
    false_alarm_count = len(find_label_errors(texts, names[y], encoder).indices)
    baseline_count = len(find_label_errors(texts, y, encoder).indices)
    if are_names_informative:
        assert false_alarm_count < baseline_count / 2
    else:
        assert false_alarm_count == pytest.approx(baseline_count, abs=3)


def test_find_label_errors_keeps_a_group_in_one_fold():
    x, y = generate_blobs([5] * 20, dim=20, noise_std=0.3)
    assert len(find_label_errors(x, y % 2).indices) < 5
    assert len(find_label_errors(x, y % 2, groups=y).indices) > 25


@pytest.mark.parametrize("class_sizes", [[20], [10, 10]])
def test_find_label_errors_lists_the_only_item_of_a_class(class_sizes):
    x, y = generate_blobs(class_sizes, dim=8, noise_std=0.2)
    labels = np.array(["refund", "delivery"])[y]
    labels[3] = "refnud"
    errors = find_label_errors(x, labels)
    assert errors.indices.tolist() == [3]
    assert errors.suggested_labels.tolist() == ["refund"]


def test_find_label_errors_rejects_an_encoder_that_was_trained_on_the_items():
    x, y = generate_blobs([10, 10])
    encoder = FewShotClassifier().fit(x, y).encoder_
    training_items = TrainingItems.from_items(convert_items(x), np.arange(3))
    with pytest.raises(CurlrunError, match="trained on 3 of the 20 items"):
        find_label_errors(x, y, replace(encoder, training_items=training_items))


def test_find_label_errors_rejects_too_few_items():
    with pytest.raises(CurlrunError, match="at least 16 distinct labelled items or groups; got 10"):
        find_label_errors(*generate_blobs([5, 5]))
