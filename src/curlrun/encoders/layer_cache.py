"""A transformer whose lower layers are frozen needs their output for each text only once."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

# The attribute that lists the layers, for each architecture in which only the token states pass between layers.
LAYER_LIST_PATHS = {
    "bert": "encoder.layer",
    "distilbert": "transformer.layer",
    "mpnet": "encoder.layer",
    "roberta": "encoder.layer",
    "xlm-roberta": "encoder.layer",
}
MAX_CACHE_BYTE_COUNT = 2**30  # 700,000 tokens of a model with 384 dimensions; further texts are recomputed


class LayerCache:
    """While it is open, holds the input of the top layers of a transformers model for each token sequence.

    Copies of the model share the cache, so they may differ only in those layers.
    """

    def __init__(self) -> None:
        self.upper_layer_count = 0
        self.states: dict[tuple[int, ...], Tensor] = {}
        self.byte_count = 0

    def __deepcopy__(self, _: object) -> Self:
        return self

    @property
    def is_open(self) -> bool:
        return self.upper_layer_count > 0

    @contextmanager
    def open(self, body: Any, upper_layer_count: int) -> Iterator[None]:
        """Freeze all but the top `upper_layer_count` layers of `body`, and cache until the context exits."""
        body.requires_grad_(False)
        _get_layers(body)[-upper_layer_count:].requires_grad_(True)
        self.upper_layer_count = upper_layer_count
        try:
            yield
        finally:
            self.upper_layer_count = 0
            self.states.clear()
            self.byte_count = 0

    def compute_token_states(self, body: Any, tokens: Tensor, mask: Tensor) -> Tensor:
        """Return the last hidden state of `body` for a padded batch. The longest row must have no padding."""
        keys = [tuple(row[:length]) for row, length in zip(tokens.tolist(), mask.sum(1).tolist(), strict=True)]
        states = {key: self.states[key] for key in keys if key in self.states}
        if missing_rows := [row for row, key in enumerate(keys) if key not in states]:
            new_states = self._run_lower_layers(body, tokens[missing_rows], mask[missing_rows])
            for row, padded_states in zip(missing_rows, new_states, strict=True):
                states[keys[row]] = padded_states[: len(keys[row])].clone()
                self._store_states(keys[row], states[keys[row]])
        lower_states = pad_sequence([states[key] for key in keys], batch_first=True)
        with (
            _select_layers(body, slice(-self.upper_layer_count, None)) as layers,
            layers[0].register_forward_pre_hook(lambda _, arguments: (lower_states, *arguments[1:])),
        ):
            return body(input_ids=tokens, attention_mask=mask).last_hidden_state

    @torch.no_grad()
    def _run_lower_layers(self, body: Any, tokens: Tensor, mask: Tensor) -> Tensor:
        with _select_layers(body, slice(-self.upper_layer_count)):
            return body(input_ids=tokens, attention_mask=mask).last_hidden_state

    def _store_states(self, key: tuple[int, ...], states: Tensor) -> None:
        if self.byte_count + states.nbytes <= MAX_CACHE_BYTE_COUNT:
            self.states[key] = states
            self.byte_count += states.nbytes


def has_separable_layers(body: Any) -> bool:
    return body.config.model_type in LAYER_LIST_PATHS


def _get_layers(body: Any) -> nn.ModuleList:
    return attrgetter(LAYER_LIST_PATHS[body.config.model_type])(body)


@contextmanager
def _select_layers(body: Any, selection: slice) -> Iterator[nn.ModuleList]:
    """Remove the other layers from `body` until the context exits."""
    path = LAYER_LIST_PATHS[body.config.model_type]
    layers = _get_layers(body)
    body.set_submodule(path, layers[selection])
    try:
        yield _get_layers(body)
    finally:
        body.set_submodule(path, layers)
