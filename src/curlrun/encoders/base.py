"""The encoder interface, and the construction of an encoder from its settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from curlrun.config.registry import select_accepted_arguments
from curlrun.config.schema import Switch
from curlrun.data.items import Arrays, Inputs, Items, Kind
from curlrun.data.pixels import ImageResize
from curlrun.errors import CurlrunError, ParameterError
from curlrun.fast_paths import FastPaths


class EncoderSpec(NamedTuple):
    """The constructor arguments and initial weights of an encoder."""

    arguments: dict[str, Any]  # stored as JSON with the weights
    weights: dict[str, Tensor]  # omitted tensors keep their random initialisation


class Encoder(nn.Module):
    """Base class of encoders. A subclass sets `kinds` and `self.dim`, and implements `forward`.

    `forward` maps a batch of n items to embeddings of shape (n, dim). A constructor that has a parameter `shape`
    receives the shape of one item.

    Example:
        >>> class Projection(Encoder):
        ...     kinds = ("vector",)
        ...
        ...     def __init__(self, shape: list[int], dim: int) -> None:
        ...         super().__init__()
        ...         self.dim = dim
        ...         self.head = torch.nn.Linear(shape[0], dim)
        ...
        ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
        ...         return self.head(x)
        >>> Projection(shape=[8], dim=2).features(torch.ones(5, 8)).shape
        torch.Size([5, 2])
    """

    kinds: ClassVar[tuple[Kind, ...]]
    is_compilable: ClassVar[bool] = False  # whether torch.compile saves time in a long CUDA run
    is_pretrained: ClassVar[bool] = False  # whether the initial weights come from a published model
    has_word_vectors: ClassVar[bool] = False  # whether `get_word_vectors` is implemented
    vocabulary_size = 0  # the vocabulary size, if the training inputs are single words
    norm_bound: float | None = None  # the upper bound on ‖W‖_F, if f(x) = Wx
    is_order_sensitive = True  # whether the embedding depends on token order
    image_resize: ImageResize | None = None  # for decoding; by default the largest central region is resized
    dim: int
    arguments: dict[str, Any]

    @classmethod
    def for_settings(cls, settings: dict[str, Any]) -> type[Encoder]:
        """Return the class that can build the model that `settings` names; by default this class."""
        return cls

    @classmethod
    def adapt(cls, items: Items, train: np.ndarray, **settings: Any) -> EncoderSpec:
        """Derive the constructor arguments and initial weights from the training data.

        Args:
            items: All items of the data set.
            train: The indices of the training items. No other item may affect the result.
            settings: The keys of the encoder's config.

        Returns:
            The pair (arguments, weights): keyword arguments that JSON can represent, and a partial state dict.

        Example:
            >>> arguments, weights = Encoder.adapt(Arrays(np.ones((4, 8))), np.arange(3), dim=2)
            >>> arguments
            {'dim': 2}
        """
        return EncoderSpec(settings | select_accepted_arguments(cls, {"shape": list(items.shape)}), {})

    def prepare(self, items: Items) -> Inputs:
        """Convert `items` to the inputs whose batches `forward` accepts."""
        return cast(Arrays, items)

    def sample_batch(self) -> tuple[Tensor, ...] | None:
        """Return a fixed batch if another library builds the model. Loading verifies its stored embedding."""
        return None

    def features(self, *batch: Tensor) -> Tensor:
        """Compute the embeddings for evaluation and inference. Override it to use a layer other than the output.

        Args:
            batch: The arguments of `forward`.

        Returns:
            One embedding for each item; by default the result of `forward`.
        """
        return self(*batch)

    def forward_padded(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        """Compute `features` from padded tokens, for the ONNX export of a text encoder.

        `torch.export` traces it, so its control flow must not depend on tensor values.

        Args:
            tokens: Token ids of shape (texts, max_length), padded on the right with 0.
            lengths: The token count of each text.

        Returns:
            Embeddings of shape (texts, dim).
        """
        raise CurlrunError(f"The ONNX export requires {type(self).__name__} to implement forward_padded.")

    def get_word_vectors(self) -> tuple[list[str], Tensor]:
        """Return the vocabulary and its vectors, of shape (word_count, word_dim)."""
        raise CurlrunError(f"{type(self).__name__} has no word vectors.")

    def choose_kernels(self, device: torch.device, dtype: torch.dtype, fused: Switch, paths: FastPaths) -> None:
        """Verify and select any custom kernels, before the first forward pass on `device`."""

    def capturable(self, device: torch.device) -> bool:
        """Report whether a CUDA graph can capture `forward`.

        Args:
            device: The training device.

        Returns:
            False if `forward` copies a value from `device` to the host; by default True.
        """
        return True


@contextmanager
def reset_torch_modes() -> Iterator[None]:
    """Suspend the caller's autocast and inference mode, which would change results or create untrainable weights."""
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


def construct_encoder(encoder_class: type[Encoder], arguments: dict[str, Any]) -> Encoder:
    """Instantiate `encoder_class`, and record its `arguments` for serialisation."""
    encoder = encoder_class(**arguments)
    encoder.arguments = arguments
    return encoder


@reset_torch_modes()
def build_encoder(
    encoder_class: type[Encoder], settings: dict[str, Any], items: Items, train_indices: np.ndarray
) -> Encoder:
    """Create an encoder whose architecture and initial weights are adapted to `items` at `train_indices`."""
    if not (isinstance(encoder_class, type) and issubclass(encoder_class, Encoder)):
        raise ParameterError("encoder._target_", encoder_class, "must name a subclass of curlrun.Encoder.")
    if items.kind not in encoder_class.kinds:
        kinds = " or ".join(encoder_class.kinds)
        raise CurlrunError(f"{encoder_class.__name__} takes {kinds} items, but the data has {items.kind} items.")
    encoder_class = encoder_class.for_settings(settings)
    arguments, weights = encoder_class.adapt(items, train_indices, **settings)
    encoder = construct_encoder(encoder_class, arguments)
    missing_keys, unexpected_keys = encoder.load_state_dict(weights, strict=False)
    if mismatched_keys := [key for key in missing_keys + unexpected_keys if key.startswith("body.")]:
        raise CurlrunError(
            f"The pretrained weights do not match the architecture: {len(mismatched_keys)} keys are missing or "
            f"unexpected, such as {mismatched_keys[0]}."
        )
    return encoder
