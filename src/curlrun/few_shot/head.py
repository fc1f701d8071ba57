"""Fit the head: an average of kernel ridge regressions and linear discriminants, weighted by leave-one-out loss."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.interpolate
import scipy.linalg
import scipy.sparse
import scipy.special
import torch

from curlrun.arrays import iter_slices
from curlrun.groups import Groups
from curlrun.inference.head import CHUNK_ROW_COUNT, KernelHead, compute_kernel

# Selected on generated vectors and on validation splits. The first penalty is the default candidate's.
RIDGE_PENALTIES = (0.15, 0.01, 2.0)
COVARIANCE_SHRINKAGES = (0.003, 0.1, 1.0, 30.0)  # added to the within-class covariance of standardised features
DEFAULT_CANDIDATE_LOG_ODDS = 1.0  # the prior
EVIDENCE_PER_ROW = 0.4  # below 1, because leave-one-out losses are correlated
MAX_EVIDENCE = 10.0  # an average of candidates with similar losses beats the best of them
KERNEL_DECAY = 1.6  # the kernel is exp(−KERNEL_DECAY) at the mean squared distance between two labelled items
SHRINKAGE_ITEM_COUNT = 2  # the ridge scores of a class of n items shrink by about n / (n + SHRINKAGE_ITEM_COUNT)
TYPICAL_RIDGE_DEVIATION = 0.5  # of out-of-sample ridge scores, times √class_count

CENTRES_PER_CLASS = 8
MAX_CENTRE_COUNT = 3000
SELECTION_ROWS_PER_CLASS = 64
MAX_SELECTION_ROW_COUNT = 1000

LINEAR_SCORE_RANGE = 2.0  # in standard deviations; larger scores are compressed
LOGIT_SCALES = np.geomspace(0.02, 20, 31)  # of scores with a standard deviation of 1
LOGIT_SCALE_PRIOR_MEDIAN = 0.7
LOGIT_SCALE_PRIOR_LOG_STD = 0.8
CALIBRATION_EVIDENCE_PER_ROW = 0.75


@dataclass(frozen=True)
class TrainingSet:
    """The rows that a head is fitted to. Rows after the first `labelled_count` have pseudo-labels."""

    embeddings: np.ndarray
    class_indices: np.ndarray
    multiplicities: np.ndarray  # the number of duplicates that each row is the mean of
    row_ids: np.ndarray  # of the rows that the user labelled: duplicate id × class count + class index

    @property
    def labelled_count(self) -> int:
        return len(self.row_ids)

    @cached_property
    def class_sizes(self) -> np.ndarray:
        return np.bincount(self.class_indices, self.multiplicities)

    @cached_property
    def class_averaging_matrix(self) -> scipy.sparse.csc_array:
        """Of shape (class_count, row_count). Its product with a matrix of rows is each class's mean."""
        fractions = self.multiplicities / self.class_sizes[self.class_indices]
        return scipy.sparse.csc_array((fractions, self.class_indices, np.arange(len(fractions) + 1)))

    @cached_property
    def interleaved_rows(self) -> np.ndarray:
        """Each class's first row, then each class's second row, and so on, so that a prefix is balanced."""
        groups = Groups.from_group_ids(self.class_indices)
        return groups.index[np.argsort(groups.position, kind="stable")]

    @cached_property
    def selection_rows(self) -> np.ndarray:
        """The labelled rows that are left out in turn. The only row of a class cannot be."""
        rows = self.interleaved_rows[self.interleaved_rows < self.labelled_count]
        class_indices = self.class_indices[rows]
        max_row_count = min(SELECTION_ROWS_PER_CLASS * len(self.class_sizes), MAX_SELECTION_ROW_COUNT)
        return rows[np.bincount(class_indices)[class_indices] > 1][:max_row_count]

    def add_pseudo_labels(self, embeddings: np.ndarray, class_indices: np.ndarray) -> Self:
        return type(self)(
            np.concatenate([self.embeddings, embeddings]),
            np.append(self.class_indices, class_indices),
            np.append(self.multiplicities, np.ones(len(class_indices))),
            self.row_ids,
        )


class Candidate(NamedTuple):
    """The scores are kernel @ kernel_weights + embeddings @ linear_weights + intercepts."""

    kernel_weights: np.ndarray | float
    linear_weights: np.ndarray | float
    intercepts: np.ndarray
    held_out_scores: np.ndarray  # of `TrainingSet.selection_rows`


class FittedHead(NamedTuple):
    head: KernelHead
    row_ids: np.ndarray  # of the selection rows
    is_correct: np.ndarray  # their leave-one-out predictions, which are optimistic: they weighted the candidates


def merge_duplicates(
    embeddings: np.ndarray, class_indices: np.ndarray, duplicate_ids: np.ndarray, weights: np.ndarray | float = 1.0
) -> TrainingSet:
    """Return the duplicates of each class as one weighted row, which is left out as a whole, sorted by id."""
    class_count = class_indices.max() + 1
    row_ids, merged_rows = np.unique(duplicate_ids * class_count + class_indices, return_inverse=True)
    weights = np.broadcast_to(weights, len(merged_rows))
    totals = np.bincount(merged_rows, weights)
    fractions = weights / totals[merged_rows]
    averaging_matrix = scipy.sparse.csc_array((fractions, merged_rows, np.arange(len(merged_rows) + 1)))
    return TrainingSet(averaging_matrix @ embeddings, row_ids % class_count, totals, row_ids)


def fit_head(data: TrainingSet, min_centre_count: int, should_select: bool = True) -> FittedHead:
    """Fit a head in which all classes have equal weight.

    Beyond `min_centre_count` or `CENTRES_PER_CLASS`, the kernel's centres are a sample (Nyström's method). Without
    `should_select` the head is the default candidate: use that if the encoder was trained on the rows of `data`.
    """
    class_count = len(data.class_sizes)
    centre_count = np.clip(CENTRES_PER_CLASS * class_count, min_centre_count, max(MAX_CENTRE_COUNT, class_count))
    centre_rows = data.interleaved_rows[:centre_count]
    centres = data.embeddings[centre_rows]
    gamma = KERNEL_DECAY / max(2 * data.embeddings[: data.labelled_count].var(0).sum(), 1e-12)
    class_indices = data.class_indices[data.selection_rows]
    if should_select and len(class_indices):
        candidates = [*_iter_ridge_candidates(data, centres, gamma, RIDGE_PENALTIES), *_iter_linear_candidates(data)]
        coefficients, logit_scale = _weight_candidates(candidates, class_indices)
    else:
        candidates = list(_iter_ridge_candidates(data, centres, gamma, RIDGE_PENALTIES[:1]))
        coefficients = np.array([np.sqrt(class_count) / TYPICAL_RIDGE_DEVIATION])
        logit_scale = LOGIT_SCALE_PRIOR_MEDIAN
    field_means: list[Any] = [sum(map(np.multiply, coefficients, values)) for values in zip(*candidates, strict=True)]
    average = Candidate(*field_means)
    arrays = {
        "centres": centres,
        "weights": average.kernel_weights,
        "labelled_mask": centre_rows < data.labelled_count,
        "gamma": gamma,
        "logit_scale": logit_scale,
        "linear_weights": average.linear_weights + np.zeros((centres.shape[1], class_count)),
        "intercepts": average.intercepts,
        "linear_range": LINEAR_SCORE_RANGE,
    }
    head = KernelHead(**{name: torch.tensor(array, dtype=torch.float32).contiguous() for name, array in arrays.items()})
    return FittedHead(head, data.row_ids[data.selection_rows], average.held_out_scores.argmax(1) == class_indices)


def fit_logit_scale(scores: np.ndarray, class_indices: np.ndarray, row_weights: np.ndarray) -> float:
    """Return the inverse temperature's posterior geometric mean, from held-out `scores` and a log-normal prior."""
    log_scales = np.log(LOGIT_SCALES)
    log_prior = -0.5 * ((log_scales - np.log(LOGIT_SCALE_PRIOR_MEDIAN)) / LOGIT_SCALE_PRIOR_LOG_STD) ** 2
    losses = [compute_log_losses(scale * scores, class_indices) @ row_weights for scale in LOGIT_SCALES.tolist()]
    fine_log_scales = np.linspace(log_scales[0], log_scales[-1], 1000)
    log_posterior = scipy.interpolate.CubicSpline(
        log_scales, log_prior - CALIBRATION_EVIDENCE_PER_ROW * np.array(losses)
    )
    return float(np.exp(scipy.special.softmax(log_posterior(fine_log_scales)) @ fine_log_scales))


def compute_log_losses(logits: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
    """Return the cross-entropy of each row of `logits`, whose last two axes are rows and classes."""
    logits = logits - logits.max(-1, keepdims=True)
    return np.log(np.exp(logits).sum(-1)) - logits[..., np.arange(len(class_indices)), class_indices]


def compute_balanced_weights(class_indices: np.ndarray) -> np.ndarray:
    """Return row weights that sum to 1, and have the same sum in each class."""
    weights = 1 / np.bincount(class_indices)[class_indices]
    return weights / weights.sum()


def _weight_candidates(candidates: list[Candidate], class_indices: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the coefficients of an average whose scores have a standard deviation near 1, and its logit scale."""
    row_weights = compute_balanced_weights(class_indices)
    scores = np.stack([candidate.held_out_scores for candidate in candidates])
    scores -= scores.mean(2, keepdims=True)
    deviations = np.sqrt(np.square(scores).mean(2) @ row_weights).clip(1e-9)
    scores = (scores / deviations[:, None, None]).astype(np.float32)
    scales = np.geomspace(0.3, 24, 9).tolist()
    losses = np.stack([compute_log_losses(scale * scores, class_indices) @ row_weights for scale in scales])
    effective_row_count = 1 / np.square(row_weights).sum()
    log_posterior = -min(EVIDENCE_PER_ROW * effective_row_count, MAX_EVIDENCE) * losses
    log_posterior -= 0.5 * np.log(scales)[:, None] ** 2
    log_posterior[:, 0] += DEFAULT_CANDIDATE_LOG_ODDS
    weights = scales @ scipy.special.softmax(log_posterior)
    return weights / weights.sum() / deviations, float(weights.sum())


def _iter_ridge_candidates(
    data: TrainingSet, centres: np.ndarray, gamma: float, penalties: tuple[float, ...]
) -> Iterator[Candidate]:
    """Yield class-weighted Gaussian kernel ridge regressions on one-hot labels."""
    class_weight = len(data.class_indices) / len(data.class_sizes)
    fractions = data.class_averaging_matrix.data
    gram_matrix = np.zeros((len(centres), len(centres)))
    targets = np.zeros((len(data.class_sizes), len(centres)))
    for chunk in iter_slices(len(fractions), CHUNK_ROW_COUNT):
        kernel = compute_kernel_matrix(data.embeddings[chunk], centres, gamma)
        targets += class_weight * (data.class_averaging_matrix[:, chunk] @ kernel)
        kernel *= np.sqrt(class_weight * fractions[chunk, None])
        gram_matrix += kernel.T @ kernel
    regulariser = compute_kernel_matrix(centres, centres, gamma) + 1e-5 * np.eye(len(centres))

    rows = data.selection_rows
    class_indices = data.class_indices[rows]
    true_entries = np.arange(len(rows)), class_indices
    kernel = compute_kernel_matrix(data.embeddings[rows], centres, gamma)
    gains = 1 + SHRINKAGE_ITEM_COUNT / np.bincount(data.class_indices)
    gains /= gains.mean()
    for penalty in penalties:
        factor = scipy.linalg.cholesky(gram_matrix + penalty * regulariser, lower=True, check_finite=False)
        weights = scipy.linalg.cho_solve((factor, True), targets.T, check_finite=False)
        whitened_kernel = scipy.linalg.solve_triangular(factor, kernel.T, lower=True, check_finite=False)
        leverages = class_weight * fractions[rows] * np.square(whitened_kernel).sum(0)
        scores = kernel @ weights
        scores[true_entries] -= leverages
        scores[true_entries] /= 1 - fractions[rows]  # restores the weight that the row's class loses without it
        scores *= gains / (1 - leverages[:, None])
        # Ridge regression favours large classes on new rows, although their weights are equal on the training rows.
        intercepts = -(compute_balanced_weights(class_indices) @ scores)
        if np.ptp(data.class_sizes) == 0:
            intercepts = np.zeros_like(intercepts)
        yield Candidate(weights * gains, 0.0, intercepts, scores + intercepts)


def _iter_linear_candidates(data: TrainingSet) -> Iterator[Candidate]:
    """Yield linear discriminants: the scores are −½ × the squared Mahalanobis distances to the class means."""
    origin = data.embeddings.mean(0)
    deviations = data.embeddings.std(0)
    feature_scales = (deviations + 0.1 * deviations.mean()).clip(1e-9)
    features = (data.embeddings - origin) / feature_scales
    if features.shape[1] > 1.5 * len(features):  # only the span of the rows matters, and it is much smaller
        basis, triangle = scipy.linalg.qr(features.T, mode="economic", check_finite=False)
        features = triangle.T
    else:
        basis = np.eye(features.shape[1])
    means = data.class_averaging_matrix @ features
    residuals = features - means[data.class_indices]
    covariance_weights = data.multiplicities / data.multiplicities.sum()
    weighted_residuals = residuals * np.sqrt(covariance_weights[:, None])
    covariance = weighted_residuals.T @ weighted_residuals

    rows = data.selection_rows
    class_indices = data.class_indices[rows]
    true_entries = np.arange(len(rows)), class_indices
    fractions = data.class_averaging_matrix.data
    # The variance of each class's mean as a fraction of one row's, with all rows and without each selection row.
    mean_variances = np.bincount(data.class_indices, fractions**2)
    inflations = 1 / (1 - fractions[rows])
    held_out_variances = np.tile(mean_variances, (len(rows), 1))
    held_out_variances[true_entries] = (mean_variances[class_indices] - fractions[rows] ** 2) * inflations**2
    downdates = (covariance_weights[rows] * inflations)[:, None]
    for shrinkage in COVARIANCE_SHRINKAGES:
        factor = scipy.linalg.cholesky(covariance + shrinkage * np.eye(len(covariance)), lower=True, check_finite=False)
        white_means = scipy.linalg.solve_triangular(factor, means.T, lower=True, check_finite=False).T
        white_residuals = scipy.linalg.solve_triangular(factor, residuals[rows].T, lower=True, check_finite=False).T
        white_rows = white_means[class_indices] + white_residuals
        mean_norms = np.square(white_means).sum(1)
        distances = np.square(white_rows).sum(1, keepdims=True) - 2 * white_rows @ white_means.T + mean_norms
        # The Sherman–Morrison formula removes each row from the covariance, and `inflations` from its class's mean.
        projections = (white_residuals * white_rows).sum(1, keepdims=True) - white_residuals @ white_means.T
        distances += downdates * projections**2 / (1 - downdates * projections[true_entries][:, None])
        distances[true_entries] *= inflations**2
        # The noise in a mean adds to every distance from it, which would count against small classes.
        noise = np.mean(distances[true_entries] / (1 + held_out_variances[true_entries]))
        weights = basis @ scipy.linalg.solve_triangular(factor.T, white_means.T, check_finite=False)
        weights /= feature_scales[:, None]
        intercepts = (noise * mean_variances - mean_norms) / 2 - origin @ weights
        yield Candidate(0.0, weights, intercepts, (noise * held_out_variances - distances) / 2)


def compute_kernel_matrix(embeddings: np.ndarray, centres: np.ndarray, gamma: float) -> np.ndarray:
    """`inference.head.compute_kernel` for float64 arrays."""
    return compute_kernel(torch.from_numpy(embeddings), torch.from_numpy(centres), gamma).numpy()
