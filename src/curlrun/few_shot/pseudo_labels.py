"""Self-training: assign labels to the unlabelled items that a head is most certain of."""

import numpy as np
import scipy.special
import torch

from curlrun.few_shot.head import TrainingSet, fit_head
from curlrun.groups import Groups
from curlrun.inference.head import apply_in_chunks

# In each round: the most confident fraction of each class that is eligible, and the maximum count for each class.
PSEUDO_LABEL_ROUNDS = ((0.3, 10), (0.6, 30), (0.9, 80))
EM_ITERATION_COUNT = 30
# Without calibration, the estimated class mix can collapse to one class. Selected on validation splits.
UNCALIBRATED_PRIOR_WEIGHT = 0.5


def assign_pseudo_labels(
    data: TrainingSet, unlabelled_embeddings: np.ndarray, min_centre_count: int, should_select: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of `unlabelled_embeddings` with large margins, and their predicted class indices.

    Each round refits the head with the pseudo-labels of the previous round. The other arguments are `fit_head`'s.
    """
    rows: np.ndarray = np.arange(0)
    pseudo_labels: np.ndarray = np.arange(0)
    for fraction, quota in PSEUDO_LABEL_ROUNDS:
        extended_data = data.add_pseudo_labels(unlabelled_embeddings[rows], pseudo_labels)
        head = fit_head(extended_data, min_centre_count, should_select).head
        scores, _ = apply_in_chunks(head.compute_scores, torch.from_numpy(unlabelled_embeddings))
        logits = (head.logit_scale * scores).numpy()
        if not len(rows):
            prior_weight = 0 if should_select else UNCALIBRATED_PRIOR_WEIGHT  # only selection calibrates a head
            log_fractions = np.log(estimate_class_fractions(scipy.special.softmax(logits, 1), prior_weight))
        rows, pseudo_labels = select_confident_rows(logits + log_fractions, fraction, quota)
    return rows, pseudo_labels


def select_confident_rows(logits: np.ndarray, fraction: float, quota: int) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `quota` rows of each predicted class, from the `fraction` with the largest margins, and classes."""
    top_two = torch.from_numpy(logits).topk(2)
    order = (top_two.values[:, 1] - top_two.values[:, 0]).argsort().numpy()  # by decreasing margin
    predictions = Groups.from_group_ids(top_two.indices[:, 0].numpy()[order], order, logits.shape[1])
    eligible_counts = np.floor(fraction * predictions.sizes)[predictions.group]
    # The most confident items of a large class are its outliers, so the quota is spread over all eligible ones.
    strides = np.maximum(eligible_counts / quota, 1)
    keep_mask = (predictions.position < eligible_counts) & (predictions.position % strides < 1)
    return predictions.index[keep_mask], predictions.group[keep_mask]


def estimate_class_fractions(probabilities: np.ndarray, prior_weight: float = 0) -> np.ndarray:
    """Return the class frequencies of rows whose `probabilities` assume equal frequencies (Saerens et al. 2002).

    Equal frequencies are the prior, with `prior_weight` times the weight of the rows, or at least one row a class.
    """
    row_count, class_count = probabilities.shape
    prior_count = max(prior_weight * row_count / class_count, 1)
    fractions = np.full(class_count, 1 / class_count, probabilities.dtype)
    for _ in range(EM_ITERATION_COUNT):
        expected_counts = fractions * (1 / (probabilities @ fractions) @ probabilities)
        fractions = (expected_counts + prior_count) / (row_count + prior_count * class_count)
    return fractions
