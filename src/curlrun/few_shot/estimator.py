"""The scikit-learn interface of the few-shot classifier. Only `fit` imports training code."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import scipy.sparse
import scipy.special
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from curlrun.data.conversion import convert_to_sequence, infer_item_kind, join_text_frame
from curlrun.encoders.base import Encoder
from curlrun.encoders.dense import StandardisedFeatures
from curlrun.errors import CurlrunError, ParameterError, format_keyword, format_parameters_with
from curlrun.evaluation.inputs import check_count
from curlrun.evaluation.multi_label import compute_multi_label_metrics
from curlrun.inference.classifier import Answers, FittedClassifier, back_up_classifier, convert_to_json
from curlrun.inference.trained import TrainedEncoder
from curlrun.limits import Limit, check_limit

if TYPE_CHECKING:
    from curlrun.few_shot.arguments import LabelledRows

FIT_PARAMETERS = ("model", "names", "tune", "forecast", "device", "seed", "verbose", "quality")
KEYWORDS = {
    "quality",
    "multi_label",
    "fast",
    "sample_weight",
    "model",
    "names",
    "tune",
    "forecast",
    "device",
    "seed",
    "verbose",
    "unlabelled",
    "groups",
    "missing_labels",
    "precision",
}


def _format_parameter(parameter: str, value: object) -> str | None:
    """Omit from error messages the hints about parameters that `FewShotClassifier` lacks, such as `lr`."""
    return format_keyword(parameter, value) if parameter in KEYWORDS else None


class FewShotClassifier(ClassifierMixin, TransformerMixin, BaseEstimator):
    """Classifies texts, images or vectors from a few labels per class.

    Args:
        model: A pretrained model's name or directory, a `SentenceTransformer`, a run directory, or the result of
            `curlrun.load`. A saved classifier's directory stands for the model that it started from. The default is
            e5-small-v2 or all-MiniLM-L6-v2 for English texts, a multilingual model for other texts, DINOv2 for images,
            and the standardised features for vectors.
        names: Whether labels that are words serve as examples of their classes; or a list of class names; or a
            description for each label. A listed or described class needs no labelled item.
        tune: Whether to fine-tune the model on the labels. "auto" fine-tunes text transformers, if single-label.
        forecast: Whether to cross-validate the fine-tuning, which about triples the time. With False, a fine-tuned
            model has no `forecast_`, no comparison with the frozen model, no `precision` and no `out_of_scope` flag.
        device: "auto", "cpu", "cuda" or "cuda:N".
        seed: For the fine-tuning and the folds.
        verbose: Whether `fit` prints its progress.
        quality: "default", or "best" for a larger default text model.
        multi_label: Whether an item has any number of tags, or the separator of tags in a string. With None, lists of
            tags and indicator matrices are multi-label, and labels such as "a;b" are an error.
        fast: Whether to distil a single-label text classifier into static token embeddings, which predict faster.

    Attributes:
        classes_: The sorted distinct labels.
        forecast_: The cross-validated `accuracy`, its interval from `low` to `high`, `tested`, `confusions`,
            `balanced_accuracy`, `recalls`, `majority_baseline` and `is_above_chance`. If `accuracy` is None, `reason`
            says why. A multi-label forecast has `micro_f1` in place of `accuracy`.
        teacher_forecast_: With `fast`, the forecast of the classifier that was distilled.
        thresholds_: The probability from which each tag applies. It is None unless the classifier is multi-label.
        encoder_: The `TrainedEncoder`.
        tuned_: Whether the encoder was fine-tuned.
        used_: The number of `labelled` items, class `names` and `unlabelled` items that the head was fitted to.

    Example:
        >>> classifier = FewShotClassifier().fit([[0, 1], [0, 2], [5, 1], [5, 2]], ["left", "left", "right", "right"])
        >>> classifier.predict([[4, 1]]).tolist()
        ['right']
        >>> classifier.predict_proba([[4, 1]]).shape
        (1, 2)
        >>> classifier.answer([[4, 1]], precision=0.4).answered.shape
        (1,)
        >>> 0.5 < classifier.least_confidence(0.4) < 1
        True
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | TrainedEncoder | torch.nn.Module | None = None,
        names: bool | Sequence[str] | Mapping[Any, str | None] = True,
        tune: bool | Literal["auto"] = "auto",
        forecast: bool = True,
        device: str = "auto",
        seed: int = 0,
        verbose: bool = False,
        quality: Literal["default", "best"] = "default",
        multi_label: bool | str | None = None,
        fast: bool = False,
    ) -> None:
        self.model = model
        self.names = names
        self.tune = tune
        self.forecast = forecast
        self.device = device
        self.seed = seed
        self.verbose = verbose
        self.quality = quality
        self.multi_label = multi_label
        self.fast = fast

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def fit(
        self,
        X: Any,
        y: Any = None,
        unlabelled: Any = None,
        *,
        sample_weight: Any = None,
        groups: Any = None,
        missing_labels: Collection[Any] | None = None,
    ) -> Self:
        """Fit the classifier, and estimate its accuracy by cross-validation.

        Args:
            X: Strings, or a data frame of text columns; image paths, PIL images or uint8 arrays; or vectors.
            y: One label for each item; or a list of tags for each, or an indicator matrix. With None,
                `X` is unlabelled texts, and `names` gives the classes.
            unlabelled: More items of the same kind. Those with the most confident predictions get pseudo-labels,
                unless that makes the cross-validated result worse.
            sample_weight: A non-negative weight for each item, relative to its class. Items of weight 0 are dropped.
            groups: One value for each item, which is equal for related items, such as one customer's. A group is
                never split between training and testing. Duplicates are grouped without it.
            missing_labels: The values in `y` that mean "no label"; their items are used as unlabelled items. By
                default, a value such as "NA", or -1 beside 0, 1 and 2, is an error, unless `unlabelled` is `X`.

        Returns:
            This classifier.
        """
        from curlrun.few_shot.arguments import FitArguments
        from curlrun.few_shot.fitting import fit_classifier
        from curlrun.few_shot.multi_label import fit_multi_label_classifier

        self._validate_parameters()
        is_zero_shot = y is None and not isinstance(self.names, bool)
        is_fully_labelled = not is_zero_shot and not missing_labels and unlabelled is not X
        if is_fully_labelled and isinstance(X, Sized) and not scipy.sparse.issparse(X):
            check_limit(Limit.FEW_SHOT_ITEMS, len(X))
        items = self._validate_items(X, reset=True)
        text_columns = _list_text_columns(X, items, y)
        if unlabelled is X:
            unlabelled = items
        elif text_columns:
            unlabelled = join_text_frame(_select_columns(unlabelled, text_columns))
        arguments = FitArguments(
            items, y, unlabelled, sample_weight, groups, missing_labels, self.names, self.multi_label
        )
        if self.fast and (arguments.is_multi_label or infer_item_kind(items) != "text"):
            raise ParameterError("fast", self.fast, "requires texts with one label each.")
        parameters = {name: getattr(self, name) for name in FIT_PARAMETERS}
        self.teacher_forecast_ = None
        with format_parameters_with(_format_parameter):
            if arguments.is_multi_label:
                fitted = fit_multi_label_classifier(*arguments.encode_tagged_rows(), **parameters)
            else:
                rows, pool = arguments.split_labelled_rows()
                fitted = fit_classifier(
                    rows.items, rows.labels, pool, rows.group_ids, sample_weights=rows.weights, **parameters
                )
                if self.fast:
                    self.teacher_forecast_ = fitted.forecast
                    fitted = _distil_teacher(fitted, rows, pool, parameters)
        if text_columns:
            self.feature_names_in_ = np.array(text_columns, object)
        self._set_fitted_attributes(replace(fitted, item_column=",".join(text_columns) or None))
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the most probable class, or the tags, of each item.

        Args:
            X: Items of the kind that was fitted.

        Returns:
            One label for each item, with the dtype of `classes_`. A multi-label classifier returns a list of tags for
            each item, or a matrix of 0 and 1 if it was fitted to one.
        """
        tag_format = self._get_fitted_classifier().tag_format
        if tag_format and tag_format.is_indicator:
            return (self.predict_proba(X) >= self.thresholds_).astype(np.int64)
        return self.answer(X).label

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute the logits of `predict_proba`.

        Args:
            X: Items of the kind that was fitted.

        Returns:
            An array of shape (item_count, class_count). With two classes, the second logit minus the first. If the
            classifier is multi-label, each logit minus that of the tag's threshold, which is positive if it applies.
        """
        with format_parameters_with(_format_parameter):
            logits = self._get_fitted_classifier().predict_logits(self._validate_items(X, reset=False))
        if self.thresholds_ is not None:
            return logits - scipy.special.logit(self.thresholds_)
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def transform(self, X: Any) -> np.ndarray:
        """Compute the embeddings that the head classifies.

        Args:
            X: Items of the kind that was fitted.

        Returns:
            A float32 array of shape (item_count, dim).
        """
        with format_parameters_with(_format_parameter):
            return self._get_fitted_classifier().encoder.embed(self._validate_items(X, reset=False))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy, or the micro-F1 if the classifier is multi-label.

        Args:
            X: Items of the kind that was fitted.
            y: Their labels or tags, in any form that `fit` takes. A tag that the classifier lacks counts as missed.
            sample_weight: A non-negative weight for each item.

        Returns:
            A number from 0 to 1.
        """
        from curlrun.few_shot import arguments

        tag_format = self._get_fitted_classifier().tag_format
        if tag_format is None:
            has_text_classes = self.classes_.dtype.kind == "U"  # as after curlrun fit, which reads 7 as "7"
            labels = np.asarray(y).astype(str) if has_text_classes and np.asarray(y).dtype.kind in "iub" else y
            return float(super().score(X, labels, sample_weight))
        known_tags = self.classes_.tolist()
        predictions = self.predict_proba(X) >= self.thresholds_
        indicators, tags, _ = arguments.encode_tags(y, len(predictions), tag_format.separator, known_tags)
        indicators, all_tags = arguments.add_named_tags(indicators, tags, known_tags)
        predictions, _ = arguments.add_named_tags(predictions, self.classes_, all_tags.tolist())
        weights = arguments.validate_sample_weights(sample_weight, len(predictions))
        return compute_multi_label_metrics(indicators, predictions, all_tags.tolist(), weights)["micro_f1"] / 100

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict calibrated class probabilities.

        Args:
            X: Items of the kind that was fitted.

        Returns:
            An array of shape (item_count, class_count), with columns in the order of `classes_`.
        """
        with format_parameters_with(_format_parameter):
            return self._get_fitted_classifier().predict_probabilities(self._validate_items(X, reset=False))

    def answer(self, X: Any, precision: float | None = None) -> Answers:
        """Predict labels, confidences and out-of-scope flags.

        Args:
            X: Items of the kind that was fitted.
            precision: The required accuracy of the answered items, between 0 and 1. With a value, `answered` is
                False for items that are out of scope or below `least_confidence(precision)`, and for a class whose
                own out-of-fold precision is significantly lower.

        Returns:
            A named tuple of the arrays `label`, `confidence`, `similarity`, `out_of_scope` and `answered`.
        """
        with format_parameters_with(_format_parameter):
            return self._get_fitted_classifier().predict(self._validate_items(X, reset=False), precision)

    def least_confidence(self, precision: float) -> float:
        """Find the confidence threshold for a precision. Raises `CurlrunError` if no threshold reaches it.

        Args:
            precision: The required accuracy of the answered items, between 0 and 1.

        Returns:
            The lowest threshold at which the out-of-fold predictions make `precision` 90% likely.
        """
        return self._get_fitted_classifier().find_min_confidence(precision)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the encoder, the head and the labels to one safetensors file, for `load_classifier`.

        Args:
            folder: The output directory, which is created if necessary.
            overwrite: Whether to discard a classifier in `folder`. Otherwise it is kept as classifier-1.safetensors,
                or with the next unused number, which `load_classifier` also takes.
        """
        directory = Path(folder).expanduser()
        fitted = replace(
            self._get_fitted_classifier(),
            parameters={
                "names": _encode_names(self.names),
                "tune": self.tune,
                "forecast": self.forecast,
                "seed": int(self.seed),
                "quality": self.quality,
                "multi_label": self.multi_label,
                "fast": bool(self.fast),
            },
            item_column=self.column_,
            feature_names=getattr(self, "feature_names_in_", np.zeros(0)),
        )
        if not overwrite:
            back_up_classifier(directory)
        fitted.save(directory)

    def export(self, directory: str | os.PathLike[str], int8: bool = False, check: Any = None) -> None:
        """Write a directory whose predictor.py needs onnxruntime and numpy, with tokenizers or Pillow, and no torch.

        Args:
            directory: A new or empty directory.
            int8: Whether to quantise the weights to 8 bits, which requires `check`.
            check: Items of the kind that was fitted. If the export keeps under 98% of their predicted labels, it
                raises `CurlrunError` and writes nothing.
        """
        from curlrun.inference.export import export_classifier

        export_classifier(self._get_fitted_classifier(), Path(directory).expanduser(), int8, check)

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX model that maps `encoder_.onnx_inputs(X)` to `label`, `probabilities` and `similarity`.

        Args:
            path: The output file.
        """
        self._get_fitted_classifier().export_onnx(Path(path).expanduser())

    def _get_fitted_classifier(self) -> FittedClassifier:
        check_is_fitted(self, "fitted_")
        return self.fitted_

    def _set_fitted_attributes(self, fitted: FittedClassifier) -> None:
        self.fitted_ = fitted
        self.classes_ = fitted.classes
        self.encoder_ = fitted.encoder
        self.head_ = fitted.head
        self.forecast_ = fitted.forecast
        self.used_ = fitted.example_counts
        self.tuned_ = fitted.is_tuned
        self.thresholds_ = fitted.thresholds
        self.column_ = fitted.item_column

    def _validate_parameters(self) -> None:
        if self.tune not in (True, False, "auto"):
            raise ParameterError("tune", self.tune, "must be True, False or 'auto'.")
        if self.quality not in ("default", "best"):
            raise ParameterError("quality", self.quality, "must be 'default' or 'best'.")
        if not isinstance(self.names, bool | list | tuple | Mapping):
            raise ParameterError("names", self.names, "must be True, False, a list of names or a dict of descriptions.")
        if not isinstance(self.multi_label, bool | str | None) or self.multi_label == "":
            raise ParameterError("multi_label", self.multi_label, "must be None, True, False or a separator.")
        check_count("seed", self.seed, 0)

    def _validate_items(self, X: Any, reset: bool) -> Any:
        """Return `X` as a sequence of items. Vectors also pass scikit-learn's checks of the feature count and names."""
        if scipy.sparse.issparse(X):
            raise CurlrunError("X is sparse, which is not supported: pass X.toarray(), or the texts themselves.")
        if reset:
            self.__dict__.pop("feature_names_in_", None)
        elif self.encoder_.kind == "text":
            column_names = self.column_.split(",") if self.column_ else []
            X = _select_columns(X, list(getattr(self, "feature_names_in_", column_names)))
        raw_items = convert_to_sequence(join_text_frame(X))
        if reset and isinstance(raw_items, str | os.PathLike):
            raise CurlrunError("X must be a list of items. To fit to a file or a directory, use python -m curlrun fit.")
        if not reset and self.encoder_.kind != "vector":
            return raw_items
        if isinstance(raw_items, Iterator) or hasattr(raw_items, "to_list"):
            X = raw_items = list(raw_items)
        has_first_item = isinstance(raw_items, list | tuple | np.ndarray) and np.shape(raw_items[:1])[:1] == (1,)
        if reset and has_first_item and infer_item_kind(raw_items) != "vector":
            return raw_items
        return validate_data(self, X, reset=reset, dtype=[np.float64, np.float32])


def _distil_teacher(
    teacher: FittedClassifier, rows: LabelledRows, unlabelled: Any, parameters: dict[str, Any]
) -> FittedClassifier:
    """Return the student of `teacher`, which `fit_classifier` fitted with these arguments."""
    from curlrun.few_shot.distillation import distil_classifier
    from curlrun.few_shot.fitting import fit_classifier

    def fit_fold_teacher(indices: np.ndarray) -> FittedClassifier:
        fold = rows.select_rows(indices)
        overrides: dict[str, Any] = {"forecast": False, "tune": teacher.is_tuned, "verbose": False}
        return fit_classifier(
            fold.items, fold.labels, None, None, sample_weights=fold.weights, **parameters | overrides
        )

    options = {name: parameters[name] for name in ("seed", "verbose")}
    return distil_classifier(teacher, rows.items, rows.labels, unlabelled, rows.group_ids, fit_fold_teacher, **options)


def _list_text_columns(X: Any, items: Any, y: Any) -> list[str]:
    """Return the names of the columns that were joined to give `items`, if there are several."""
    columns = list(getattr(X, "columns", ()))
    if len(columns) < 2 or infer_item_kind(items) != "text":
        return []
    labels = list(map(str, np.asarray(y, object).ravel()))
    for column in columns:
        if list(map(str, X[column])) == labels:
            raise CurlrunError(f"The column {column!r} of X equals y: pass only the columns of the texts.")
    return list(map(str, columns))


def _select_columns(X: Any, names: list[str]) -> Any:
    """Return the columns `names` of a data frame that has several, in that order, and any other `X` unchanged."""
    columns = {str(column): column for column in getattr(X, "columns", ())}
    if not columns or (len(columns) == 1 and len(names) <= 1):
        return X
    if not names:
        raise CurlrunError(f"The data frame has {len(columns)} columns, but the classifier was fitted to one.")
    if missing_names := [name for name in names if name not in columns]:
        raise CurlrunError(f"The data frame has no column {missing_names[0]!r}; the classifier reads {names}.")
    return X[[columns[name] for name in names]]


def _encode_names(names: bool | Sequence[str] | Mapping[Any, str | None]) -> Any:
    """Return `names` as JSON. The keys of a JSON object are strings, so a mapping is stored as two lists."""
    if isinstance(names, bool):
        return names
    labels = convert_to_json(np.array(list(names)))
    return {"labels": labels, "descriptions": list(names.values())} if isinstance(names, Mapping) else labels


def _decode_names(names: Any) -> Any:
    return dict(zip(names["labels"], names["descriptions"], strict=True)) if isinstance(names, dict) else names


def load_classifier(
    folder: str | os.PathLike[str], device: str = "cpu", encoder_class: type[Encoder] | None = None
) -> FewShotClassifier:
    """Load a classifier that `FewShotClassifier.save` or `python -m curlrun fit` wrote.

    Args:
        folder: The classifier's directory, or the safetensors file in it.
        device: "auto", "cpu", "cuda" or "cuda:N".
        encoder_class: As for `curlrun.load`.

    Returns:
        The fitted classifier. Its `model` is the base model, from which a refit starts.

    Example:
        >>> FewShotClassifier().fit([[0, 1], [0, 2], [5, 1], [5, 2]], ["left", "left", "right", "right"]).save("model")
        >>> load_classifier("model").predict([[4, 1]]).tolist()
        ['right']
    """
    path = Path(folder).expanduser()
    fitted = FittedClassifier.load(path, device, encoder_class)
    model = None if type(fitted.encoder.module) is StandardisedFeatures else fitted.base_model or str(path.resolve())
    classifier = FewShotClassifier(model, device=device, **fitted.parameters)
    classifier.names = _decode_names(classifier.names)
    classifier._set_fitted_attributes(fitted)
    classifier.teacher_forecast_ = None
    if fitted.encoder.kind == "vector":
        classifier.n_features_in_ = fitted.encoder.shape[0]
    if len(fitted.feature_names):
        classifier.feature_names_in_ = fitted.feature_names
    return classifier
