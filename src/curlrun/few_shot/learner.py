"""The procedure that turns examples into a `FittedClassifier`. Cross-validation repeats it on each fold."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from curlrun.data.items import Inputs, Items, Tokens, warn_about_lost_tokens
from curlrun.data.training_items import TrainingItems
from curlrun.devices import select_fastest_dtype
from curlrun.encoders.dense import StandardisedFeatures
from curlrun.few_shot.class_names import add_name_prior, compute_name_scores, shift_names_without_items
from curlrun.few_shot.cross_validation import (
    FOLD_COUNT,
    CrossValidationResult,
    assign_folds,
    compute_forecast,
    compute_out_of_fold_predictions,
    estimate_accuracy_gain,
)
from curlrun.few_shot.examples import Examples, TrainingRows
from curlrun.few_shot.fine_tuning import tune_encoder
from curlrun.few_shot.head import LOGIT_SCALE_PRIOR_MEDIAN, FittedHead, TrainingSet, fit_head, merge_duplicates
from curlrun.few_shot.pseudo_labels import assign_pseudo_labels, select_confident_rows
from curlrun.groups import Groups
from curlrun.inference.classifier import FittedClassifier
from curlrun.inference.forecast import Forecast
from curlrun.inference.head import apply_in_chunks
from curlrun.inference.trained import TrainedEncoder, embed_inputs

logger = logging.getLogger(__name__)

MIN_CENTRE_COUNTS = {"text": 1000, "vector": 128, "image": 1000}  # for vectors, the head is all the cost of a fit
# Cross-validation stops after the fold that reaches this number of items.
MIN_FROZEN_VALIDATION_COUNT = 2000
MIN_TUNED_VALIDATION_COUNT = 150  # each fold costs one fine-tuning
# Without labels: the most confident fraction of each class that is eligible, and the maximum count for each class.
ZERO_SHOT_SELECTION = (0.5, 40)


class Recipe(NamedTuple):
    should_tune: bool = False
    uses_unlabelled: bool = False
    should_select: bool = True  # the head's candidates cannot be compared on items that the encoder was tuned on


class Features(NamedTuple):
    encoder: TrainedEncoder
    embeddings: Tensor  # by item index


class FitResult(NamedTuple):
    features: Features
    fitted_head: FittedHead
    pseudo_label_count: int


@dataclass(frozen=True)
class Learner:
    """Fits encoders and heads to subsets of `examples`, which are prepared and embedded only once."""

    initial_encoder: TrainedEncoder
    examples: Examples
    inputs: Inputs
    initial_embeddings: Tensor
    seed: int
    verbose: bool
    fold_embeddings: dict[int, Tensor] = field(default_factory=dict)  # by the encoder that was tuned without the fold

    @cached_property
    def folds(self) -> np.ndarray:
        return assign_folds(self.examples, self.seed)

    @property
    def min_centre_count(self) -> int:
        return MIN_CENTRE_COUNTS[self.initial_encoder.kind]

    def fit_classifier(self, should_tune: bool, should_forecast: bool) -> FittedClassifier:
        """Cross-validate, drop fine-tuning and pseudo-labels if they do harm, fit to all examples, and calibrate."""
        examples = self.examples
        indices = examples.labelled_indices
        self._log_progress(str(examples))
        if not len(indices):
            return self._fit_without_labels(should_tune)
        model = self._fit_model(self._fit_features(indices, should_tune=False), indices, Recipe())
        result, fold_heads = self._cross_validate(Recipe())
        accuracy_gain = estimate_accuracy_gain(examples, model.fitted_head, fold_heads) if result else 0.0
        recipe = Recipe()
        should_tune = should_tune and self._can_tune(indices)
        if should_tune and should_forecast and result:
            recipe, result = self._try_tuning(result)
            should_tune = recipe.should_tune
        elif should_tune:  # the frozen model stands in for the tuned one in the choice of pseudo-labels and temperature
            recipe = Recipe(should_select=False)
            result, _ = self._cross_validate(recipe)
        recipe, result = self._try_pseudo_labels(recipe, result)
        if should_tune and not recipe.should_tune:
            recipe = recipe._replace(should_tune=True)
            result = result and result.standardise_scores()  # a tuned model's scores have a deviation near 1

        self._log_progress("Fine-tuning on all labels." if should_tune else "Fitting the head.")
        if recipe != Recipe():
            model = self._fit_model(self._fit_features(indices, should_tune, recipe.uses_unlabelled), indices, recipe)
        logit_scale = result.fit_logit_scale() if result else LOGIT_SCALE_PRIOR_MEDIAN
        model.fitted_head.head.logit_scale.fill_(logit_scale)
        classifier = self._build_classifier(model, should_tune)
        if should_tune and not should_forecast:
            return classifier
        return replace(
            classifier,
            out_of_fold=compute_out_of_fold_predictions(result, logit_scale),
            forecast=compute_forecast(examples, self.folds, result, accuracy_gain),
        )

    def compute_frozen_loss(self) -> float:
        """Return the out-of-fold log loss of one ridge regression, or infinity if no item can be tested."""
        result, _ = self._cross_validate(Recipe(should_select=False))
        return result.compute_balanced_loss() if result else np.inf

    def _fit_without_labels(self, should_tune: bool) -> FittedClassifier:
        """Fit to the unlabelled items that are clearly nearest to one class's name."""
        examples = self.examples
        pool_embeddings = self.initial_embeddings.numpy()[examples.unlabelled_indices]
        scores = compute_name_scores(self._average_name_templates(self.initial_embeddings), pool_embeddings)
        rows, pseudo_labels = select_confident_rows(scores, *ZERO_SHOT_SELECTION)
        indices = examples.unlabelled_indices[rows]
        features = Features(self.initial_encoder, self.initial_embeddings)
        should_tune = should_tune and self._can_tune(indices, pseudo_labels)
        if should_tune:
            self._log_progress(f"Fine-tuning on {len(indices):,} items that match the class names.")
            features = self._tune_features(indices, pseudo_labels, indices)
        data = self._build_training_set(
            features.embeddings, TrainingRows(indices, pseudo_labels, indices, np.ones(len(indices)))
        )
        model = FitResult(features, self._fit_head(data, features, should_select=False), len(indices))
        forecast = Forecast(reason="no item is labelled, so neither accuracy nor confidence can be measured")
        return replace(self._build_classifier(model, should_tune), forecast=forecast)

    def _build_classifier(self, model: FitResult, is_tuned: bool) -> FittedClassifier:
        """Return a classifier without a forecast."""
        return FittedClassifier(
            encoder=model.features.encoder,
            head=model.fitted_head.head,
            classes=self.examples.classes,
            out_of_fold=compute_out_of_fold_predictions(None, LOGIT_SCALE_PRIOR_MEDIAN),
            forecast=None,
            example_counts={
                "labelled": len(self.examples.labelled_indices),
                "names": len(self.examples.name_indices),
                "unlabelled": model.pseudo_label_count,
            },
            is_tuned=is_tuned,
        )

    def _try_tuning(self, baseline: CrossValidationResult) -> tuple[Recipe, CrossValidationResult | None]:
        """Return a recipe with fine-tuning, and its result, unless it is significantly worse."""
        self._log_progress("Cross-validating the fine-tuning.")
        recipe = Recipe(should_tune=True, should_select=False)
        result, _ = self._cross_validate(recipe)
        if result and result.is_significantly_worse(baseline):
            self._log_progress("Fine-tuning significantly lowered the accuracy, so the initial weights are used.")
            return Recipe(), baseline
        return recipe, result

    def _try_pseudo_labels(
        self, baseline_recipe: Recipe, baseline: CrossValidationResult | None
    ) -> tuple[Recipe, CrossValidationResult | None]:
        """Return a recipe with pseudo-labels, and its result, if held-out items show that they do no harm."""
        if not len(self.examples.unlabelled_indices):
            return baseline_recipe, baseline
        recipe = baseline_recipe._replace(uses_unlabelled=True)
        result, _ = self._cross_validate(recipe)
        if result and baseline and result.is_no_worse(baseline):
            return recipe, result
        self._log_progress("The unlabelled items are not used: cross-validation shows no benefit from pseudo-labels.")
        return baseline_recipe, baseline

    def _cross_validate(self, recipe: Recipe) -> tuple[CrossValidationResult | None, list[FittedHead]]:
        """Repeat all of `recipe`, the head's selection included, on each fold. The result is None if all are empty."""
        outputs = []
        heads = []
        for fold_index, indices in iter_validation_folds(self.folds, recipe.should_tune):
            train_indices = np.flatnonzero(self.folds != fold_index)
            model = self._fit_model(self._get_fold_features(fold_index, recipe.should_tune), train_indices, recipe)
            embeddings = model.features.embeddings[torch.from_numpy(indices)]
            scores, similarities = apply_in_chunks(model.fitted_head.head.compute_scores, embeddings)
            outputs.append((indices, scores.numpy(), similarities.numpy()))
            heads.append(model.fitted_head)
        if not outputs:
            return None, []
        indices, *predictions = map(np.concatenate, zip(*outputs, strict=True))
        examples = self.examples
        result = CrossValidationResult(
            indices, examples.class_indices[indices], examples.group_ids[indices], *predictions
        )
        return result, heads

    def _fit_model(self, features: Features, train_indices: np.ndarray, recipe: Recipe) -> FitResult:
        """Fit a head to the labelled items at `train_indices`, the class names and, if `recipe` says so, the pool."""
        examples = self.examples
        data = self._build_training_set(features.embeddings, examples.select_rows(train_indices))
        if not recipe.uses_unlabelled:
            return FitResult(features, self._fit_head(data, features, recipe.should_select), 0)
        pool_embeddings = features.embeddings[examples.unlabelled_indices].numpy()
        pool_rows, pseudo_labels = assign_pseudo_labels(
            data, pool_embeddings, self.min_centre_count, recipe.should_select
        )
        data = data.add_pseudo_labels(pool_embeddings[pool_rows], pseudo_labels)
        return FitResult(features, self._fit_head(data, features, recipe.should_select), len(pool_rows))

    def _fit_head(self, data: TrainingSet, features: Features, should_select: bool) -> FittedHead:
        """A head that cannot be selected by its leave-one-out loss gets the class names as a prior."""
        fitted_head = fit_head(data, self.min_centre_count, should_select)
        if not should_select and len(self.examples.name_indices) == self.examples.class_count:
            add_name_prior(fitted_head.head, self._average_name_templates(features.embeddings), data)
        return fitted_head

    def _average_name_templates(self, embeddings: Tensor) -> np.ndarray:
        return embeddings.numpy()[self.examples.name_indices].mean(1)

    def _build_training_set(self, embeddings: Tensor, rows: TrainingRows) -> TrainingSet:
        """Return `rows`, and one row for each class name."""
        name_indices = self.examples.name_indices
        vectors = np.concatenate([embeddings.numpy()[rows.indices], self._average_name_templates(embeddings)])
        class_indices = np.append(rows.class_indices, self.examples.class_indices[name_indices[:, 0]])
        is_name = np.arange(len(vectors)) >= len(rows.indices)
        return merge_duplicates(
            shift_names_without_items(vectors, class_indices, is_name),
            class_indices,
            np.append(rows.duplicate_ids, name_indices[:, 0]),
            np.append(rows.weights, np.ones(len(name_indices))),
        )

    def _get_fold_features(self, fold_index: int, should_tune: bool) -> Features:
        """Return embeddings that the fold had no part in. A tuned encoder is not kept, and its embeddings are."""
        train_indices = np.flatnonzero(self.folds != fold_index)
        if not should_tune:
            return self._fit_features(train_indices, should_tune)
        if fold_index not in self.fold_embeddings:
            features = self._fit_features(train_indices, should_tune, needs_pool=True)
            self.fold_embeddings[fold_index] = features.embeddings
        return Features(self.initial_encoder, self.fold_embeddings[fold_index])

    def _fit_features(self, train_indices: np.ndarray, should_tune: bool, needs_pool: bool = False) -> Features:
        if should_tune and self._can_tune(train_indices):
            pool_indices = self.examples.unlabelled_indices if needs_pool else np.arange(0)
            return self._tune_features(train_indices, self.examples.class_indices[train_indices], pool_indices)
        return Features(self.initial_encoder, self._get_frozen_embeddings(train_indices))

    def _get_frozen_embeddings(self, train_indices: np.ndarray) -> Tensor:
        """Repeat the standardisation of vectors without the validation fold, as new items take no part in it."""
        embeddings = self.initial_embeddings
        is_standardised = type(self.initial_encoder.module) is StandardisedFeatures
        if not is_standardised or len(train_indices) == len(self.examples.labelled_indices):
            return embeddings
        train_embeddings = embeddings[train_indices]
        scales = (train_embeddings - train_embeddings.mean(0)).abs().amax(0)
        return (embeddings - train_embeddings.mean(0)) / torch.where(scales > 1e-6, scales, torch.inf)

    def _can_tune(self, indices: np.ndarray, class_indices: np.ndarray | None = None) -> bool:
        class_indices = self.examples.class_indices[indices] if class_indices is None else class_indices
        return can_tune(self.initial_encoder, self._group_by_class(indices, class_indices))

    def _group_by_class(self, indices: np.ndarray, class_indices: np.ndarray) -> Groups:
        """Return the items at `indices` and the name of each class."""
        name_indices = self.examples.name_indices[:, 0]
        return Groups.from_group_ids(
            np.append(class_indices, self.examples.class_indices[name_indices]), np.append(indices, name_indices)
        )

    def _tune_features(self, indices: np.ndarray, class_indices: np.ndarray, pool_indices: np.ndarray) -> Features:
        """Tune on the items at `indices`. Of the unlabelled items, only those at `pool_indices` are embedded again."""
        groups = self._group_by_class(indices, class_indices)
        encoder = tune_on_items(self.initial_encoder, self.examples.items, self.inputs, groups, self.seed, self.verbose)
        renewed_indices = np.append(np.flatnonzero(self.examples.class_indices >= 0), pool_indices)
        embeddings = embed_items(encoder, self.inputs, renewed_indices)
        return Features(encoder, self.initial_embeddings.index_put((torch.from_numpy(renewed_indices),), embeddings))

    def _log_progress(self, message: str) -> None:
        logger.log(logging.INFO if self.verbose else logging.DEBUG, message)


def iter_validation_folds(folds: np.ndarray, is_tuned: bool) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index of each fold that is not empty, and the indices of its items, until they are enough."""
    missing_count = MIN_TUNED_VALIDATION_COUNT if is_tuned else MIN_FROZEN_VALIDATION_COUNT
    for fold_index in range(FOLD_COUNT):
        indices = np.flatnonzero(folds == fold_index)
        if len(indices) and missing_count > 0:
            missing_count -= len(indices)
            yield fold_index, indices


def can_tune(encoder: TrainedEncoder, groups: Groups) -> bool:
    """Return whether the block loss can train `encoder`, and at least 2 groups have at least 2 items."""
    has_weights = any(weight.requires_grad for weight in encoder.module.parameters())
    return has_weights and not encoder.module.vocabulary_size and int((groups.sizes > 1).sum()) > 1


def tune_on_items(
    encoder: TrainedEncoder, items: Items, inputs: Inputs, groups: Groups, seed: int, verbose: bool
) -> TrainedEncoder:
    """Return a tuned copy of `encoder`, whose training items include the `items` in `groups`."""
    encoder = tune_encoder(encoder, inputs, groups, seed, verbose)
    if encoder.training_items is None:
        return encoder
    return replace(encoder, training_items=encoder.training_items | TrainingItems.from_items(items, groups.index))


def prepare_inputs(encoder: TrainedEncoder, items: Items) -> Inputs:
    """Return the encoder's inputs for `items`, and warn if it reads only part of them."""
    inputs = encoder.module.prepare(items)
    if isinstance(inputs, Tokens):
        warn_about_lost_tokens(inputs.compute_statistics())
    return inputs


def embed_items(encoder: TrainedEncoder, inputs: Inputs, indices: np.ndarray) -> Tensor:
    dtype = select_fastest_dtype(encoder.device) if encoder.module.is_pretrained else torch.float32
    return embed_inputs(encoder, inputs, indices, dtype)
