"""What `results.json` holds, and `curlrun.run` returns. Accuracies are in percent."""

from typing import Any, NotRequired, TypedDict

from curlrun.evaluation.results import Diagnostics, Scores
from curlrun.losses import Loss
from curlrun.samplers.base import BatchType
from curlrun.theory.types import Certificate

MEASUREMENT_KEYS = (
    "metrics",
    "unseen_classes",
    "scores",
    "baselines",
    "theory",
    "seconds",
)  # the keys that hold measurements


class TrainingSummary(TypedDict):
    data: str  # the fingerprint of what it was trained on
    files: str | None
    code: NotRequired[str | None]  # see `code_hash`; absent from the results of 0.2.0 and earlier
    sampler: str
    told: str
    draws: BatchType
    objective: str
    loss: str  # ℓ for the block loss, and otherwise the objective
    certified_loss: Loss
    block_size: int
    blocks: int
    steps: int
    items_per_step: int
    processes: int
    paths: dict[str, str | bool]
    keep_better: NotRequired[dict[str, float]]
    judged_again: NotRequired[bool]


class History(TypedDict):
    """What has been recorded so far. A checkpoint carries it."""

    curves: dict[str, list[dict[str, float]]]
    seconds: dict[str, float]
    training: NotRequired[TrainingSummary]


class DatasetSummary(TypedDict):
    name: str
    fingerprint: str
    split: str
    benchmark: str | None
    stand_in: bool
    kind: str
    training_items: int
    training_groups: int
    held_out_items: int
    evaluation_only_items: int
    unread: dict[str, int]
    labelled: int
    classes: int
    unseen_classes: int
    left_out: dict[str, int]


class Measurements(Scores, Diagnostics):
    theory: NotRequired[Certificate]
    baselines: NotRequired[dict[str, Scores]]


class Results(Measurements):
    """The content of `results.json`, as a dict. Accuracies are in percent.

    Example:
        >>> {"metrics", "config", "data", "training"} <= Results.__required_keys__
        True
    """

    format: int
    config: dict[str, Any]  # a `Config`, as plain values
    data: DatasetSummary
    training: TrainingSummary
    environment: dict[str, str]
    curves: dict[str, list[dict[str, float]]]
    seconds: dict[str, float]
    finished_at: NotRequired[str]  # ISO 8601 in UTC; absent from the results of 0.2.0 and earlier
    folder: NotRequired[str]  # only from `curlrun.run`


def is_fine_tuning_undone(results: Results) -> bool:
    """Return whether `train.keep_better` restored the pretrained weights, so that the metrics are theirs."""
    return bool(results["training"].get("keep_better", {}).get("kept_original"))
