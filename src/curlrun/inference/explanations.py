"""What `predict` can write beside a label: the runner-up, and the nearest labelled example."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
import torch
from torch import Tensor

from curlrun.data.labelled import NO_LABEL_REASON
from curlrun.data.sources import DirectorySource, ItemSource
from curlrun.errors import CurlrunError
from curlrun.evaluation.neighbours import find_nearest_neighbours
from curlrun.inference.classifier import FittedClassifier
from curlrun.inference.head import apply_in_chunks
from curlrun.inference.trained import TrainedEncoder
from curlrun.limits import Limit, check_limit

RUNNER_UP_SCHEMA = {"runner_up": pl.String(), "runner_up_confidence": pl.Float32()}
NEAREST_EXAMPLE_SCHEMA = {"nearest_example": pl.String(), "nearest_label": pl.String()}


def find_runners_up(classifier: FittedClassifier, embeddings: np.ndarray) -> pl.DataFrame:
    """Return the most probable class that is not predicted, and its probability. Both are null if all are predicted."""
    probabilities = apply_in_chunks(classifier.head, torch.from_numpy(embeddings))[0].numpy()
    if classifier.thresholds is not None:
        probabilities[probabilities >= classifier.thresholds] = -1
    else:
        probabilities[np.arange(len(probabilities)), probabilities.argmax(1)] = -1
    columns = [classifier.classes.astype(str)[probabilities.argmax(1)], probabilities.max(1)]
    runners_up = pl.DataFrame(columns, RUNNER_UP_SCHEMA, orient="col")
    return runners_up.select(pl.when(pl.col("runner_up_confidence") >= 0).then(pl.all()))


@dataclass(frozen=True)
class LabelledExamples:
    """Embedded examples. `rows` has each one's text, file name or array index, and its label."""

    embeddings: Tensor
    rows: pl.DataFrame

    @classmethod
    def from_source(cls, encoder: TrainedEncoder, source: ItemSource) -> Self:
        """Embed the rows of `source` that have an item and a label."""
        batches = []
        for batch in source.iter_item_batches():
            batches.append(source.filter_rows(batch, pl.col("label").is_not_null(), NO_LABEL_REASON))
            check_limit(Limit.FEW_SHOT_ITEMS, sum(map(len, batches)))
        if not sum(map(len, batches)):
            raise CurlrunError(f"{source.path} has no labelled item.")
        rows = pl.concat(batches)
        descriptions = rows.select(nearest_example=_describe_items(source, rows), nearest_label="label")
        return cls(torch.from_numpy(encoder.embed(source.get_items(rows))), descriptions.cast(pl.String))

    def find_nearest(self, embeddings: np.ndarray) -> pl.DataFrame:
        """Return the row of the example that has the highest cosine similarity to each of `embeddings`."""
        _, indices = find_nearest_neighbours(torch.from_numpy(embeddings), self.embeddings, 1)
        return self.rows[indices[:, 0].numpy()]


def _describe_items(source: ItemSource, rows: pl.DataFrame) -> pl.Expr:
    if isinstance(source, DirectorySource):
        return pl.col("name")
    if rows["item"].dtype == pl.Struct:
        return pl.coalesce(pl.col("item").struct.field("path"), pl.format("row {}", "row"))
    return pl.col("item")
