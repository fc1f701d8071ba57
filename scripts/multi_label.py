"""Measure the results of docs/multi-label.md: micro-F1 against one-vs-rest logistic regression on the same model.

DIRECTORY has train.csv.gz, valid.csv.gz and test.csv.gz, with the columns text and label. A label is tags joined by ;.
"""

import argparse
import itertools
import time
import warnings
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer

from curlrun import FewShotClassifier
from curlrun.data.tags import parse_tags

SPLITS = ("train", "valid", "test")
L2_PENALTIES = (0.1, 0.01, 0.001, 0.0001)
CLASS_WEIGHTS = {"logistic": None, "balanced logistic": "balanced"}


def read_split(directory, split):
    """Return the texts of `split`, and a list of tags for each."""
    table = pl.read_csv(directory / f"{split}.csv.gz")
    return table["text"], parse_tags(table["label"], ";")


def compute_micro_f1(true_tags, predicted_tags):
    return 100 * f1_score(true_tags, predicted_tags, average="micro")


def score_logistic_regression(embeddings, indicators, rows, split):
    """Return the micro-F1 on `split` for each class weighting, with the penalty that validates best."""
    scores = {}
    for name, class_weight in CLASS_WEIGHTS.items():
        regressions = (LogisticRegression(alpha=value, class_weight=class_weight) for value in L2_PENALTIES)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # a draw may lack a tag
            models = [
                OneVsRestClassifier(regression).fit(embeddings["train"][rows], indicators["train"][rows])
                for regression in regressions
            ]
        best = max(models, key=lambda model: compute_micro_f1(indicators["valid"], model.predict(embeddings["valid"])))
        scores[name] = compute_micro_f1(indicators[split], best.predict(embeddings[split]))
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", metavar="DIRECTORY", type=Path)
    parser.add_argument("--split", choices=SPLITS[1:], default="valid")
    parser.add_argument("--rows", type=int, nargs="+", default=[200, 0], help="training rows; 0 is all")
    parser.add_argument("--draws", type=int, default=5, help="each has its own rows and folds")
    parser.add_argument("--model")
    parser.add_argument("--tune", action="store_true", help="fine-tune once, without a forecast")
    args = parser.parse_args()

    texts, tag_lists = zip(*(read_split(args.directory, split) for split in SPLITS), strict=True)
    texts = dict(zip(SPLITS, texts, strict=True))
    tag_lists = dict(zip(SPLITS, (column.to_list() for column in tag_lists), strict=True))
    binarizer = MultiLabelBinarizer().fit(itertools.chain(*tag_lists.values()))
    indicators = {split: binarizer.transform(tag_lists[split]) for split in SPLITS}
    frozen = FewShotClassifier(args.model, tune=False).fit(texts["train"][:20], tag_lists["train"][:20])
    embeddings = {split: frozen.transform(texts[split]) for split in {"train", "valid", args.split}}
    options = {"tune": True, "forecast": False} if args.tune else {}

    for row_count in args.rows:
        results = []
        baselines = None
        for seed in range(args.draws):
            rows = np.random.default_rng(seed).permutation(len(texts["train"]))[: row_count or None]
            start_time = time.process_time()
            classifier = FewShotClassifier(args.model, seed=seed, **options)
            classifier.fit(texts["train"][rows], [tag_lists["train"][row] for row in rows])
            seconds = time.process_time() - start_time
            features = classifier.transform(texts[args.split]) if classifier.tuned_ else embeddings[args.split]
            predictions = binarizer.transform(classifier.fitted_.predict_embeddings(features).label)
            if row_count or not baselines:  # with all rows, the baselines are the same in each draw
                baselines = score_logistic_regression(embeddings, indicators, rows, args.split)
            forecast = {name: getattr(classifier.forecast_, name, np.nan) for name in ("micro_f1", "low", "high")}
            scores = {"curlrun": compute_micro_f1(indicators[args.split], predictions), **baselines}
            results.append(scores | {"forecast": forecast.pop("micro_f1"), **forecast, "CPU seconds": seconds})
        table = pl.DataFrame(results)
        print(f"{len(rows):,} rows; the last line is the mean")
        print(pl.concat([table, table.mean()]).write_csv(float_precision=1), flush=True)


if __name__ == "__main__":
    main()
