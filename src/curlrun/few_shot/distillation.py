"""Distil a text classifier into static word embeddings, and cross-validate the whole procedure, teacher included."""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from curlrun.data.conversion import convert_items, convert_to_sequence
from curlrun.data.duplicates import compute_duplicate_ids
from curlrun.data.training_items import NO_TRAINING_ITEMS
from curlrun.few_shot.cross_validation import (
    FOLD_COUNT,
    CrossValidationResult,
    assign_folds,
    compute_forecast,
    compute_out_of_fold_predictions,
)
from curlrun.few_shot.examples import Examples, build_examples
from curlrun.few_shot.fitting import MAX_UNLABELLED_COUNTS, isolate_torch_state
from curlrun.few_shot.learner import MIN_TUNED_VALIDATION_COUNT, embed_items
from curlrun.few_shot.student import Student, fit_student
from curlrun.inference.classifier import FittedClassifier
from curlrun.inference.head import apply_in_chunks
from curlrun.inference.trained import TrainedEncoder

logger = logging.getLogger(__name__)

DELETION_RATE = 0.4
AUGMENTATIONS_PER_TEXT = 4
MAX_AUGMENTATION_COUNT = 500
MAX_AUGMENTED_WORD_COUNT = 64
MIN_FOLD_POOL_SIZE = 1000  # a fold's fine-tuned teacher labels a fifth of the unlabelled texts, or this many


def distil_classifier(
    teacher: FittedClassifier,
    texts: Sequence[str],
    labels: np.ndarray,
    unlabelled: Any,
    group_ids: np.ndarray | None,
    fit_teacher: Callable[[np.ndarray], FittedClassifier],
    *,
    seed: int,
    verbose: bool,
) -> FittedClassifier:
    """Return a student of `teacher`, which was fitted to `texts` and `labels`. It has a forecast if the teacher does.

    `fit_teacher(indices)` fits another teacher to only those labelled texts, for one fold of the cross-validation.
    """
    texts = list(map(str, texts))
    log_level = logging.INFO if verbose else logging.DEBUG
    with isolate_torch_state(teacher.encoder.device):
        pool = _sample_pool(texts, unlabelled, seed)
        logger.log(log_level, f"Distilling on {len(texts):,} labelled and {len(pool):,} unlabelled texts.")
        class_indices = np.searchsorted(teacher.classes, labels)
        distiller = Distiller(teacher, texts, class_indices, pool, _embed_texts(teacher.encoder, pool), seed)
        student = distiller.distil_teacher(teacher, np.arange(len(texts)))
        forecast: Any = teacher.forecast
        result = None
        if forecast and forecast.accuracy is not None:
            examples = distiller.group_examples(group_ids)
            folds = assign_folds(examples, seed)
            result = distiller.cross_validate(examples, folds, fit_teacher, log_level)
            forecast = replace(compute_forecast(examples, folds, result, 0.0), trained_count=forecast.trained_count)
        if result:
            student.head.logit_scale.fill_(result.fit_logit_scale())
    training_items = teacher.encoder.training_items
    if training_items is not None and teacher.labelled_items is not None:
        training_items |= teacher.labelled_items
    return replace(
        teacher,
        encoder=replace(student.encoder, training_items=training_items),
        head=student.head,
        out_of_fold=compute_out_of_fold_predictions(result, student.head.logit_scale.item()),
        forecast=forecast,
        example_counts=teacher.example_counts | {"unlabelled": len(pool)},
        is_tuned=True,
    )


@dataclass(frozen=True)
class Distiller:
    """Fits students to subsets of the labelled `texts`, and to the unlabelled `pool`, which is in random order."""

    teacher: FittedClassifier
    texts: list[str]
    class_indices: np.ndarray
    pool: list[str]
    pool_embeddings: torch.Tensor  # by `teacher`
    seed: int

    def distil_teacher(self, teacher: FittedClassifier, indices: np.ndarray) -> Student:
        """Fit to the labels at `indices`, and to `teacher` on the pool, the class names and augmentations."""
        labelled_texts = [self.texts[index] for index in indices]
        names = [name.replace("_", " ") for name in teacher.classes.astype(str).tolist()]
        augmentations = [*names, *_augment_texts(labelled_texts, self.seed)]
        pool_embeddings = self._embed_pool(teacher)
        embeddings = torch.cat([_embed_texts(teacher.encoder, augmentations), pool_embeddings])
        one_hot_labels = self.class_indices[indices, None] == np.arange(len(names))
        probabilities = np.concatenate([one_hot_labels, apply_in_chunks(teacher.head, embeddings)[0].numpy()])
        texts = [*labelled_texts, *augmentations, *self.pool[: len(pool_embeddings)]]
        return fit_student(teacher.encoder, texts, probabilities)

    def group_examples(self, group_ids: np.ndarray | None) -> Examples:
        items = convert_items(self.texts, "text")
        examples = build_examples(items, self.class_indices, self.teacher.classes, False, None, NO_TRAINING_ITEMS)
        embeddings = _embed_texts(self.teacher.encoder, self.texts).numpy()
        return examples.group_related_items(items, embeddings, group_ids, self.seed)

    def cross_validate(
        self,
        examples: Examples,
        folds: np.ndarray,
        fit_teacher: Callable[[np.ndarray], FittedClassifier],
        log_level: int,
    ) -> CrossValidationResult | None:
        """Test each fold on the student of a teacher that never saw it. The result is None if no text is testable."""
        outputs = []
        item_count = 0
        for fold_index in range(FOLD_COUNT):
            indices = np.flatnonzero(folds == fold_index)
            if not len(indices) or item_count >= MIN_TUNED_VALIDATION_COUNT:
                continue
            logger.log(log_level, f"Cross-validating the student: fold {fold_index + 1} of at most {FOLD_COUNT}.")
            train_indices = np.flatnonzero(folds != fold_index)
            teacher = fit_teacher(train_indices)
            # The base encoder may have been trained on some of the labelled texts.
            is_trained = teacher.find_training_items([self.texts[index] for index in indices])
            if is_trained is None or is_trained.all():
                continue
            indices = indices[~is_trained]
            student = self.distil_teacher(teacher, train_indices)
            embeddings = _embed_texts(student.encoder, [self.texts[index] for index in indices])
            scores, similarities = apply_in_chunks(student.head.compute_scores, embeddings)
            outputs.append((indices, scores.numpy(), similarities.numpy()))
            item_count += len(indices)
        if not outputs:
            return None
        indices, *predictions = map(np.concatenate, zip(*outputs, strict=True))
        return CrossValidationResult(indices, self.class_indices[indices], examples.group_ids[indices], *predictions)

    def _embed_pool(self, teacher: FittedClassifier) -> torch.Tensor:
        """Return the embeddings of the pool; or of its first texts, if `teacher` has an encoder of its own."""
        is_frozen = not (teacher.is_tuned or self.teacher.is_tuned)
        if teacher is self.teacher or (is_frozen and teacher.base_model == self.teacher.base_model):
            return self.pool_embeddings
        return _embed_texts(teacher.encoder, self.pool[: max(len(self.pool) // FOLD_COUNT, MIN_FOLD_POOL_SIZE)])


def _sample_pool(labelled_texts: list[str], unlabelled: Any, seed: int) -> list[str]:
    """Return distinct unlabelled texts in random order, without the labelled texts, on which students are tested."""
    texts = list(dict.fromkeys(map(str, () if unlabelled is None else convert_to_sequence(unlabelled))))
    order = np.random.default_rng(seed).permutation(len(texts))[: MAX_UNLABELLED_COUNTS["text"]]
    pool = [texts[index] for index in order]
    if not (labelled_texts and pool):
        return pool
    items = convert_items([*labelled_texts, *pool], "text")
    duplicate_ids = compute_duplicate_ids(items)
    is_labelled = np.isin(duplicate_ids[len(labelled_texts) :], duplicate_ids[: len(labelled_texts)])
    return list(itertools.compress(pool, ~is_labelled))


def _augment_texts(texts: list[str], seed: int) -> list[str]:
    """Return `texts` with random words deleted. A teacher's labels for them show which words determine a class."""
    rng = np.random.default_rng(seed)
    augmentations = []
    for index in rng.permutation(AUGMENTATIONS_PER_TEXT * len(texts))[:MAX_AUGMENTATION_COUNT]:
        words = texts[index % len(texts)].split()[:MAX_AUGMENTED_WORD_COUNT]
        augmentations.append(" ".join(word for word in words if rng.random() > DELETION_RATE))
    return augmentations


def _embed_texts(encoder: TrainedEncoder, texts: list[str]) -> torch.Tensor:
    return embed_items(encoder, encoder.module.prepare(convert_items(texts, "text")), np.arange(len(texts)))
