"""Measure the results of docs/labelling.md, with a frozen model whose embeddings are computed once.

TEXTS has a directory for each of the tasks, with train, valid and test as .csv.gz files of text and label.
"""

import argparse
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from sklearn.metrics import accuracy_score, matthews_corrcoef

from curlrun import Encoder, FewShotClassifier, find_label_errors, suggest_items
from curlrun.data.conversion import convert_items
from curlrun.data.items import Arrays
from curlrun.encoders.base import build_encoder
from curlrun.encoders.language import ENGLISH_MODEL
from curlrun.encoders.transformer import Transformer
from curlrun.few_shot.fine_tuning import E5_MODEL_PATTERN, E5_PREFIX
from curlrun.inference.trained import TrainedEncoder

TASKS = ("sst5", "counterfactual", "reviews", "emotion", "enron_spam", "ag_news")
MAX_TOKEN_COUNT = 128
TRAIN_ROW_COUNT = 1000  # the first rows of the training split, from which each draw samples
TEST_ROW_COUNT = 1000  # the first rows of the evaluation split
POOL_SIZE = 600
ROUND_SIZE = 8  # times the class count
LATER_ROUND_COUNT = 2
RANDOM_REPEAT_COUNT = 3  # of the random baseline, in each draw
NOISY_CLASS_SIZE = 20
FLIPPED_FRACTION = 0.1


class CachedEncoder(Encoder):
    """Looks up the embeddings of a frozen text model, and computes only those that are not in the file `path`."""

    kinds = ("text",)

    def __init__(self, model, path):
        super().__init__()
        prefix = E5_PREFIX if E5_MODEL_PATTERN.search(model) else None
        settings = {"model": model, "prefix": prefix, "max_tokens": MAX_TOKEN_COUNT}
        module = build_encoder(Transformer, settings, convert_items(["a"]), np.arange(1))
        self.encoder = TrainedEncoder(module, 1.0, "text", [], torch.device("cpu"))
        self.dim = module.dim
        self.path = path
        self.embeddings = {}
        if path.exists():
            table = pl.read_parquet(path)
            self.embeddings = dict(zip(table["text"], table["embedding"].to_numpy(), strict=True))

    def __deepcopy__(self, _):
        return self

    def prepare(self, items):
        if new_texts := [text for text in items.texts.unique() if text not in self.embeddings]:
            self.embeddings.update(zip(new_texts, self.encoder.embed(new_texts), strict=True))
        return Arrays(np.stack([self.embeddings[text] for text in items.texts]))

    def forward(self, embeddings):
        return embeddings

    def save_cache(self):
        embeddings = np.stack(list(self.embeddings.values()))
        pl.DataFrame({"text": list(self.embeddings), "embedding": embeddings}).write_parquet(self.path)


class Task(NamedTuple):
    name: str
    encoder: TrainedEncoder
    train_rows: pl.DataFrame
    test_rows: pl.DataFrame

    def fit_classifier(self, rows):
        return FewShotClassifier(self.encoder, tune=False).fit(rows["text"], rows["label"])

    def compute_score(self, rows):
        """Return the test score, in percent, of a classifier of `rows`."""
        if rows["label"].n_unique() == 1:
            predictions = np.repeat(rows["label"][0], len(self.test_rows))
        else:
            predictions = self.fit_classifier(rows).predict(self.test_rows["text"])
        metric = matthews_corrcoef if self.name == "counterfactual" else accuracy_score
        return 100 * metric(self.test_rows["label"].to_numpy(), predictions.astype(object))

    def compute_random_score(self, pool, indices, count, rng):
        """Return the mean score with `count` random rows of `pool` added to those at `indices`."""
        other_indices = np.setdiff1d(np.arange(len(pool)), indices)
        samples = (rng.choice(other_indices, count, replace=False) for _ in range(RANDOM_REPEAT_COUNT))
        return np.mean([self.compute_score(pool[np.append(indices, sample)]) for sample in samples])


def measure_selection(task, seed, later_round_count=LATER_ROUND_COUNT):
    """Score the first round, and all rounds. The random baseline of the later rounds has the same first round."""
    rng = np.random.default_rng(seed)
    pool = task.train_rows[rng.permutation(len(task.train_rows))[:POOL_SIZE]]
    count = ROUND_SIZE * task.train_rows["label"].n_unique()
    first_indices = suggest_items(pool["text"], count, model=task.encoder)
    scores = {
        "first round, random": task.compute_random_score(pool, np.arange(0), count, rng),
        "first round, suggested": task.compute_score(pool[first_indices]),
    }
    if not later_round_count:
        return scores
    indices = first_indices
    for _ in range(later_round_count):
        if pool["label"][indices].n_unique() == 1:
            new_indices = suggest_items(pool["text"], count, labelled=indices, model=task.encoder)
        else:
            new_indices = suggest_items(pool["text"], count, task.fit_classifier(pool[indices]))
        indices = np.append(indices, new_indices)
    return scores | {
        "later rounds, random": task.compute_random_score(pool, first_indices, later_round_count * count, rng),
        "later rounds, suggested": task.compute_score(pool[indices]),
    }


def measure_label_errors(task, seed):
    """Flip labels of evaluation rows, and return the share of flipped ones among as many top suspects."""
    rng = np.random.default_rng(seed)
    rows = task.test_rows[rng.permutation(len(task.test_rows))]
    rows = rows.group_by("label", maintain_order=True).head(NOISY_CLASS_SIZE)
    classes, class_indices = np.unique(rows["label"].to_numpy().astype(str), return_inverse=True)
    flipped_rows = rng.choice(len(rows), round(FLIPPED_FRACTION * len(rows)), replace=False)
    class_indices[flipped_rows] += rng.integers(1, len(classes), len(flipped_rows))
    errors = find_label_errors(rows["text"], classes[class_indices % len(classes)], task.encoder, seed=seed)
    return {"flipped among the top suspects": 100 * np.isin(flipped_rows, errors.indices[: len(flipped_rows)]).mean()}


def read_split(directory, split, row_count):
    return pl.read_csv(directory / f"{split}.csv.gz").drop_nulls().head(row_count).unique("text", maintain_order=True)


def print_table(records):
    """Print each task's mean, and the mean of the tasks with its standard error over the draws."""
    for (measurement,), rows in pl.DataFrame(records).group_by("measurement", maintain_order=True):
        task_means = rows.group_by("task", maintain_order=True).agg(pl.mean("score"))
        draw_means = rows.group_by("seed").agg(pl.mean("score"))["score"].to_numpy()
        cells = ", ".join(f"{task} {score:.1f}" for task, score in task_means.iter_rows())
        standard_error = draw_means.std() / np.sqrt(max(len(draw_means) - 1, 1))
        print(f"{measurement}: {draw_means.mean():.1f} ± {standard_error:.1f} ({cells})")


BENCHMARKS = {
    "first": lambda task, seed: measure_selection(task, seed, later_round_count=0),
    "rounds": measure_selection,
    "errors": measure_label_errors,
}


def main(argv=None):
    parser = argparse.ArgumentParser("python -m scripts.labelling", description=__doc__)
    parser.add_argument("benchmark", choices=list(BENCHMARKS))
    parser.add_argument("texts", metavar="TEXTS", type=Path)
    parser.add_argument("--split", choices=["valid", "test"], default="valid")
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--model", default=ENGLISH_MODEL)
    parser.add_argument("--cache", type=Path, default=Path("outputs"), help="the directory of the cached embeddings")
    arguments = parser.parse_args(argv)
    module = CachedEncoder(arguments.model, arguments.cache / f"{Path(arguments.model).name}-embeddings.parquet")
    encoder = TrainedEncoder(module, 1.0, "text", [], torch.device("cpu"))
    records = []
    for name in arguments.tasks:
        train_rows = read_split(arguments.texts / name, "train", TRAIN_ROW_COUNT)
        task = Task(name, encoder, train_rows, read_split(arguments.texts / name, arguments.split, TEST_ROW_COUNT))
        for seed in range(arguments.draws):
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # about classes with one row
                scores = BENCHMARKS[arguments.benchmark](task, seed)
            records += [{"task": name, "seed": seed, "measurement": key, "score": scores[key]} for key in scores]
        module.save_cache()
        print(f"Finished {name}.", flush=True)
    print_table(records)


if __name__ == "__main__":
    main()
