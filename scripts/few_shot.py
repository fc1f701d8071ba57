"""Measure the results of docs/few-labels.md.

INTENTS contains banking77/ and clinc150/. Each has CSV files with the columns text and intent: train_5, train_10,
train, valid and test. clinc150/ also has out_of_scope_valid and out_of_scope_test.
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from curlrun import CurlrunError, FewShotClassifier
from curlrun.data.datasets.built_in import read_cifar100


class Variant(NamedTuple):
    quality: str = "default"
    shot_count: int = 5
    uses_names: bool = True
    uses_unlabelled: bool = False


MINILM = "sentence-transformers/all-MiniLM-L6-v2"
VARIANTS = {
    "default": Variant(),
    "no-names": Variant(uses_names=False),
    "best": Variant("best"),
    "best-pool": Variant("best", uses_unlabelled=True),
    "best-10": Variant("best", shot_count=10),
}
PRECISIONS = (0.9, 0.95)
L2_PENALTIES = (1, 0.1, 0.01, 0.001)


def read_intents(directory, split):
    """Return the texts of `split`, and their labels or None."""
    table = pl.read_csv(directory / f"{split}.csv")
    labels = table["intent"].to_numpy() if "intent" in table else None
    return table["text"].to_list(), labels


def compute_calibration_error(confidence, is_correct):
    """Return the expected calibration error in percentage points, over 15 uniform bins."""
    bin_indices = (15 * confidence).astype(int).clip(max=14)
    return 100 * np.abs(np.bincount(bin_indices, confidence - is_correct)).sum() / len(is_correct)


def iter_metric_texts(classifier, directory, split):
    texts, labels = read_intents(directory, split)
    answers = classifier.answer(texts)
    is_correct = answers.label == labels
    accuracy = 100 * is_correct.mean()
    forecast = classifier.forecast_
    yield f"top-1 {accuracy:.1f}"
    yield f"ECE {compute_calibration_error(answers.confidence, is_correct):.1f}"
    if (directory / f"out_of_scope_{split}.csv").exists():
        outlier_answers = classifier.answer(read_intents(directory, f"out_of_scope_{split}")[0])
        similarities = np.append(answers.similarity, outlier_answers.similarity)
        is_in_scope = np.arange(len(similarities)) < len(texts)
        yield f"AUROC {roc_auc_score(is_in_scope, similarities):.3f}"
        if forecast:
            yield f"out of scope flagged {100 * outlier_answers.out_of_scope.mean():.1f}"
    if not forecast:
        return
    coverage = "covers" if forecast.low <= accuracy <= forecast.high else "MISSES"
    yield f"in scope flagged {100 * answers.out_of_scope.mean():.1f}"
    yield f"forecast {forecast.low:.1f} to {forecast.high:.1f} {coverage}"
    for precision in PRECISIONS:
        try:
            is_answered = (answers.confidence >= classifier.least_confidence(precision)) & ~answers.out_of_scope
        except CurlrunError:
            yield f"at {precision}: refused"
        else:
            imprecise_indices = classifier.fitted_.out_of_fold.find_imprecise_classes(precision)
            is_answered &= ~np.isin(answers.label, classifier.classes_[imprecise_indices])
            yield f"at {precision}: {100 * is_correct[is_answered].mean():.1f} on {100 * is_answered.mean():.0f}%"


def format_metrics(classifier, directory, split):
    return "; ".join(iter_metric_texts(classifier, directory, split))


def evaluate_variants(directory, arguments):
    for name in arguments.rows:
        variant = VARIANTS[name]
        unlabelled_texts = read_intents(directory, "train")[0] if variant.uses_unlabelled else None
        start_time = time.perf_counter()
        classifier = FewShotClassifier(
            arguments.model, variant.uses_names, forecast=arguments.forecast, quality=variant.quality
        )
        classifier.fit(*read_intents(directory, f"train_{variant.shot_count}"), unlabelled_texts)
        seconds = time.perf_counter() - start_time
        metrics = format_metrics(classifier, directory, arguments.split)
        print(f"{directory.name}, {name}: {metrics}; {seconds:.0f} s", flush=True)


def evaluate_episodes(directory, arguments):
    """Fit on a different sample of five examples per class for each seed."""
    table = pl.read_csv(directory / "train.csv")
    for seed in range(arguments.draws):
        examples = table.sample(fraction=1, shuffle=True, seed=seed).group_by("intent", maintain_order=True).head(5)
        classifier = FewShotClassifier(seed=seed).fit(examples["text"], examples["intent"])
        print(f"{directory.name}, draw {seed}: {format_metrics(classifier, directory, arguments.split)}", flush=True)


def evaluate_shuffled_labels(directory, arguments):
    """With shuffled labels and no class names, every accuracy must be at chance level."""
    texts, labels = read_intents(directory, "train_5")
    classifier = FewShotClassifier(names=False).fit(texts, np.random.default_rng(0).permutation(labels))
    print(f"{directory.name}, noise: {format_metrics(classifier, directory, arguments.split)}", flush=True)


def evaluate_cifar100(arguments):
    """Fit on five images per class, and compare with logistic regression on the same embeddings."""
    dataset = read_cifar100("val" if arguments.split == "valid" else "test")
    rng = np.random.default_rng(0)
    examples = dataset.task.fit.sample_examples(5, rng)
    test_examples = dataset.task.test.sample_examples(arguments.photos, rng)
    images = dataset.items.array[examples.members.index]
    classifier = FewShotClassifier(arguments.model).fit(images, examples.labels)
    x = classifier.encoder_.embed(images)
    test_x = classifier.encoder_.embed(dataset.items.array[test_examples.members.index])
    probabilities = classifier.head_(torch.from_numpy(test_x))[0].numpy()
    is_correct = probabilities.argmax(1) == test_examples.labels
    calibration_error = compute_calibration_error(probabilities.max(1), is_correct)
    print(f"curlrun {100 * is_correct.mean():.1f}; ECE {calibration_error:.1f}")
    print(str(classifier.forecast_).splitlines()[0])
    for alpha in L2_PENALTIES:
        regression = LogisticRegression(alpha=alpha, max_iter=1000).fit(x, examples.labels)
        print(f"logistic regression, alpha={alpha}: {100 * regression.score(test_x, test_examples.labels):.1f}")


TEXT_BENCHMARKS = {"table": evaluate_variants, "draws": evaluate_episodes, "noise": evaluate_shuffled_labels}


def main():
    parser = argparse.ArgumentParser("python -m scripts.few_shot", description=__doc__)
    parser.add_argument("benchmark", choices=[*TEXT_BENCHMARKS, "photos"])
    parser.add_argument("intents", metavar="INTENTS", type=Path, nargs="?")
    parser.add_argument("--split", choices=["valid", "test"], default="valid")
    parser.add_argument("--data", nargs="+", default=["banking77", "clinc150"])
    parser.add_argument("--rows", nargs="+", choices=list(VARIANTS), default=list(VARIANTS))
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--model", help="replaces the default model of `table` and `photos`")
    parser.add_argument("--forecast", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--photos", type=int, default=10, help="test images per class")
    arguments = parser.parse_args()
    if arguments.benchmark == "photos":
        evaluate_cifar100(arguments)
    elif arguments.intents is None:
        parser.error(f"the benchmark {arguments.benchmark} requires the directory INTENTS")
    else:
        for name in arguments.data:
            TEXT_BENCHMARKS[arguments.benchmark](arguments.intents / name, arguments)


if __name__ == "__main__":
    main()
