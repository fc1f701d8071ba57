"""A run's metrics: embed the evaluation split, and pass the arrays to `curlrun.evaluation`."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl
import torch
import torch.nn.functional as F
from torch import Tensor

from curlrun.arrays import compute_class_means
from curlrun.config.schema import EvalConfig
from curlrun.data.benchmarks import read_analogies, read_rated_pairs
from curlrun.data.dataset import Dataset, Examples, Task
from curlrun.data.items import Texts, Tokens
from curlrun.data.paths import parse_path_list
from curlrun.encoders.base import Encoder
from curlrun.encoders.embedding import Embedder, Loader, fits_on_device
from curlrun.errors import CurlrunError, Hint, ParameterError
from curlrun.evaluation.geometry import compute_geometry
from curlrun.evaluation.neighbours import compute_knn_accuracy, compute_recall
from curlrun.evaluation.results import Accuracies, EncoderScores, Scores
from curlrun.evaluation.scoring import ClassificationProblem, flatten_estimates
from curlrun.evaluation.table import evaluate
from curlrun.evaluation.word_space import WordSpace
from curlrun.groups import Groups

MAX_BASELINE_TR_SIZE = 1e10  # rows × classes × dim


@dataclass(frozen=True)
class SplitEmbeddings:
    """The embeddings, in host memory, of the items of `dataset` that evaluation uses."""

    dataset: Dataset
    device: torch.device  # on which the metrics are computed
    held_out: Tensor  # in the order of `dataset.held_out.index`
    task: ClassificationProblem | None
    unseen: ClassificationProblem | None


def embed_split(embedder: Embedder, dataset: Dataset) -> SplitEmbeddings:
    """Embed the held-out items, and the labelled examples of the dataset's tasks."""
    held_out = _embed_items(embedder, dataset.held_out.index)
    held_out_rows = np.full(len(dataset.items), -1)
    held_out_rows[dataset.held_out.index] = np.arange(len(held_out))

    def embed_examples(examples: Examples) -> Tensor:
        members = examples.members
        if (held_out_rows[members.index] >= 0).all():
            return compute_class_means(held_out, Groups(held_out_rows[members.index], members.sizes))
        x = _embed_items(embedder, members.index)
        return x if len(x) == len(members) else compute_class_means(x, members.renumber_items())

    def embed_task(task: Task | None) -> ClassificationProblem | None:
        if task is None:
            return None
        return ClassificationProblem(
            embed_examples(task.fit), task.fit.labels, embed_examples(task.test), task.test.labels
        )

    device = embedder.loader.device
    return SplitEmbeddings(dataset, device, held_out, embed_task(dataset.task), embed_task(dataset.unseen))


def compute_metrics(embeddings: SplitEmbeddings, config: EvalConfig, seed: int, is_baseline: bool = False) -> Scores:
    """Return the `metrics` and `unseen_classes` of the results. A baseline omits `more_shots`, and a slow Tr."""

    def compute_accuracies(problem: ClassificationProblem) -> Accuracies:
        x, y, test_x, test_y = problem
        if fits_on_device(embeddings.device, 4 * x.nbytes):
            x = x.to(embeddings.device)
            test_x = test_x.to(embeddings.device)
        skips_tr = is_baseline and x.numel() * len(np.unique(y)) > MAX_BASELINE_TR_SIZE
        table = evaluate(
            x,
            y,
            test_x,
            test_y,
            *select_tasks(config, y, test_y),
            config.shots,
            more_shots=() if is_baseline else config.more_shots,
            draws=config.draws,
            tasks=config.tasks,
            l2=config.l2,
            trained=config.trained and not skips_tr,
            seed=seed,
        )
        if config.neighbours and "top-1" in table:
            table["top-1"] |= flatten_estimates({"knn": compute_knn_accuracy(x, y, test_x, test_y)})
        return table

    scores: Scores = {"metrics": compute_accuracies(embeddings.task) if embeddings.task else {}}
    if embeddings.unseen:
        scores["unseen_classes"] = compute_accuracies(embeddings.unseen)
    return scores


def compute_encoder_metrics(embedder: Embedder, embeddings: SplitEmbeddings, config: EvalConfig) -> EncoderScores:
    """Return the `scores` of the results, which use no labels: analogies, recall@k, rated similarity and geometry."""
    scores: dict[str, float] = {}
    for path in parse_path_list(config.analogies):
        accuracy, coverage = WordSpace(*embedder.encoder.get_word_vectors()).score_analogies(read_analogies(path))
        scores |= {f"{Path(path).stem} accuracy (%)": 100 * accuracy, f"{Path(path).stem} coverage (%)": 100 * coverage}
    groups = embeddings.dataset.held_out
    if config.neighbours and len(groups) > 1:
        scores |= flatten_estimates(compute_recall(embeddings.held_out, groups.group, config.neighbours))
    for path in parse_path_list(config.similarity):
        correlation, coverage = _score_rated_pairs(path, embedder)
        scores |= {f"{Path(path).stem} Spearman": correlation, f"{Path(path).stem} coverage (%)": 100 * coverage}
    if config.geometry and len(groups) > 1:
        scores |= compute_geometry(embeddings.held_out, groups.renumber_items())
    return {"scores": scores} if scores else {}


def check_benchmark_files(config: EvalConfig, encoder: Encoder) -> None:
    """Raise `CurlrunError` before training if `compute_encoder_metrics` would fail after it."""
    if config.analogies and not encoder.has_word_vectors:
        raise ParameterError("analogies", config.analogies, "needs an encoder with word vectors.")
    if config.similarity and "text" not in encoder.kinds:
        raise ParameterError("similarity", config.similarity, "needs a text encoder.")
    for path in parse_path_list(config.analogies):
        read_analogies(path)
    for path in parse_path_list(config.similarity):
        read_rated_pairs(path)


def select_tasks(config: EvalConfig, y: np.ndarray, test_y: np.ndarray) -> tuple[list[int], list[int]]:
    """Return the entries of `ways` and `top` that the number of classes permits, or top-1 if there are none."""
    ways = [k for k in config.ways if k <= len(np.unique(test_y))]
    top = [r for r in config.top if r < len(np.unique(y))]
    return ways, top if ways or top else [1]


def _embed_items(embedder: Embedder, indices: np.ndarray) -> Tensor:
    x = embedder(indices)
    if len(x) and not torch.stack(x.aminmax()).isfinite().all():
        raise CurlrunError(
            "The encoder gives NaN or infinite embeddings.", Hint("Lower {}.", "lr"), Hint("Or set {}.", "clip")
        )
    return x


def _score_rated_pairs(path: str, embedder: Embedder) -> tuple[float, float]:
    """Return Spearman's ρ of ratings and cosines over the pairs with a known word in each text, and their fraction."""
    from scipy.stats import spearmanr

    first_texts, second_texts, all_ratings = zip(*read_rated_pairs(path), strict=True)
    tokens = embedder.encoder.prepare(Texts(pl.Series(first_texts + second_texts)))
    assert isinstance(tokens, Tokens)
    indices = np.arange(len(tokens))
    token_ids, lengths = tokens.gather_tokens(indices)
    is_covered = (np.bincount(np.repeat(indices, lengths), token_ids > 0, len(indices)) > 0).reshape(2, -1).all(0)
    first, second = replace(embedder, loader=Loader(tokens, embedder.loader.device))(indices).chunk(2)
    cosines = F.cosine_similarity(first, second).numpy()[is_covered]
    ratings = np.array(all_ratings)[is_covered]
    is_defined = len(set(cosines)) > 1 and len(set(ratings)) > 1
    return float(spearmanr(cosines, ratings).statistic) if is_defined else 0.0, float(is_covered.mean())
