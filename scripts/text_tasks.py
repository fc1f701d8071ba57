"""Measure the classifier on text tasks beyond intents, from eight labels a class or from none.

TEXTS has a directory for each task, with train, valid and test as .csv.gz files of the columns text and label.
The metric is accuracy, or Matthews correlation for the counterfactuals. The training split is the unlabelled pool.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.metrics import accuracy_score, matthews_corrcoef

from curlrun import FewShotClassifier
from curlrun.devices import select_device
from curlrun.few_shot.fine_tuning import E5_MODEL_PATTERN, E5_PREFIX, cache_lower_layers, load_initial_encoder
from curlrun.few_shot.fitting import MIN_SAMPLED_TEXT_COUNT
from scripts.few_shot import compute_calibration_error

TASKS = ("sst5", "counterfactual", "reviews", "emotion", "ag_news", "enron_spam")
SHOT_COUNT = 8


def read_split(directory, split):
    return pl.read_csv(directory / f"{split}.csv.gz").drop_nulls()


def draw_shots(train_rows, seed):
    shuffled_rows = train_rows.sample(fraction=1, shuffle=True, seed=seed)
    return shuffled_rows.group_by("label", maintain_order=True).head(SHOT_COUNT)


def compute_metric(task, labels, predictions):
    metric = matthews_corrcoef if task.startswith("counterfactual") else accuracy_score
    return 100 * metric(labels, predictions)


def predict_with_curlrun(encoder, shots, pool, texts, seed, arguments):
    """Return the labels and confidences of `texts`."""
    classifier = FewShotClassifier(encoder, forecast=arguments.forecast, seed=seed)
    if arguments.method == "no-labels":
        classifier.set_params(names=shots["label"].unique().sort().to_list()).fit(pool)
    else:
        classifier.fit(shots["text"], shots["label"], pool if arguments.pool else None)
    answers = classifier.answer(texts)
    return answers.label, answers.confidence


def predict_with_setfit(model_name, shots, texts, seed, device):
    """SetFit with its default settings, and the prefix that the model expects."""
    import datasets
    import setfit

    prefix = E5_PREFIX if E5_MODEL_PATTERN.search(model_name) else ""
    model = setfit.SetFitModel.from_pretrained(model_name, device=str(device))
    examples = datasets.Dataset.from_dict({"text": list(prefix + shots["text"]), "label": list(shots["label"])})
    with tempfile.TemporaryDirectory() as directory:
        settings = setfit.TrainingArguments(
            directory, seed=seed, save_strategy="no", report_to="none", show_progress_bar=False
        )
        setfit.Trainer(model, settings, examples).train()
    probabilities = np.asarray(model.predict_proba(list(prefix + texts), as_numpy=True))
    return model.model_head.classes_[probabilities.argmax(1)], probabilities.max(1)


def evaluate_task(task, arguments):
    """Print and return the mean metric and calibration error. All draws share the output of the frozen layers."""
    train_rows = read_split(arguments.texts / task, "train")
    test_rows = read_split(arguments.texts / task, arguments.split).head(arguments.rows)
    pool = train_rows["text"].head(MIN_SAMPLED_TEXT_COUNT)
    labels = test_rows["label"].to_numpy()
    device = select_device("auto")
    encoder, model_name = load_initial_encoder(
        arguments.model, draw_shots(train_rows, 0)["text"], device, arguments.quality
    )
    results = []
    with cache_lower_layers(encoder):
        for seed in range(arguments.draws):
            shots = draw_shots(train_rows, seed)
            if arguments.method == "setfit":
                predictions, confidences = predict_with_setfit(model_name, shots, test_rows["text"], seed, device)
            else:
                predictions, confidences = predict_with_curlrun(
                    encoder, shots, pool, test_rows["text"], seed, arguments
                )
            calibration_error = compute_calibration_error(confidences, predictions == labels)
            results.append((compute_metric(task, labels, predictions), calibration_error))
    means = np.mean(results, 0)
    draws = " ".join(f"{metric:.1f}" for metric, _ in results)
    print(f"{task}, {model_name}: {means[0]:.1f} ({draws}); calibration error {means[1]:.1f}", flush=True)
    return means


def main():
    parser = argparse.ArgumentParser("python -m scripts.text_tasks", description=__doc__)
    parser.add_argument("texts", metavar="TEXTS", type=Path)
    parser.add_argument("--method", choices=["curlrun", "no-labels", "setfit"], default="curlrun")
    parser.add_argument("--split", choices=["valid", "test"], default="valid")
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--rows", type=int, default=2500, help="the number of rows of the split to score")
    parser.add_argument("--model")
    parser.add_argument("--quality", choices=["default", "best"], default="default")
    parser.add_argument("--pool", action="store_true", help="also fit to unlabelled texts")
    parser.add_argument("--forecast", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    metric, calibration_error = np.mean([evaluate_task(task, arguments) for task in arguments.tasks], 0)
    print(f"mean: {metric:.1f}; calibration error {calibration_error:.1f}")


if __name__ == "__main__":
    main()
