"""Selects the items to label next, by greedy facility location on their embeddings."""

import heapq
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from curlrun.data.conversion import convert_to_sequence
from curlrun.data.duplicates import compute_content_keys, compute_duplicate_ids, merge_group_ids
from curlrun.data.items import Items, Tokens, warn_about_lost_tokens
from curlrun.data.training_items import mask_trained_items
from curlrun.devices import select_device
from curlrun.errors import CurlrunError, ParameterError
from curlrun.evaluation.inputs import check_count
from curlrun.few_shot.estimator import FewShotClassifier
from curlrun.few_shot.fine_tuning import load_initial_encoder
from curlrun.few_shot.fitting import convert_within_limits, isolate_torch_state
from curlrun.few_shot.learner import embed_items
from curlrun.inference.classifier import FittedClassifier
from curlrun.inference.trained import TrainedEncoder
from curlrun.limits import Limit, check_limit

MAX_TARGET_COUNT = 2000  # coverage is measured on a sample of the pool, so the cost is linear in the pool's size
MAX_COVERING_COUNT = 2000  # of the labelled items that are embedded
# Compromises between the best values on validation splits of texts and on clustered vectors.
ORIGIN_OFFSET = 0.25  # an extra coordinate, without which cosines would ignore the distance from the mean
BASE_WEIGHT = 1.0  # of an item that the classifier is certain of; uncertainty adds 1 on average


class Selection(NamedTuple):
    indices: np.ndarray  # most useful first
    labelled_count: int  # of the items that are labelled, or are duplicates of a labelled item
    duplicate_count: int  # of the other items that repeat an earlier one


def suggest_items(
    X: Any,
    count: int = 40,
    classifier: FewShotClassifier | None = None,
    *,
    labelled: Sequence[int] | np.ndarray = (),
    pool_size: int = 5000,
    model: Any = None,
    device: str = "auto",
    seed: int = 0,
) -> np.ndarray:
    """Select the items to label next. None is labelled already, or is a duplicate of another.

    Args:
        X: Texts, images or vectors.
        count: The number of items to select, at most 1,000.
        classifier: A classifier of the labels so far. Items count more where it is uncertain, or far from its training
            items, which are never selected. Without it, the selection is representative of `X`.
        labelled: The indices of the items of `X` that have a label.
        pool_size: If `X` has more unlabelled items, a random sample of this size is considered. At most 100,000.
        model: The model that embeds `X` if there is no `classifier`, as for `FewShotClassifier`.
        device: For `model`: "auto", "cpu", "cuda" or "cuda:N".
        seed: For the samples of a large `X`.

    Returns:
        Indices into `X`, most useful first. There are fewer than `count` if `X` has no more distinct unlabelled items.

    Example:
        >>> points = [[0, 1], [0, 2], [0, 3], [5, 1], [6, 1], [7, 1]]
        >>> sorted(suggest_items(points, 2).tolist())
        [1, 4]
    """
    check_selection_arguments(count, pool_size, seed)
    if classifier is not None and model is not None:
        raise ParameterError("model", str(model), "cannot be combined with a classifier, which has its own encoder.")
    if not isinstance(classifier, FewShotClassifier | None):
        raise ParameterError("classifier", classifier, "must be a FewShotClassifier, such as load_classifier returns.")
    raw_items = convert_to_list(X)
    is_labelled = np.zeros(len(raw_items), bool)
    try:
        is_labelled[list(labelled)] = True
    except (IndexError, TypeError) as error:
        raise CurlrunError(f"labelled must hold indices of the {len(raw_items):,} items of X: {error}.") from error
    fitted = None if classifier is None else classifier._get_fitted_classifier()
    rows = np.union1d(sample_indices(np.flatnonzero(~is_labelled), pool_size, seed), np.flatnonzero(is_labelled))
    raw_items = raw_items[rows] if isinstance(raw_items, np.ndarray) else [raw_items[row] for row in rows]
    encoder = fitted.encoder if fitted else load_frozen_encoder(model, raw_items, device)
    return rows[select_items(encoder, raw_items, is_labelled[rows], count, fitted, seed).indices]


def check_selection_arguments(count: int, pool_size: int, seed: int) -> None:
    check_count("count", count, 1)
    check_limit(Limit.SUGGESTED_ITEMS, count)
    check_count("pool_size", pool_size, count)
    check_limit(Limit.SUGGESTION_POOL_ITEMS, pool_size)
    check_count("seed", seed, 0)


def convert_to_list(X: Any) -> Any:
    """Return the items of `X`, of which there must be at least one, as a list or an array."""
    raw_items = convert_to_sequence(X)
    if isinstance(raw_items, str | os.PathLike):
        raise CurlrunError("X must be a list of items. To read a file or a directory, use python -m curlrun suggest.")
    raw_items = raw_items if isinstance(raw_items, np.ndarray) else list(raw_items)
    if not len(raw_items):
        raise CurlrunError("X is empty: at least 1 item is required.")
    return raw_items


def load_frozen_encoder(model: Any, raw_items: Any, device: str) -> TrainedEncoder:
    """Return the encoder that a classifier of `raw_items` would start from."""
    torch_device = select_device(device)
    with isolate_torch_state(torch_device):
        return load_initial_encoder(model, raw_items, torch_device)[0]


def compute_embeddings(encoder: TrainedEncoder, items: Items, indices: np.ndarray) -> np.ndarray:
    """Return the embeddings of the `items` at `indices`, and warn if the encoder reads only part of the texts."""
    inputs = encoder.module.prepare(items)
    if isinstance(inputs, Tokens):
        warn_about_lost_tokens(inputs.compute_statistics())
    with isolate_torch_state(encoder.device):
        return embed_items(encoder, inputs, indices).numpy()


def sample_indices(indices: np.ndarray, max_count: int, seed: int) -> np.ndarray:
    return np.sort(np.random.default_rng(seed).permutation(indices)[:max_count])


def select_items(
    encoder: TrainedEncoder,
    raw_items: Any,
    is_labelled: np.ndarray,
    count: int,
    classifier: FittedClassifier | None,
    seed: int,
) -> Selection:
    """Select up to `count` of `raw_items`. With a `classifier`, `encoder` must be its encoder."""
    items = convert_within_limits(encoder, raw_items)
    duplicate_ids = merge_group_ids(compute_duplicate_ids(items), compute_content_keys(items))
    is_trained = mask_trained_items(classifier.labelled_items, items) if classifier else None
    is_excluded = np.isin(duplicate_ids, duplicate_ids[is_labelled if is_trained is None else is_labelled | is_trained])
    first_indices = np.sort(np.unique(duplicate_ids, return_index=True)[1])
    candidates = first_indices[~is_excluded[first_indices]]
    selection = Selection(candidates, int(is_excluded.sum()), int((~is_excluded).sum()) - len(candidates))
    if not len(candidates):
        return selection

    covering_indices = sample_indices(first_indices[is_excluded[first_indices]], MAX_COVERING_COUNT, seed)
    all_embeddings = compute_embeddings(encoder, items, np.append(candidates, covering_indices))
    embeddings, labelled_embeddings = np.split(all_embeddings, [len(candidates)])
    weights = np.ones(len(candidates))
    if classifier:
        head = classifier.head
        labelled_embeddings = np.concatenate([labelled_embeddings, head.centres[head.labelled_mask > 0].numpy()])
        uncertainties = 1 - classifier.predict_embeddings(embeddings).confidence
        weights = BASE_WEIGHT + uncertainties / max(uncertainties.mean(), 1e-9)
    rows = select_covering_rows(embeddings, labelled_embeddings, weights, count, seed)
    return selection._replace(indices=candidates[rows])


def select_covering_rows(
    embeddings: np.ndarray, labelled_embeddings: np.ndarray, weights: np.ndarray, count: int, seed: int
) -> np.ndarray:
    """Return up to `count` rows of `embeddings`, each of which adds the most coverage to those before it.

    The coverage is the sum over all rows of the weight times the highest similarity to a selected or labelled row.
    """
    directions = _compute_directions(np.concatenate([embeddings, labelled_embeddings]))
    target_rows, target_weights = _sample_targets(weights, seed)
    similarities, labelled_similarities = np.split(directions @ directions[target_rows].T, [len(embeddings)])
    coverage = labelled_similarities.max(0, initial=0)
    # A row's gain never increases, so an outdated one is an upper bound (Minoux 1978).
    negative_gains = [(-np.inf, row) for row in range(len(embeddings))]
    selected_rows: list[int] = []
    while negative_gains and len(selected_rows) < count:
        _, row = heapq.heappop(negative_gains)
        gain = float(np.maximum(similarities[row] - coverage, 0) @ target_weights)
        if negative_gains and gain < -negative_gains[0][0]:
            heapq.heappush(negative_gains, (-gain, row))
        else:
            selected_rows.append(row)
            coverage = np.maximum(coverage, similarities[row])
    return np.array(selected_rows)


def _sample_targets(weights: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return rows, and weights that make their sums unbiased for all rows (priority sampling, Duffield et al. 2007)."""
    priorities = weights / (1 - np.random.default_rng(seed).random(len(weights)))
    target_rows, other_rows = np.split(np.argsort(-priorities), [MAX_TARGET_COUNT])
    threshold = priorities[other_rows].max(initial=0)
    return target_rows, np.maximum(weights[target_rows], threshold).astype(np.float32)


def _compute_directions(embeddings: np.ndarray) -> np.ndarray:
    """Return unit vectors from the mean, whose inner products are the similarities."""
    offsets = embeddings - embeddings.mean(0)
    typical_norm = max(np.linalg.norm(offsets) / np.sqrt(len(offsets)), 1e-12)
    offsets = np.pad(offsets, [(0, 0), (0, 1)], constant_values=ORIGIN_OFFSET * typical_norm)
    return offsets / np.linalg.norm(offsets, axis=1, keepdims=True)
