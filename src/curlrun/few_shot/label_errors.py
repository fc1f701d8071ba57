"""Finds the items that are probably mislabelled, from the out-of-fold predictions of heads on a frozen encoder."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.special
import torch

from curlrun.data.conversion import convert_to_sequence
from curlrun.data.duplicates import compute_duplicate_ids, merge_group_ids
from curlrun.data.items import Items
from curlrun.data.tags import reject_tag_lists
from curlrun.data.training_items import mask_trained_items
from curlrun.errors import CurlrunError, Hint
from curlrun.evaluation.inputs import check_count
from curlrun.evaluation.labels import encode_labels, validate_labels
from curlrun.few_shot.arguments import encode_tags, has_tag_structure
from curlrun.few_shot.class_names import compute_name_scores, get_name_texts, list_name_sentences
from curlrun.few_shot.cross_validation import FOLD_COUNT, MIN_FORECAST_ITEM_COUNT
from curlrun.few_shot.fitting import convert_within_limits, isolate_torch_state
from curlrun.few_shot.head import fit_head, fit_logit_scale, merge_duplicates
from curlrun.few_shot.learner import MIN_CENTRE_COUNTS, embed_items
from curlrun.few_shot.multi_label_head import (
    TagTrainingSet,
    build_head,
    find_rarest_tags,
    fit_calibration,
    fit_ridge_model,
    select_ridge_settings,
)
from curlrun.few_shot.suggestion import compute_embeddings, convert_to_list, load_frozen_encoder
from curlrun.groups import Groups
from curlrun.inference.head import apply_in_chunks
from curlrun.inference.multi_label import list_tags
from curlrun.inference.trained import TrainedEncoder
from curlrun.limits import Limit, check_limit

MAX_EXCLUDED_FRACTION = 0.2  # of each class, in the second pass.
NAME_LOGIT_WEIGHT = 0.5  # below 1, because the head has part of the same evidence. Selected on validation splits
MAX_NAME_SCORE_COUNT = 1_000_000  # rows times classes; with more labels, the names add little


class LabelErrors(NamedTuple):
    """Arrays with one entry for each item whose out-of-fold prediction differs from its label."""

    indices: np.ndarray
    suggested_labels: np.ndarray
    confidences: np.ndarray  # the probability of each suggested label, or that the change of one tag is right


class Predictions(NamedTuple):
    targets: np.ndarray  # class indices, or indicators of tags
    confidences: np.ndarray
    losses: np.ndarray  # the log loss of the label; 0 if it equals the prediction


def find_label_errors(
    X: Any,
    y: Any,
    model: Any = None,
    *,
    groups: Any = None,
    multi_label: bool | str | None = None,
    device: str = "auto",
    seed: int = 0,
) -> LabelErrors:
    """List the items whose label differs from the prediction of a classifier that was fitted without them.

    Args:
        X: Texts, images or vectors.
        y: One label for each item, or its tags.
        model: As for `FewShotClassifier`. It stays frozen, and must not have been trained on any item of `X`.
        groups: As for `FewShotClassifier.fit`.
        multi_label: As for `FewShotClassifier`. With tags, a suggestion adds or removes one tag.
        device: "auto", "cpu", "cuda" or "cuda:N".
        seed: For the folds.

    Returns:
        A named tuple of the arrays `indices`, `suggested_labels` and `confidences`, most probable error first.

    Example:
        >>> points = [[x, x % 7] for x in [*range(10), *range(50, 60)]]
        >>> labels = ["left"] * 9 + ["right"] * 11
        >>> errors = find_label_errors(points, labels)
        >>> errors.indices.tolist(), errors.suggested_labels.tolist()
        ([9], ['left'])
    """
    check_count("seed", seed, 0)
    raw_items = convert_to_list(X)
    check_limit(Limit.FEW_SHOT_ITEMS, len(raw_items))
    classes, targets = _encode_targets(y, len(raw_items), multi_label)
    if groups is not None:
        groups = validate_labels(convert_to_sequence(groups), "groups", len(raw_items))
    encoder = load_frozen_encoder(model, raw_items, device)
    items = convert_within_limits(encoder, raw_items)
    _reject_trained_encoder(encoder, items)
    embeddings = compute_embeddings(encoder, items, np.arange(len(items)))
    duplicate_ids = compute_duplicate_ids(items, embeddings)
    has_tags = targets.ndim == 2
    strata = find_rarest_tags(targets) if has_tags else targets
    folds = _assign_folds(strata, duplicate_ids if groups is None else merge_group_ids(duplicate_ids, groups), seed)
    name_logits = None if has_tags else _compute_name_logits(encoder, embeddings, classes, targets)
    validator = CrossValidator(embeddings, targets, duplicate_ids, folds, MIN_CENTRE_COUNTS[encoder.kind], name_logits)
    predict = validator.predict_tags if has_tags else validator.predict_classes
    with isolate_torch_state(encoder.device):
        first_losses = predict(np.ones(len(items), bool)).losses
        predictions = predict(_mask_trusted_rows(first_losses, strata))
    indices = np.argsort(-predictions.losses, kind="stable")[: np.count_nonzero(predictions.losses)]
    suggestions = predictions.targets[indices]
    labels = list_tags(suggestions, classes) if has_tags else classes[suggestions]
    return LabelErrors(indices, labels, predictions.confidences[indices])


def _encode_targets(y: Any, row_count: int, multi_label: bool | str | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the classes and each row's class index, or the tags and a boolean matrix."""
    if has_tag_structure(y) if multi_label is None else multi_label:
        indicators, tags, _ = encode_tags(y, row_count, multi_label if isinstance(multi_label, str) else None, None)
        if not indicators.any():
            raise CurlrunError("y has no tag in any row.")
        return tags, indicators
    classes, class_indices = encode_labels(convert_to_sequence(y), "y", row_count)
    check_limit(Limit.FEW_SHOT_CLASSES, len(classes))
    if multi_label is None:
        reject_tag_lists(classes.astype(str).tolist())
    return classes, class_indices


def _reject_trained_encoder(encoder: TrainedEncoder, items: Items) -> None:
    """An encoder that was trained on a mislabelled item may have memorised the label."""
    is_trained = mask_trained_items(encoder.training_items, items)
    hint = Hint("Set {} to a model that was not trained on them, or use the default model.", "model")
    if is_trained is None:
        raise CurlrunError("The encoder does not record its training items, which may include these items.", hint)
    if is_trained.any():
        raise CurlrunError(f"The encoder was trained on {is_trained.sum():,} of the {len(items):,} items.", hint)


def _compute_name_logits(
    encoder: TrainedEncoder, embeddings: np.ndarray, classes: np.ndarray, class_indices: np.ndarray
) -> np.ndarray | None:
    """Score each text against each class's name, which no wrong label affects. Return None unless all have a name.

    The scale is fitted to the labels, so names that do not describe their classes have little effect.
    """
    name_texts = get_name_texts(classes.tolist(), encoder.kind == "text")
    if len(name_texts) < len(classes) or len(embeddings) * len(classes) > MAX_NAME_SCORE_COUNT:
        return None
    sentences = convert_within_limits(encoder, list_name_sentences(name_texts.values()))
    with isolate_torch_state(encoder.device):
        sentence_embeddings = embed_items(encoder, encoder.module.prepare(sentences), np.arange(len(sentences)))
    name_embeddings = sentence_embeddings.unflatten(0, (len(classes), -1)).mean(1).numpy()
    scores = compute_name_scores(name_embeddings, embeddings)
    scores /= max(scores.std(), 1e-9)
    return NAME_LOGIT_WEIGHT * fit_logit_scale(scores, class_indices, np.ones(len(scores))) * scores


def _assign_folds(strata: np.ndarray, group_ids: np.ndarray, seed: int) -> np.ndarray:
    """Return a fold index for each item. Each group is stratified by its first item."""
    first_rows = np.unique(group_ids, return_index=True)[1]
    if len(first_rows) < MIN_FORECAST_ITEM_COUNT:
        raise CurlrunError(
            f"Finding label errors requires at least {MIN_FORECAST_ITEM_COUNT} distinct labelled items or groups; "
            f"got {len(first_rows)}."
        )
    order = Groups.from_group_ids(strata[first_rows]).shuffle_items(np.random.default_rng(seed)).index
    return np.argsort(order)[group_ids] % FOLD_COUNT


def _mask_trusted_rows(losses: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Return False for the rows with the largest positive `losses`, up to a fraction of each stratum."""
    order = np.argsort(-losses, kind="stable")
    ranked = Groups.from_group_ids(strata[order], order)
    is_trusted = losses == 0
    is_trusted[ranked.index[ranked.position + 1 > MAX_EXCLUDED_FRACTION * ranked.sizes[ranked.group]]] = True
    return is_trusted


@dataclass(frozen=True)
class CrossValidator:
    """Predicts each row by a head that is fitted to the trusted rows of the other folds."""

    embeddings: np.ndarray
    targets: np.ndarray
    duplicate_ids: np.ndarray
    folds: np.ndarray
    min_centre_count: int
    name_logits: np.ndarray | None  # of shape (row_count, class_count)

    def predict_classes(self, is_trusted: np.ndarray) -> Predictions:
        """A class without a training row has the probability 0."""
        predictions = Predictions(np.zeros_like(self.targets), np.zeros(len(self.folds)), np.zeros(len(self.folds)))
        # A class of one row is often a typo, and would attract the rows of the intended class.
        is_common = np.bincount(self.targets)[self.targets] > 1
        for train, test in self._iter_splits(is_trusted & is_common):
            classes, class_ranks = np.unique(self.targets[train], return_inverse=True)
            data = merge_duplicates(self.embeddings[train], class_ranks, self.duplicate_ids[train])
            head = fit_head(data, self.min_centre_count).head
            scores, _ = apply_in_chunks(head.compute_scores, torch.from_numpy(self.embeddings[test]))
            logits = (head.logit_scale * scores).numpy()
            if self.name_logits is not None:
                logits += self.name_logits[test][:, classes]
            probabilities = scipy.special.softmax(logits, 1)
            label_probabilities = probabilities.max(1, where=classes == self.targets[test, None], initial=1e-30)
            predictions.targets[test] = classes[probabilities.argmax(1)]
            predictions.confidences[test] = probabilities.max(1)
            predictions.losses[test] = -np.log(label_probabilities)
        predictions.losses[predictions.targets == self.targets] = 0
        return predictions

    def predict_tags(self, is_trusted: np.ndarray) -> Predictions:
        """The prediction is the row's own tags, with the least probable one of their decisions inverted."""
        scores = np.zeros(self.targets.shape)
        weights = np.ones(len(self.folds))
        for train, test in self._iter_splits(is_trusted):
            data = TagTrainingSet.from_items(
                self.embeddings[train], self.targets[train], weights[train], self.duplicate_ids[train]
            )
            head = build_head(fit_ridge_model(data, select_ridge_settings(data)))
            scores[test] = apply_in_chunks(head.compute_scores, torch.from_numpy(self.embeddings[test]))[0].numpy()
        calibration = fit_calibration(scores, self.targets, weights)
        error_logits = np.where(self.targets, -1, 1) * (calibration.slope * scores + calibration.intercepts)
        is_inverted = error_logits.argmax(1, keepdims=True) == np.arange(self.targets.shape[1])
        logits = error_logits.max(1)
        losses = np.where(logits > 0, np.logaddexp(0, logits), 0)
        return Predictions(self.targets ^ is_inverted, scipy.special.expit(logits), losses)

    def _iter_splits(self, is_trusted: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the masks of each fold's training rows and test rows."""
        for fold_index in range(FOLD_COUNT):
            test = self.folds == fold_index
            train = is_trusted & ~test
            yield (train if train.any() else ~test), test
