"""Class names as examples: their texts, and what they say about items when no item of a class is labelled."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import scipy.special
import torch
from sklearn.preprocessing import normalize

from curlrun.evaluation.labels import convert_labels
from curlrun.few_shot.head import TrainingSet
from curlrun.inference.head import KernelHead

# A name's embedding is the mean over these. The first is the text that the encoder is tuned on.
NAME_TEMPLATES = ("{}", "This is {}.", "This text is about {}.", "This is an example of {}.")
# Selected on validation splits. The names' scores have the weight of this many labelled items of all classes together.
NAME_PRIOR_ITEM_COUNT = 64
MAX_NAME_PRIOR_WEIGHT = 2.0  # relative to the fitted scores
CLUSTERING_LOGIT_SCALE = 6.0  # of scores with a standard deviation of 1
TRAINING_SCORE_DEVIATION = 1.4  # on the items that the encoder was tuned on; on new items it is about 1

type Names = bool | Collection[Any] | Mapping[Any, str | None]


def get_name_texts(labels: list[Any], names: Names) -> dict[int, str]:
    """Return a text by class index: a description, or a label that consists of words, unlike 3, B or class_7."""
    if isinstance(names, Mapping):
        own_names = get_name_texts(labels, True)
        texts = {index: names[label] or own_names.get(index) for index, label in enumerate(labels) if label in names}
        return {index: str(text) for index, text in texts.items() if text}
    if not names or not isinstance(labels[0], str):
        return {}
    words = [re.sub(r"[\s_./-]+|(?<=[a-z])(?=[A-Z])", " ", label).strip() for label in labels]
    phrases = [" ".join(re.findall(r"[^\W\d]{3,}|[^\W\x00-\x7f]+", text.lower())) for text in words]
    phrase_counts = Counter(phrases)
    return {index: words[index] for index, phrase in enumerate(phrases) if phrase and phrase_counts[phrase] == 1}


def list_name_sentences(name_texts: Iterable[str]) -> list[str]:
    """Return each name in each of `NAME_TEMPLATES`, with one name's sentences adjacent."""
    return [template.format(text) for text in name_texts for template in NAME_TEMPLATES]


def add_named_classes(labels: np.ndarray, names: Names) -> np.ndarray:
    """Return `labels`, followed by the classes that `names` lists."""
    return labels if isinstance(names, bool) else convert_labels([*labels.tolist(), *names], "names")


def compute_name_scores(name_embeddings: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
    """Return a score for each item and class, after a step of soft k-means has turned each name towards its items.

    Names and items are centred separately, which removes the offset between them.
    """
    items = embeddings - embeddings.mean(0)
    directions = _compute_name_directions(name_embeddings)
    scores = items @ directions
    memberships = scipy.special.softmax(CLUSTERING_LOGIT_SCALE * scores / max(scores.std(), 1e-9), 1)
    return items @ normalize(directions + normalize(items.T @ memberships, axis=0), axis=0)


def add_name_prior(head: KernelHead, name_embeddings: np.ndarray, data: TrainingSet) -> None:
    """Average the scores of `head`, which was fitted to `data`, with linear scores along each class's name."""
    embeddings = data.embeddings[: data.labelled_count]
    origin = (data.class_averaging_matrix @ data.embeddings).mean(0)
    directions = _compute_name_directions(name_embeddings)
    directions *= TRAINING_SCORE_DEVIATION / max(((embeddings - origin) @ directions).std(), 1e-9)
    weight = min(NAME_PRIOR_ITEM_COUNT / len(embeddings), MAX_NAME_PRIOR_WEIGHT)
    fraction = weight / (1 + weight)
    assert head.linear_weights is not None
    head.weights.mul_(1 - fraction)
    head.linear_weights.lerp_(torch.from_numpy(directions).float(), fraction)
    head.intercepts.lerp_(torch.from_numpy(-origin @ directions).float(), fraction)


def shift_names_without_items(embeddings: np.ndarray, class_indices: np.ndarray, is_name: np.ndarray) -> np.ndarray:
    """Move the names of classes that have no item by the offset from the other names to their classes' items.

    All names differ from all items in about the same direction, so such a class would otherwise seldom be predicted.
    """
    has_items = np.isin(class_indices, class_indices[~is_name])
    has_both = has_items & np.isin(class_indices, class_indices[is_name])
    if has_items.all() or not has_both.any():
        return embeddings
    offset = embeddings[has_both & ~is_name].mean(0) - embeddings[has_both & is_name].mean(0)
    return np.where(has_items[:, None], embeddings, embeddings + offset)


def _compute_name_directions(name_embeddings: np.ndarray) -> np.ndarray:
    """Return unit vectors from the mean of the names to each name, with shape (dim, class_count)."""
    return normalize(name_embeddings - name_embeddings.mean(0)).T
