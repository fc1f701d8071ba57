"""The parts of a fitted classifier that differ if it is multi-label: the head and the forecast."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from curlrun.inference.forecast import MAX_PRINTED_RECALL_COUNT
from curlrun.inference.head import KernelHead
from curlrun.serialization.schemas import StoredMultiLabelForecast


class MultiLabelHead(KernelHead):
    """A `KernelHead` with a probability for each tag. A tag applies if that reaches its entry of `thresholds`."""

    def __init__(self, thresholds: Tensor, **tensors: Tensor) -> None:
        super().__init__(**tensors)
        self.thresholds = nn.Buffer(thresholds)

    def forward(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        scores, similarities = self.compute_scores(embeddings)
        return (self.logit_scale * scores).sigmoid(), similarities


def list_tags(indicators: np.ndarray, tags: np.ndarray) -> np.ndarray:
    """Return an object array with a list of tags for each row of the boolean matrix `indicators`."""
    return np.fromiter((tags[row].tolist() for row in indicators), object, len(indicators))


def compute_set_confidences(probabilities: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Return the probability that each row has exactly its predicted tags, if the tags are independent."""
    return np.where(predictions, probabilities, 1 - probabilities).prod(1)


@dataclass(frozen=True)
class MultiLabelForecast:
    """Cross-validated estimates, in percent. If `micro_f1` is None, `reason` says why."""

    micro_f1: float | None = None
    low: float | None = None  # of the 95% interval
    high: float | None = None
    tested: int = 0  # the number of items with an out-of-fold prediction; duplicates count once
    macro_f1: float | None = None
    exact_match: float | None = None  # the fraction of items with exactly the right tags
    constant_baseline: float | None = None  # the highest micro-F1 of predicting the same tags for every item
    f1_scores: dict[Any, float] = field(default_factory=dict)  # for each tag that a tested item has
    is_above_chance: bool | None = None  # whether the interval is above `constant_baseline`
    trained_count: int = 0  # the labelled items that cannot be tested, because the encoder was trained on them
    reason: str | None = None

    @classmethod
    def decode(cls, stored: StoredMultiLabelForecast, labels: list[Any]) -> Self:
        """Return the forecast of `stored`, whose tag indices refer to `labels`."""
        fields: dict[str, Any] = dict(stored) | {"f1_scores": {labels[index]: f1 for index, f1 in stored.f1_scores}}
        return cls(**fields)

    def encode(self, labels: list[Any]) -> StoredMultiLabelForecast:
        """Return the forecast with indices into `labels` in place of tags."""
        f1_scores = [(index, self.f1_scores[label]) for index, label in enumerate(labels) if label in self.f1_scores]
        return StoredMultiLabelForecast(**vars(self) | {"f1_scores": f1_scores})

    def __str__(self) -> str:
        if self.micro_f1 is None:
            return f"There is no forecast: {self.reason}."
        lines = [
            f"Expect a micro-F1 of {self.micro_f1:.0f}% on new items (95% confidence interval: {self.low:.0f}% to "
            f"{self.high:.0f}%), estimated by cross-validation on {self.tested:,} labelled items.",
            f"Macro-F1 is {self.macro_f1:.0f}%, and {self.exact_match:.0f}% of the items get exactly their tags. "
            f"Always predicting the most frequent tags has a micro-F1 of {self.constant_baseline:.0f}%.",
        ]
        if self.trained_count:
            lines.append(f"{self.trained_count:,} items were not tested, because the encoder was trained on them.")
        if not self.is_above_chance:
            lines.append("This result cannot be distinguished from chance. Label more items, or try another model.")
        lowest_scores = sorted(self.f1_scores.items(), key=lambda entry: entry[1])[:MAX_PRINTED_RECALL_COUNT]
        title = "F1" if len(lowest_scores) == len(self.f1_scores) else "Lowest F1"
        return "\n".join([*lines, f"{title}: {', '.join(f'{tag} {f1:.0f}%' for tag, f1 in lowest_scores)}."])
