"""The types of the metrics in `results.json`."""

from typing import NotRequired, TypedDict

type Accuracies = dict[str, dict[str, float]]  # by task, then by `MetricKey.column`

ClassProjection = TypedDict("ClassProjection", {"class": str, "x": list[float], "y": list[float]})
Confusion = TypedDict("Confusion", {"class": str, "taken_for": str, "count": int, "of": int})


class EncoderScores(TypedDict):
    scores: NotRequired[dict[str, float]]


class Scores(EncoderScores):
    metrics: Accuracies
    unseen_classes: NotRequired[Accuracies]
    test_sample_size: NotRequired[int]  # of the untrained baseline, if it is evaluated on a sample of the task


class Diagnostics(TypedDict):
    map: NotRequired[list[ClassProjection]]
    confusions: NotRequired[list[Confusion]]
