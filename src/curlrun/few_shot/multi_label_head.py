"""Fit a multi-label head: one kernel ridge regression for all tags, its calibration, and a threshold for each tag."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.sparse
import scipy.special
import torch

from curlrun.arrays import iter_slices
from curlrun.few_shot.head import MAX_SELECTION_ROW_COUNT, compute_kernel_matrix
from curlrun.groups import Groups
from curlrun.inference.head import CHUNK_ROW_COUNT
from curlrun.inference.multi_label import MultiLabelHead

# Selected on the validation split of NLU++ and on generated vectors.
KERNEL_DECAYS = (0.25, 1.0)  # the kernel is exp(−decay) at the mean squared distance between two items
RIDGE_PENALTIES = (0.02, 0.08, 0.3, 1.5)  # times the decay
NAME_OFFSET_PRIOR_COUNT = 4  # the offset between n names and the items is shrunk by n / (n + this)
THRESHOLD_PRIOR_COUNT = 30  # a tag's threshold departs from the shared one as its true and predicted rows exceed this

MAX_CENTRE_COUNT = 2000
# Normal priors of the calibration, which maps a ridge score s to the logit slope × s + intercept + the tag's offset.
LOG_SLOPE_PRIOR = (np.log(10), 1.0)  # the mean and the standard deviation
INTERCEPT_PRIOR = (-5.0, 3.0)
TAG_OFFSET_PRIOR = (0.0, 1.0)


@dataclass(frozen=True)
class TagTrainingSet:
    """The rows that a head is fitted to: the tags' names, and then the items."""

    embeddings: np.ndarray
    targets: np.ndarray  # of shape (row_count, tag_count), from 0 to 1
    weights: np.ndarray
    named_tags: np.ndarray  # the tag index of each name

    @classmethod
    def from_items(
        cls, embeddings: np.ndarray, indicators: np.ndarray, weights: np.ndarray, duplicate_ids: np.ndarray
    ) -> Self:
        """Merge duplicates, so that they are left out together. The order makes any prefix cover the rare tags."""
        _, first_rows, merged_rows = np.unique(duplicate_ids, return_index=True, return_inverse=True)
        totals = np.bincount(merged_rows, weights)
        matrix = scipy.sparse.csr_array((weights / totals[merged_rows], (merged_rows, np.arange(len(weights)))))
        groups = Groups.from_group_ids(find_rarest_tags(indicators)[first_rows])
        order = groups.index[np.argsort(groups.position, kind="stable")]
        return cls(matrix[order] @ embeddings, matrix[order] @ indicators, totals[order], np.arange(0))

    def add_names(self, embeddings: np.ndarray, named_tags: np.ndarray) -> Self:
        """Add a row for each name, without the offset that distinguishes all names from the items."""
        if not len(named_tags):
            return self
        offset = (embeddings - self.embeddings.mean(0)).sum(0) / (len(embeddings) + NAME_OFFSET_PRIOR_COUNT)
        targets = named_tags[:, None] == np.arange(self.targets.shape[1])
        return type(self)(
            np.concatenate([embeddings - offset, self.embeddings]),
            np.concatenate([targets, self.targets]),
            np.append(np.ones(len(targets)), self.weights),
            named_tags,
        )


class RidgeModel(NamedTuple):
    """The scores are kernel @ weights + embeddings @ linear_weights + intercepts."""

    centres: np.ndarray
    gamma: float
    weights: np.ndarray
    linear_weights: np.ndarray
    intercepts: np.ndarray


class RidgeSettings(NamedTuple):
    decay: float
    penalty: float
    name_weight: float  # of the linear term along each tag's name, which is the regression's prior mean


class Calibration(NamedTuple):
    slope: float
    intercepts: np.ndarray
    thresholds: np.ndarray  # of the probabilities

    def compute_probabilities(self, scores: np.ndarray) -> np.ndarray:
        return scipy.special.expit(self.slope * scores + self.intercepts)


IDENTITY_CALIBRATION = Calibration(1.0, np.zeros(1), np.zeros(1))


def find_rarest_tags(indicators: np.ndarray) -> np.ndarray:
    """Return the rank, from 1, by frequency of each row's rarest tag, or 0 for a row without tags."""
    order = np.argsort(indicators.sum(0), kind="stable")
    return np.where(indicators.any(1), 1 + indicators[:, order].argmax(1), 0)


def select_ridge_settings(data: TagTrainingSet) -> RidgeSettings:
    """Return the settings with the lowest leave-one-out squared error on the items."""
    rows = np.arange(len(data.named_tags), len(data.targets))[:MAX_SELECTION_ROW_COUNT]
    targets = np.hstack([data.targets - _compute_tag_frequencies(data), _compute_name_scores(data)])
    errors = {}
    for decay in KERNEL_DECAYS:
        kernel = compute_kernel_matrix(data.embeddings[rows], _get_centres(data), _compute_gamma(data, decay))
        solutions = _iter_solutions(data, targets, decay, RIDGE_PENALTIES)
        for penalty, (weights, factor) in zip(RIDGE_PENALTIES, solutions, strict=True):
            whitened_kernel = scipy.linalg.solve_triangular(factor, kernel.T, lower=True, check_finite=False)
            leverages = data.weights[rows] * np.square(whitened_kernel).sum(0)
            row_scales = np.sqrt(data.weights[rows]) / (1 - leverages)
            # The residuals are linear in the name weight, so its best value is a least-squares coefficient.
            residuals, name_residuals = np.hsplit(row_scales[:, None] * (targets[rows] - kernel @ weights), 2)
            name_weight = max(0.0, np.vdot(residuals, name_residuals) / (np.square(name_residuals).sum() + 1e-12))
            errors[RidgeSettings(decay, penalty, name_weight)] = np.square(
                residuals - name_weight * name_residuals
            ).sum()
    return min(errors, key=errors.__getitem__)


def fit_ridge_model(data: TagTrainingSet, settings: RidgeSettings) -> RidgeModel:
    """Fit what the tags' frequencies and names leave unexplained. Beyond `MAX_CENTRE_COUNT` it is Nyström's method."""
    linear_weights = settings.name_weight * _compute_name_directions(data)
    intercepts = _compute_tag_frequencies(data) - data.embeddings.mean(0) @ linear_weights
    residuals = data.targets - data.embeddings @ linear_weights - intercepts
    [(weights, _)] = _iter_solutions(data, residuals, settings.decay, [settings.penalty])
    return RidgeModel(_get_centres(data), _compute_gamma(data, settings.decay), weights, linear_weights, intercepts)


def build_head(model: RidgeModel, calibration: Calibration = IDENTITY_CALIBRATION) -> MultiLabelHead:
    arrays = model._asdict() | {
        "intercepts": model.intercepts + calibration.intercepts / calibration.slope,
        "labelled_mask": np.ones(len(model.centres)),
        "logit_scale": calibration.slope,
        "thresholds": calibration.thresholds,
    }
    return MultiLabelHead(
        **{name: torch.tensor(array, dtype=torch.float32).contiguous() for name, array in arrays.items()}
    )


def fit_calibration(scores: np.ndarray, indicators: np.ndarray, row_weights: np.ndarray) -> Calibration:
    """Fit a logistic calibration and thresholds to out-of-fold `scores`. Rare tags borrow from the others."""
    tag_count = scores.shape[1]
    means, deviations = np.transpose([LOG_SLOPE_PRIOR, INTERCEPT_PRIOR, *[TAG_OFFSET_PRIOR] * tag_count])

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scaled_scores = np.exp(parameters[0]) * scores
        logits = scaled_scores + parameters[1] + parameters[2:]
        loss = row_weights @ (np.logaddexp(0, logits) - indicators * logits).sum(1)
        errors = row_weights[:, None] * (scipy.special.expit(logits) - indicators)
        gradient = np.array([np.vdot(errors, scaled_scores), errors.sum(), *errors.sum(0)])
        z_scores = (parameters - means) / deviations
        return loss + z_scores @ z_scores / 2, gradient + z_scores / deviations

    bounds = np.transpose([means - 10 * deviations, means + 10 * deviations])
    parameters = scipy.optimize.minimize(compute_loss_and_gradient, means, jac=True, bounds=bounds).x
    calibration = Calibration(float(np.exp(parameters[0])), parameters[1] + parameters[2:], np.zeros(tag_count))
    probabilities = calibration.compute_probabilities(scores)
    return calibration._replace(thresholds=_select_thresholds(probabilities, indicators, row_weights))


def _select_thresholds(probabilities: np.ndarray, indicators: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
    """For calibrated probabilities, the threshold that maximises F1 is half of that maximum (Lipton et al. 2014)."""
    true_counts = row_weights @ indicators
    if not true_counts.any():
        return np.full(len(true_counts), 0.5)
    order = np.argsort(-probabilities, axis=None)
    cell_weights = row_weights[order // len(true_counts)]
    f1_scores = 2 * (cell_weights * indicators.ravel()[order]).cumsum() / (cell_weights.cumsum() + true_counts.sum())
    micro_f1 = f1_scores.max()
    is_predicted = probabilities >= micro_f1 / 2
    numerators = 2 * row_weights @ (is_predicted & indicators) + THRESHOLD_PRIOR_COUNT * micro_f1
    return numerators / (row_weights @ is_predicted + true_counts + THRESHOLD_PRIOR_COUNT) / 2


def _iter_solutions(
    data: TagTrainingSet, targets: np.ndarray, decay: float, penalties: Sequence[float]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, for each penalty, the kernel weights and the Cholesky factor of the normal equations."""
    centres = _get_centres(data)
    gamma = _compute_gamma(data, decay)
    gram_matrix = np.zeros((len(centres), len(centres)))
    moments = np.zeros((len(centres), targets.shape[1]))
    for chunk in iter_slices(len(targets), CHUNK_ROW_COUNT):
        row_scales = np.sqrt(data.weights[chunk, None])
        kernel = row_scales * compute_kernel_matrix(data.embeddings[chunk], centres, gamma)
        gram_matrix += kernel.T @ kernel
        moments += kernel.T @ (row_scales * targets[chunk])
    regulariser = decay * compute_kernel_matrix(centres, centres, gamma) + 1e-5 * np.eye(len(centres))
    for penalty in penalties:
        factor = scipy.linalg.cholesky(gram_matrix + penalty * regulariser, lower=True, check_finite=False)
        yield scipy.linalg.cho_solve((factor, True), moments, check_finite=False), factor


def _get_centres(data: TagTrainingSet) -> np.ndarray:
    return data.embeddings[: len(data.named_tags) + MAX_CENTRE_COUNT]


def _compute_variance(data: TagTrainingSet) -> float:
    return max(float(data.embeddings.var(0).sum()), 1e-12)


def _compute_gamma(data: TagTrainingSet, decay: float) -> float:
    return decay / (2 * _compute_variance(data))


def _compute_tag_frequencies(data: TagTrainingSet) -> np.ndarray:
    return np.average(data.targets, axis=0, weights=data.weights)


def _compute_name_directions(data: TagTrainingSet) -> np.ndarray:
    """Return, with shape (dim, tag_count), the direction of each tag's name, or 0 for a tag without one."""
    offsets = data.embeddings[: len(data.named_tags)] - data.embeddings.mean(0)
    directions = np.zeros((data.embeddings.shape[1], data.targets.shape[1]))
    directions[:, data.named_tags] = offsets.T / np.linalg.norm(offsets, axis=1).clip(1e-12)
    return directions / np.sqrt(_compute_variance(data))


def _compute_name_scores(data: TagTrainingSet) -> np.ndarray:
    return (data.embeddings - data.embeddings.mean(0)) @ _compute_name_directions(data)
