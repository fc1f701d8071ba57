"""The baselines of a run: the untrained encoder, and TF-IDF or the centred raw values."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import torch

from curlrun.config.metric_keys import MetricKey
from curlrun.config.schema import EvalConfig
from curlrun.data.dataset import Dataset, Examples, Task
from curlrun.data.items import Arrays, Items, Texts
from curlrun.data.words import split_words
from curlrun.encoders.embedding import Embedder
from curlrun.evaluation.results import Accuracies, Scores
from curlrun.evaluation.scoring import (
    AccuracyAccumulator,
    ClassificationProblem,
    Estimate,
    RankMetrics,
    compute_rank_counts,
    get_chunk_row_count,
)
from curlrun.evaluation.table import transpose_columns
from curlrun.experiment.metrics import compute_encoder_metrics, compute_metrics, embed_split, select_tasks
from curlrun.groups import Groups

RAW_BASELINE_NAMES = {"text": "TF-IDF", "image": "raw pixels", "vector": "raw features"}
MAX_TEST_COUNT = 10_000
MAX_UNSAMPLED_ITEM_COUNT = 200_000  # the untrained encoder is evaluated on a sample of a task with more items
MAX_SAMPLED_CLASS_SIZE = 1000  # enough for the class means to have converged
MAX_TRAIN_VALUE_COUNT = 50_000_000
EPISODE_COUNT = 10
SUBSAMPLED_IMAGE_SIZE = 32


def compute_baselines(
    dataset: Dataset, untrained_embedder: Embedder | None, config: EvalConfig, seed: int
) -> dict[str, Scores]:
    """Return the `baselines` of the results."""
    baselines = (
        {"untrained": _evaluate_encoder(untrained_embedder, dataset, config, seed)} if untrained_embedder else {}
    )
    scores: Scores = {"metrics": _evaluate_raw_features(dataset.items, dataset.task, config) if dataset.task else {}}
    if dataset.unseen:
        scores["unseen_classes"] = _evaluate_raw_features(dataset.items, dataset.unseen, config)
    if dataset.task or dataset.unseen:
        baselines[RAW_BASELINE_NAMES[dataset.items.kind]] = scores
    return baselines


def _evaluate_encoder(embedder: Embedder, dataset: Dataset, config: EvalConfig, seed: int) -> Scores:
    """Evaluate a large task on a sample, unless kNN and recall are requested: they depend on the number of items."""
    task = dataset.task
    sample = None
    if task and not config.neighbours and _count_items(task) > MAX_UNSAMPLED_ITEM_COUNT:
        sample = _sample_task(task, config.shots)
        omitted_indices = np.setdiff1d(task.test.members.index, sample.test.members.index)
        held_out = dataset.held_out.filter_items(~np.isin(dataset.held_out.index, omitted_indices))
        dataset = replace(dataset, task=sample, held_out=held_out)
        if len(sample.fit) < len(task.fit):  # Tr on fewer labels would understate the baseline
            config = config.model_copy(update={"trained": False})
    embeddings = embed_split(embedder, dataset)
    scores = compute_metrics(embeddings, config, seed, is_baseline=True)
    if sample:
        scores["test_sample_size"] = len(sample.test)
    return {**scores, **compute_encoder_metrics(embedder, embeddings, config)}


def _count_items(task: Task) -> int:
    return len(task.fit.members.index) + len(task.test.members.index)


def _sample_task(task: Task, shot_count: int) -> Task:
    """Sample the test examples in proportion to the class sizes, with enough on average for μ-5-unseen."""
    rng = np.random.default_rng(0)
    test_count = min(len(task.test), max(MAX_TEST_COUNT, 2 * shot_count * task.class_count))
    examples_by_class = Groups.from_group_ids(task.test.labels).shuffle_items(rng).index
    test = task.test.select_examples(examples_by_class[np.arange(test_count) * len(task.test) // test_count])
    fit = task.fit.sample_examples(max(MAX_SAMPLED_CLASS_SIZE, shot_count), rng)
    return replace(task, fit=fit, test=test)


def _evaluate_raw_features(items: Items, task: Task, config: EvalConfig) -> Accuracies:
    rng = np.random.default_rng(0)
    train = task.fit
    test = task.test.select_examples(rng.permutation(len(task.test))[:MAX_TEST_COUNT])
    if isinstance(items, Texts):
        x, test_x = _compute_tf_idf(items, train, test)
    else:
        assert isinstance(items, Arrays)
        test_x = _flatten_examples(items, test)
        train = train.sample_examples(
            max(config.shots, MAX_TRAIN_VALUE_COUNT // test_x.shape[1] // task.class_count), rng
        )
        x = _flatten_examples(items, train)
        mean = x.mean(0, dtype=np.float32 if items.kind == "image" else np.float64)
        x = (x - mean).astype(np.float32, copy=False)
        x *= 2.0 ** -math.frexp(np.ptp(x))[1]  # exact; scikit-learn does not normalise a row of norm below 1e-6
        test_x = (test_x - mean).astype(np.float32, copy=False)
    classes, y = np.unique(train.labels, return_inverse=True)
    problem = ClassificationProblem(_normalize_rows(x), y, test_x, np.searchsorted(classes, test.labels))
    ways, top = select_tasks(config, task.fit.labels, task.test.labels)
    is_scored = np.bincount(problem.test_y, minlength=len(classes)) > 0
    columns = {
        MetricKey(shot_count=count).column: problem.evaluate_classifier(
            partial(_evaluate_cosine_classifier, shot_count=count), is_scored, ways, top
        )
        for count in (None, config.shots)
    }
    return transpose_columns(RankMetrics(len(classes), ways, top).names, columns)


def _evaluate_cosine_classifier(
    problem: ClassificationProblem, metrics: RankMetrics, shot_count: int | None
) -> dict[str, Estimate]:
    """Classify by cosine similarity to the mean of `shot_count` rows per class, or of all rows if it is None."""
    x, y, test_x, test_y = problem
    rng = np.random.default_rng(0)
    classes = Groups.from_group_ids(y)
    accumulator = AccuracyAccumulator(metrics, test_y)
    chunk_size = get_chunk_row_count(len(classes), torch.device("cpu"))
    for episode in range(EPISODE_COUNT if shot_count else 1):
        shots = classes.shuffle_items(rng).truncate_groups(shot_count) if shot_count else classes
        rows = np.arange(episode % len(test_y), len(test_y), 1 + len(test_y) // 2000 if shot_count else 1)
        means = _normalize_rows(_build_membership_matrix(shots, len(y)) @ x).T
        means = means.tocsr() if scipy.sparse.issparse(means) else means
        rank_counts = []
        for chunk in np.array_split(rows, math.ceil(len(rows) / chunk_size)):
            scores = test_x[chunk] @ means
            scores = torch.from_numpy(scores.toarray() if scipy.sparse.issparse(scores) else scores)
            rank_counts.append(compute_rank_counts(scores, torch.from_numpy(test_y[chunk])))
        accumulator.add_episode(rows, torch.cat(rank_counts, 1).numpy())
    return accumulator.compute_estimates()


def _build_membership_matrix(groups: Groups, column_count: int) -> scipy.sparse.csr_array:
    """Return a sparse matrix with a row for each group, and a 1 in the column of each of its items."""
    offsets = np.append(groups.starts, len(groups.index))
    ones = np.ones(len(groups.index), np.float32)
    return scipy.sparse.csr_array((ones, groups.index, offsets), (len(groups), column_count))


def _normalize_rows(x: Any) -> Any:
    from sklearn.preprocessing import normalize

    return normalize(x, copy=False)


def _flatten_examples(items: Arrays, examples: Examples) -> np.ndarray:
    """Return the first item of each example as a row. Large images are subsampled."""
    stride = max(1, items.shape[0] // SUBSAMPLED_IMAGE_SIZE)
    array = items.array[:, ::stride, ::stride] if items.kind == "image" else items.array
    return array[examples.members.index[examples.members.starts]].reshape(len(examples), -1)


def _compute_tf_idf(items: Texts, train: Examples, test: Examples) -> tuple[Any, Any]:
    from sklearn.feature_extraction.text import TfidfTransformer

    words = split_words(items)

    def count_words(examples: Examples) -> scipy.sparse.csr_array:
        token_ids, lengths = words.tokens.gather_tokens(examples.members.index)
        documents = Groups(token_ids, np.add.reduceat(lengths, examples.members.starts))
        counts = _build_membership_matrix(documents, len(words.types))
        counts.sum_duplicates()
        return counts

    transformer = TfidfTransformer(norm=None, sublinear_tf=True)
    x = transformer.fit_transform(count_words(train))
    return scipy.sparse.csr_array(x), scipy.sparse.csr_array(transformer.transform(count_words(test)))
