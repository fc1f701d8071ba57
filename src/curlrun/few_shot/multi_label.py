"""The procedure that turns tagged items into a multi-label `FittedClassifier`, with its cross-validation."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl
import torch

from curlrun.data.duplicates import compute_duplicate_ids, merge_group_ids
from curlrun.data.items import Inputs, Items, Texts
from curlrun.data.tags import TagFormat, format_tags
from curlrun.data.training_items import mask_trained_items
from curlrun.devices import select_device
from curlrun.errors import CurlrunError
from curlrun.evaluation.multi_label import compute_multi_label_metrics
from curlrun.few_shot.arguments import LabelledRows
from curlrun.few_shot.class_names import get_name_texts
from curlrun.few_shot.cross_validation import FOLD_COUNT, INTERVAL_INFLATION, MIN_FORECAST_ITEM_COUNT
from curlrun.few_shot.examples import check_label_conflicts, collect_labelled_items, concatenate_items
from curlrun.few_shot.fine_tuning import cache_lower_layers, load_initial_encoder
from curlrun.few_shot.fitting import convert_within_limits, isolate_torch_state
from curlrun.few_shot.learner import can_tune, embed_items, iter_validation_folds, prepare_inputs, tune_on_items
from curlrun.few_shot.multi_label_head import (
    RidgeSettings,
    TagTrainingSet,
    build_head,
    find_rarest_tags,
    fit_calibration,
    fit_ridge_model,
    select_ridge_settings,
)
from curlrun.groups import Groups
from curlrun.inference.classifier import FittedClassifier
from curlrun.inference.forecast import OutOfFoldPredictions
from curlrun.inference.head import apply_in_chunks
from curlrun.inference.multi_label import MultiLabelForecast, compute_set_confidences, list_tags
from curlrun.inference.trained import TrainedEncoder

logger = logging.getLogger(__name__)


def fit_multi_label_classifier(
    rows: LabelledRows,
    tags: np.ndarray,
    tag_format: TagFormat,
    *,
    model: Any,
    names: Any,
    tune: bool | Literal["auto"],
    forecast: bool,
    device: str,
    seed: int,
    verbose: bool,
    quality: Literal["default", "best"],
) -> FittedClassifier:
    """`rows.labels` is a boolean matrix with a column for each of `tags`. The keywords are `FewShotClassifier`'s."""
    indicators = rows.labels
    torch_device = select_device(device)
    with isolate_torch_state(torch_device):
        encoder, base_model = load_initial_encoder(model, rows.items, torch_device, quality)
        labelled_items = convert_within_limits(encoder, rows.items)
        cells = format_tags(list_tags(indicators, tags), tag_format.separator)
        check_label_conflicts(labelled_items, rows.items, cells.to_numpy())
        name_texts = _get_tag_name_texts(tags, names, encoder.kind)
        name_items = [Texts(pl.Series(list(name_texts.values())))] if name_texts else []
        items = concatenate_items([labelled_items, *name_items])
        inputs = prepare_inputs(encoder, items)
        log_level = logging.INFO if verbose else logging.DEBUG
        logger.log(
            log_level,
            f"{len(indicators):,} labelled {encoder.kind}s with {len(tags):,} tags; "
            f"{np.count_nonzero(~indicators.any(1)):,} have no tag; {len(name_texts):,} tag names.",
        )
        embeddings = embed_items(encoder, inputs, np.arange(len(inputs))).numpy()
        duplicate_ids = compute_duplicate_ids(labelled_items, embeddings[: len(indicators)])
        duplicate_ids = np.random.default_rng(seed).permutation(duplicate_ids.max() + 1)[duplicate_ids]
        is_trained = mask_trained_items(encoder.training_items, labelled_items)
        learner = MultiLabelLearner(
            initial_encoder=encoder,
            initial_embeddings=embeddings,
            items=items,
            inputs=inputs,
            tags=tags,
            named_tags=np.array(list(name_texts), int),
            indicators=indicators,
            sample_weights=np.ones(len(indicators)) if rows.weights is None else rows.weights / rows.weights.mean(),
            duplicate_ids=duplicate_ids,
            group_ids=duplicate_ids if rows.group_ids is None else merge_group_ids(duplicate_ids, rows.group_ids),
            is_trained=np.ones(len(indicators), bool) if is_trained is None else is_trained,
            seed=seed,
            log_level=log_level,
        )
        should_tune = tune != "auto" and bool(tune)  # in the block loss, items that share a tag may be negatives
        with cache_lower_layers(encoder) if should_tune else nullcontext():
            fitted = learner.fit_classifier(should_tune, forecast)
        hashes = collect_labelled_items(labelled_items, duplicate_ids)
        return replace(fitted, tag_format=tag_format, base_model=base_model, labelled_items=hashes)


class ValidationScores(NamedTuple):
    """The out-of-fold ridge scores and similarities of the labelled items at `indices`."""

    indices: np.ndarray
    scores: np.ndarray
    similarities: np.ndarray


@dataclass(frozen=True)
class MultiLabelLearner:
    """Fits encoders and heads to subsets of the labelled items, which are prepared and embedded only once."""

    initial_encoder: TrainedEncoder
    # For the labelled items, and then the tags' names:
    initial_embeddings: np.ndarray
    items: Items
    inputs: Inputs
    tags: np.ndarray
    named_tags: np.ndarray  # the tag index of each name
    # For each labelled item:
    indicators: np.ndarray
    sample_weights: np.ndarray
    duplicate_ids: np.ndarray  # numbered in random order
    group_ids: np.ndarray
    is_trained: np.ndarray  # whether the encoder was, or may have been, trained on it
    seed: int
    log_level: int

    @cached_property
    def folds(self) -> np.ndarray:
        """A fold index for each labelled item, equal within a group, and stratified by the rarest tag."""
        first_rows = np.unique(self.group_ids, return_index=True)[1]
        order = np.argsort(find_rarest_tags(self.indicators)[first_rows], kind="stable")
        return (order.argsort() % FOLD_COUNT)[self.group_ids]

    @cached_property
    def item_weights(self) -> np.ndarray:
        """For each labelled item. A set of duplicates has the weight of one item."""
        return self.sample_weights / np.bincount(self.duplicate_ids)[self.duplicate_ids]

    @cached_property
    def settings(self) -> RidgeSettings:
        return select_ridge_settings(self._build_training_set(self.initial_embeddings, np.arange(len(self.indicators))))

    def fit_classifier(self, should_tune: bool, should_forecast: bool) -> FittedClassifier:
        """Cross-validate, drop fine-tuning if it does harm, fit to all items, and calibrate."""
        indices = np.arange(len(self.indicators))
        result = self._cross_validate(should_tune=False)
        should_tune = should_tune and can_tune(self.initial_encoder, self._group_by_tag(indices))
        if should_tune and should_forecast:
            logger.log(self.log_level, "Cross-validating the fine-tuning.")
            tuned_result = self._cross_validate(should_tune=True)
            should_tune = self._is_no_worse(tuned_result, result)
            if should_tune:
                result = tuned_result
            else:
                logger.log(self.log_level, "Fine-tuning raised the validation error, so the initial weights are used.")
        logger.log(self.log_level, "Fine-tuning on all labels." if should_tune else "Fitting the head.")
        encoder, embeddings = self._fit_encoder(indices, should_tune)
        indicators = self.indicators[result.indices]
        calibration = fit_calibration(result.scores, indicators, self.item_weights[result.indices])
        probabilities = calibration.compute_probabilities(result.scores)
        predictions = probabilities >= calibration.thresholds
        is_validated = should_forecast or not should_tune
        rows = np.unique(self.group_ids[result.indices], return_index=True)[1] if is_validated else np.arange(0)
        return FittedClassifier(
            encoder=encoder,
            head=build_head(fit_ridge_model(self._build_training_set(embeddings, indices), self.settings), calibration),
            classes=self.tags,
            out_of_fold=OutOfFoldPredictions(
                compute_set_confidences(probabilities, predictions)[rows],
                (predictions == indicators).all(1)[rows],
                result.similarities[rows],
            ),
            forecast=self._compute_forecast(result) if is_validated else None,
            example_counts={"labelled": len(indices), "names": len(self.named_tags), "unlabelled": 0},
            is_tuned=should_tune,
        )

    def _cross_validate(self, should_tune: bool) -> ValidationScores:
        outputs = [ValidationScores(np.arange(0), np.zeros((0, len(self.tags))), np.zeros(0))]
        for fold_index, indices in iter_validation_folds(self.folds, should_tune):
            train_indices = np.flatnonzero(self.folds != fold_index)
            if not len(train_indices):
                break
            _, embeddings = self._fit_encoder(train_indices, should_tune)
            head = build_head(fit_ridge_model(self._build_training_set(embeddings, train_indices), self.settings))
            scores, similarities = apply_in_chunks(head.compute_scores, torch.from_numpy(embeddings[indices]))
            outputs.append(ValidationScores(indices, scores.numpy(), similarities.numpy()))
        return ValidationScores(*map(np.concatenate, zip(*outputs, strict=True)))

    def _is_no_worse(self, result: ValidationScores, baseline: ValidationScores) -> bool:
        """Compare the squared errors on the items of `result`, which are the first items of `baseline`."""
        indicators = self.indicators[result.indices]
        changes = np.square(result.scores - indicators) - np.square(baseline.scores[: len(indicators)] - indicators)
        return bool(self.item_weights[result.indices] @ changes.sum(1) <= 0)

    def _compute_forecast(self, result: ValidationScores) -> MultiLabelForecast:
        """Estimate the F1 on new items. Each item is judged by a calibration and thresholds that other groups set."""
        indicators = self.indicators[result.indices]
        item_weights = self.item_weights[result.indices]
        group_ids = self.group_ids[result.indices]
        is_tested = ~np.isin(group_ids, self.group_ids[self.is_trained])
        forecast = MultiLabelForecast(
            tested=len(np.unique(self.duplicate_ids[result.indices[is_tested]])),
            trained_count=int(self.is_trained.sum()),
        )
        if forecast.tested < MIN_FORECAST_ITEM_COUNT or not indicators[is_tested].any():
            return replace(forecast, reason=_explain_missing_forecast(forecast))

        predictions = np.zeros_like(indicators)
        parts = np.unique(group_ids, return_inverse=True)[1] % FOLD_COUNT
        for part_index in range(FOLD_COUNT):
            is_other = parts != part_index
            calibration = fit_calibration(result.scores[is_other], indicators[is_other], item_weights[is_other])
            predictions[~is_other] = (
                calibration.compute_probabilities(result.scores[~is_other]) >= calibration.thresholds
            )
        metrics = compute_multi_label_metrics(
            indicators[is_tested],
            predictions[is_tested],
            self.tags.tolist(),
            item_weights[is_tested],
            group_ids[is_tested],
        )
        micro_f1 = metrics["micro_f1"]
        margins = INTERVAL_INFLATION * (np.array([metrics["low"], metrics["high"]]) - micro_f1)
        low, high = np.clip(micro_f1 + margins, 0, 100).tolist()
        return replace(
            forecast,
            micro_f1=micro_f1,
            low=low,
            high=high,
            macro_f1=metrics["macro_f1"],
            exact_match=metrics["exact_match"],
            constant_baseline=metrics["constant_baseline"],
            f1_scores={row["label"]: row["f1"] or 0.0 for row in metrics["classes"] if row["recall"] is not None},
            is_above_chance=low > metrics["constant_baseline"],
        )

    def _build_training_set(self, embeddings: np.ndarray, indices: np.ndarray) -> TagTrainingSet:
        data = TagTrainingSet.from_items(
            embeddings[indices], self.indicators[indices], self.sample_weights[indices], self.duplicate_ids[indices]
        )
        return data.add_names(embeddings[len(self.indicators) :], self.named_tags)

    def _group_by_tag(self, indices: np.ndarray) -> Groups:
        """Return the items at `indices` and the names of each tag. An item is in the group of each of its tags."""
        rows, tag_indices = np.nonzero(self.indicators[indices])
        name_indices = len(self.indicators) + np.arange(len(self.named_tags))
        return Groups.from_group_ids(np.append(tag_indices, self.named_tags), np.append(indices[rows], name_indices))

    def _fit_encoder(self, indices: np.ndarray, should_tune: bool) -> tuple[TrainedEncoder, np.ndarray]:
        """Return the encoder for the labelled items at `indices`, and its embeddings of all items."""
        groups = self._group_by_tag(indices)
        if not (should_tune and can_tune(self.initial_encoder, groups)):
            return self.initial_encoder, self.initial_embeddings
        is_verbose = self.log_level >= logging.INFO
        encoder = tune_on_items(self.initial_encoder, self.items, self.inputs, groups, self.seed, is_verbose)
        return encoder, embed_items(encoder, self.inputs, np.arange(len(self.inputs))).numpy()


def _get_tag_name_texts(tags: np.ndarray, names: Any, kind: str) -> dict[int, str]:
    """Return a text by tag index. Only a text encoder can embed one."""
    if kind == "text":
        return get_name_texts(tags.tolist(), names if isinstance(names, Mapping) else bool(names))
    if isinstance(names, Mapping) and any(names.values()):
        raise CurlrunError(f"Descriptions in names require text items; got {kind}s.")
    return {}


def _explain_missing_forecast(forecast: MultiLabelForecast) -> str:
    if forecast.trained_count:
        return (
            f"the encoder was, or may have been, trained on {forecast.trained_count:,} of the labelled items. "
            f"Label at least {MIN_FORECAST_ITEM_COUNT} new items"
        )
    return (
        f"there are too few labels. {forecast.tested} distinct items can be tested, and at least "
        f"{MIN_FORECAST_ITEM_COUNT} are required, some of them with a tag"
    )
