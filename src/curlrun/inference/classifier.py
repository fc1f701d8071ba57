"""A fitted few-shot classifier: prediction, abstention, storage and export."""

import itertools
import json
import logging
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
import torch

from curlrun.data.items import warn_about_lost_tokens
from curlrun.data.tags import TagFormat, format_tags
from curlrun.data.training_items import NO_TRAINING_ITEMS, TrainingItems, mask_trained_items
from curlrun.encoders.base import Encoder
from curlrun.encoders.storage import save_encoder
from curlrun.errors import CurlrunError, Hint, ParameterError, import_optional_dependency
from curlrun.inference import onnx
from curlrun.inference.forecast import Forecast, OutOfFoldPredictions
from curlrun.inference.head import KernelHead, apply_in_chunks
from curlrun.inference.multi_label import MultiLabelForecast, MultiLabelHead, compute_set_confidences, list_tags
from curlrun.inference.trained import TrainedEncoder, convert_for_encoder, create_example_items, load_encoder_file
from curlrun.serialization.files import write_atomically
from curlrun.serialization.schemas import (
    CLASSIFIER_FILE_NAME,
    ClassifierHeader,
    EncoderDetails,
    StoredForecast,
    StoredTagFormat,
)

logger = logging.getLogger(__name__)

# Each stored tensor key, which must never change, and the attribute that it holds. None is not stored.
HEAD_TENSOR_KEYS = {
    "centres": "centres",
    "weights": "weights",
    "labelled": "labelled_mask",
    "gamma": "gamma",
    "sharpness": "logit_scale",
    "linear_weights": "linear_weights",
    "intercepts": "intercepts",
    "linear_range": "linear_range",
    "thresholds": "thresholds",
}
OUT_OF_FOLD_TENSOR_KEYS = {
    "record.confidence": "confidences",
    "record.right": "is_correct",
    "record.similarity": "similarities",
    "record.prediction": "predicted_indices",
}
LABELLED_ITEM_TENSOR_KEYS = {"labelled_items.keys": "keys", "labelled_items.sketches": "sketches"}


class Answers(NamedTuple):
    """Arrays with one entry for each item."""

    label: np.ndarray  # the most probable class; or, if the classifier is multi-label, a list of tags
    confidence: np.ndarray  # its probability
    similarity: np.ndarray  # to the nearest labelled item, from 0 to 1
    out_of_scope: np.ndarray  # whether the similarity is too low for an item of any class
    answered: np.ndarray  # whether the prediction meets the requested precision


@dataclass(frozen=True, eq=False)
class FittedClassifier:
    """Everything that prediction needs, and the metadata that is stored with it."""

    encoder: TrainedEncoder
    head: KernelHead
    classes: np.ndarray
    out_of_fold: OutOfFoldPredictions
    forecast: Forecast | MultiLabelForecast | None
    example_counts: dict[str, int]  # "labelled", "names" and "unlabelled"
    is_tuned: bool
    parameters: dict[str, Any] = field(default_factory=dict)  # of the estimator's constructor
    item_column: str | None = None  # of the table that was fitted on
    feature_names: np.ndarray = field(default_factory=lambda: np.zeros(0))
    base_model: str | None = None  # the name or path of the model that fitting started from
    labelled_items: TrainingItems | None = None  # None if they are unknown
    tag_format: TagFormat | None = None  # None unless `head` is a `MultiLabelHead`

    @property
    def is_multi_label(self) -> bool:
        return self.tag_format is not None

    @property
    def thresholds(self) -> np.ndarray | None:
        """The probability from which each tag applies. It is None unless the classifier is multi-label."""
        return self.head.thresholds.numpy() if isinstance(self.head, MultiLabelHead) else None

    @classmethod
    def load(cls, path: Path, device: str = "cpu", encoder_class: type[Encoder] | None = None) -> Self:
        """Load the classifier in the directory or safetensors file `path`."""
        file_path = path if path.is_file() else path / CLASSIFIER_FILE_NAME
        if path.is_dir() and not os.access(path, os.X_OK):
            raise CurlrunError(f"{path} cannot be read: Permission denied.")
        if not file_path.exists():
            raise CurlrunError(f"{path} holds no {CLASSIFIER_FILE_NAME}: create one with python -m curlrun fit.")
        encoder, stored = load_encoder_file(file_path, device, encoder_class)
        header = stored.header.classifier
        if header is None:
            raise CurlrunError(f"{path} holds an encoder and no classifier: create one with python -m curlrun fit.")
        tensors = stored.attachments
        classes = np.array(header.classes, header.label_dtype)
        labelled_items = _select_arrays(tensors, LABELLED_ITEM_TENSOR_KEYS)
        head_class = MultiLabelHead if header.tag_format else KernelHead
        return cls(
            encoder=encoder,
            head=head_class(**{name: tensors[key] for key, name in HEAD_TENSOR_KEYS.items() if key in tensors}),
            classes=classes,
            out_of_fold=OutOfFoldPredictions(**_select_arrays(tensors, OUT_OF_FOLD_TENSOR_KEYS)),
            forecast=_decode_forecast(header, classes.tolist()),
            example_counts=header.example_counts,
            is_tuned=header.is_tuned,
            parameters=header.parameters,
            item_column=header.item_column,
            feature_names=np.array(header.feature_names, object),
            base_model=header.base_model,
            labelled_items=TrainingItems(**labelled_items) if labelled_items else None,
            tag_format=TagFormat(**dict(header.tag_format)) if header.tag_format else None,
        )

    def save(self, directory: Path) -> None:
        """Write one safetensors file into `directory`, which is created if necessary."""
        header = ClassifierHeader(
            classes=convert_to_json(self.classes),
            label_dtype=self.classes.dtype.str,
            forecast=self.forecast.encode(self.classes.tolist()) if self.forecast else None,
            parameters=self.parameters,
            example_counts=self.example_counts,
            is_tuned=self.is_tuned,
            item_column=self.item_column,
            feature_names=convert_to_json(self.feature_names),
            base_model=self.base_model,
            tag_format=StoredTagFormat(**self.tag_format._asdict()) if self.tag_format else None,
        )
        details = EncoderDetails(
            kind=self.encoder.kind,
            shape=self.encoder.shape,
            temperature=self.encoder.temperature,
            sixteen_bit_scaling=self.encoder.sixteen_bit_scaling,
            classifier=header,
        )
        tensors = (
            _collect_tensors(self.head, HEAD_TENSOR_KEYS)
            | _collect_tensors(self.out_of_fold, OUT_OF_FOLD_TENSOR_KEYS)
            | _collect_tensors(self.labelled_items, LABELLED_ITEM_TENSOR_KEYS)
        )
        check_output_directory(directory)
        directory.mkdir(parents=True, exist_ok=True)
        save_encoder(
            directory / CLASSIFIER_FILE_NAME, self.encoder.module, details, tensors, self.encoder.training_items
        )

    def predict(
        self, items: Iterable[Any], precision: float | None = None, token_statistics: Counter[str] | None = None
    ) -> Answers:
        """Return labels, confidences and flags. With `precision`, uncertain and out-of-scope items are unanswered.

        `token_statistics` accumulates the counts of lost tokens. Without it, a large loss issues a warning.
        """
        if precision is not None:
            self.find_min_confidence(precision)  # an unattainable precision fails before any item is embedded
        chunks = [self.predict_embeddings(chunk, precision) for chunk in self._iter_embeddings(items, token_statistics)]
        return Answers(*map(np.concatenate, zip(*chunks, strict=True)))

    def predict_embeddings(self, embeddings: np.ndarray, precision: float | None = None) -> Answers:
        """As `predict`, for the encoder's float32 embeddings of the items."""
        min_confidence = 0.0 if precision is None else self.find_min_confidence(precision)
        probabilities, similarities = _apply_head(self.head, embeddings)
        is_out_of_scope = similarities < self.out_of_fold.min_similarity
        if self.is_multi_label:
            indicators = probabilities >= self.thresholds
            confidences = compute_set_confidences(probabilities, indicators)
            is_answered = np.ones(len(embeddings), bool)
            return Answers(list_tags(indicators, self.classes), confidences, similarities, is_out_of_scope, is_answered)
        class_indices = probabilities.argmax(1)
        confidences = probabilities.max(1)
        is_answered = confidences >= min_confidence
        if precision is not None:
            is_answered &= ~is_out_of_scope
            is_answered &= ~np.isin(class_indices, self.out_of_fold.find_imprecise_classes(precision))
        return Answers(self.classes[class_indices], confidences, similarities, is_out_of_scope, is_answered)

    def predict_probabilities(self, items: Iterable[Any]) -> np.ndarray:
        """Return calibrated probabilities of shape (item_count, class_count)."""
        return np.concatenate([_apply_head(self.head, chunk)[0] for chunk in self._iter_embeddings(items)])

    def predict_logits(self, items: Iterable[Any]) -> np.ndarray:
        """Return the logits of `predict_probabilities`."""
        scores = [_apply_head(self.head.compute_scores, chunk)[0] for chunk in self._iter_embeddings(items)]
        return self.head.logit_scale.item() * np.concatenate(scores)

    def format_labels(self, labels: np.ndarray) -> pl.Series:
        """Return `Answers.label` as the cells of a table. Tags are joined by the separator that was fitted."""
        return format_tags(labels, self.tag_format.separator) if self.tag_format else pl.Series(labels.astype(str))

    def find_min_confidence(self, precision: float) -> float:
        """Return the lowest confidence threshold whose out-of-fold precision bound reaches `precision`."""
        if self.is_multi_label:
            raise ParameterError("precision", precision, "does not apply to a multi-label classifier.")
        if self.forecast is None:
            raise ParameterError(
                "precision",
                precision,
                "requires a forecast, and this classifier was fitted without one.",
                Hint("Fit it with {}.", "forecast", True),
            )
        return self.out_of_fold.find_min_confidence(precision)

    def find_training_items(self, items: Iterable[Any]) -> np.ndarray | None:
        """Return which of `items` the encoder or the head was fitted to, duplicates included. None means unknown."""
        encoder = self.encoder
        if self.labelled_items is None:
            return None
        training_items = self.labelled_items | (encoder.training_items or NO_TRAINING_ITEMS)
        return mask_trained_items(training_items, convert_for_encoder(encoder, items))

    def export_onnx(self, path: Path) -> None:
        """Write a model that maps `encoder.onnx_inputs(items)` to `label`, `probabilities` and `similarity`."""
        onnx.export_encoder(
            self.encoder.module,
            self.encoder.temperature,
            self.encoder.onnx_inputs(create_example_items(self.encoder)),
            path,
            self.head,
            ("probabilities", "similarity"),
            self._add_label_output,
        )

    def _add_label_output(self, model: Any) -> None:
        """Add the output `label` and the metadata to an ONNX `ModelProto`."""
        library = import_optional_dependency("onnx", "onnx")
        labels = convert_to_json(self.classes)
        metadata = {"classes": json.dumps(labels), "least_similarity": str(self.out_of_fold.min_similarity)}
        if self.thresholds is None:
            table = library.numpy_helper.from_array(
                np.array(labels, object if isinstance(labels[0], str) else None), "classes"
            )
            nodes = [
                library.helper.make_node("ArgMax", ["probabilities"], ["class_index"], axis=1, keepdims=0),
                library.helper.make_node("Gather", ["classes", "class_index"], ["label"]),
            ]
            output = library.helper.make_tensor_value_info("label", table.data_type, ["items"])
        else:
            table = library.numpy_helper.from_array(self.thresholds, "tag_thresholds")
            nodes = [library.helper.make_node("GreaterOrEqual", ["probabilities", "tag_thresholds"], ["label"])]
            output = library.helper.make_tensor_value_info("label", library.TensorProto.BOOL, ["items", len(labels)])
            metadata["thresholds"] = json.dumps(self.thresholds.tolist())
        model.graph.initializer.append(table)
        model.graph.node.extend(nodes)
        model.graph.output.insert(0, output)
        library.helper.set_model_props(model, metadata)

    def _iter_embeddings(
        self, items: Iterable[Any], token_statistics: Counter[str] | None = None
    ) -> Iterator[np.ndarray]:
        statistics = Counter[str]() if token_statistics is None else token_statistics
        yield from self.encoder.stream(items, statistics)
        if token_statistics is None:
            warn_about_lost_tokens(statistics)


def back_up_classifier(directory: Path) -> None:
    """Copy the classifier in `directory`, if there is one, to the first unused name classifier-N.safetensors."""
    file_path = directory / CLASSIFIER_FILE_NAME
    check_output_directory(directory)
    if not file_path.is_file():
        return
    candidates = (file_path.with_stem(f"{file_path.stem}-{number}") for number in itertools.count(1))
    backup_path = next(path for path in candidates if not path.exists())
    with write_atomically(backup_path) as temporary_path:
        shutil.copyfile(file_path, temporary_path)
    logger.warning(f"The earlier classifier is kept as {backup_path}. To discard it, save with overwrite=True.")


def check_output_directory(directory: Path) -> None:
    """Raise `CurlrunError` unless `directory` is writable or can be created. It is not created."""
    try:
        existing_path = next(path for path in (directory, *directory.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=existing_path).close()
    except OSError as error:
        raise CurlrunError(f"Could not write to {directory}: {error.strerror}.") from error


def _apply_head(
    function: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]], embeddings: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    outputs, similarities = apply_in_chunks(function, torch.from_numpy(embeddings))
    return outputs.numpy(), similarities.numpy()


def _decode_forecast(header: ClassifierHeader, labels: list[Any]) -> Forecast | MultiLabelForecast | None:
    if isinstance(header.forecast, StoredForecast):
        return Forecast.decode(header.forecast, labels)
    return MultiLabelForecast.decode(header.forecast, labels) if header.forecast else None


def _collect_tensors(owner: object, attribute_names: dict[str, str]) -> dict[str, torch.Tensor]:
    values = {key: getattr(owner, name, None) for key, name in attribute_names.items()}
    return {key: torch.as_tensor(value) for key, value in values.items() if value is not None}


def _select_arrays(tensors: dict[str, torch.Tensor], attribute_names: dict[str, str]) -> dict[str, np.ndarray]:
    return {name: tensors[key].numpy() for key, name in attribute_names.items() if key in tensors}


def convert_to_json(labels: np.ndarray) -> list[Any]:
    """Return `labels` as a list, with dates and bytes as strings."""
    return (labels.astype(str) if labels.dtype.kind in "MS" else labels).tolist()
