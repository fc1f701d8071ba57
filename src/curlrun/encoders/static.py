"""The encoder of a distilled classifier, whose prediction time is mostly tokenisation."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
import torch.nn.functional as F
from torch import Tensor

from curlrun.data.items import Texts, Tokens
from curlrun.data.words import query_words
from curlrun.encoders.word_table import MeanWords
from curlrun.errors import CurlrunError


class StaticWords(MeanWords):
    """`MeanWords` with one table of distinct words, which are looked up without a vocabulary of the input."""

    def __init__(self, derived: dict[str, Any]) -> None:
        super().__init__(derived, dim=None)
        if len(self.table.frozen) > 1:
            raise CurlrunError("StaticWords supports neither frozen vectors nor hash buckets: use MeanWords.")

    @cached_property
    def word_dtype(self) -> pl.Enum:
        return pl.Enum(self.table.words)

    def prepare(self, items: Texts) -> Tokens:  # type: ignore[override]
        query = query_words(items.texts, self.table.pattern).cast(pl.List(self.word_dtype), strict=False)
        word_lists = query.collect(engine="streaming").to_series()
        word_indices = word_lists.explode(empty_as_null=False).to_physical().cast(pl.Int32)
        lengths = word_lists.list.len().to_numpy().astype(np.int64)
        tokens = Tokens.from_lengths((word_indices + 1).fill_null(0).to_numpy(), lengths)
        truncated_lengths = lengths.clip(max=self.table.max_tokens)
        return replace(tokens, lengths=truncated_lengths, original_lengths=lengths, unknown_ids=np.array([0]))

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        offsets = F.pad(lengths.cumsum(0), (1, 0))  # an extra bag receives any tokens that pad the batch
        sums = F.embedding_bag(tokens, self.table.learnt.weight, offsets, mode="sum")
        return sums[:-1] / lengths.clamp(min=1)[:, None]
