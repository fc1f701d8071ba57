"""Batched embedding: the transfer of inputs to the device, and the application of an encoder to them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from curlrun.data.items import Arrays, Inputs, Tokens, WordIds, replace_padding_indices
from curlrun.devices import create_autocast_context, use_device
from curlrun.encoders.base import Encoder

MAX_RESIDENT_FRACTION = 0.4  # of the GPU's free memory

# The limits of one batch on a CPU, where small batches stay in the cache.
MAX_BATCH_VALUE_COUNT = 2**19
MAX_BATCH_TOKEN_COUNT = 2**14
MAX_BATCH_ITEM_COUNT = 1024
GPU_BATCH_MULTIPLIER = 8
WORD_BATCH_MULTIPLIER = 4  # a recurrent encoder multiplies each distinct word of a batch by its weights only once


class Loader:
    """Reads batches from a device-resident copy of `inputs` if that fits, and otherwise from the host.

    A batch passes through `fetch_batch` (on the host, possibly in a prefetching thread), `transfer_batch`
    and `gather_inputs` (on the device).
    """

    def __init__(self, inputs: Inputs | WordIds, device: torch.device) -> None:
        self.inputs = inputs
        self.device = device
        is_resident = isinstance(inputs, Arrays) and fits_on_device(device, inputs.array.nbytes)
        self.resident = _upload_array(inputs, device) if is_resident else None  # type: ignore[arg-type]

    def fetch_batch(self, indices: np.ndarray) -> tuple[Tensor, ...]:
        """Return the host tensors of these items, or only their indices if the inputs are device-resident."""
        if self.resident is None:
            return self.inputs.fetch_batch(indices)
        return (torch.from_numpy(replace_padding_indices(indices).copy()),)

    def fetch_padded_batch(self, indices: np.ndarray) -> tuple[Tensor, ...]:
        """As `fetch_batch`, but padded by at most 1/16 to one of few shapes, since each needs a CUDA graph."""
        if not isinstance(self.inputs, Tokens):
            return self.fetch_batch(indices)
        tokens, lengths = self.fetch_batch(indices)
        multiple = 2 ** max(len(tokens).bit_length() - 5, 6)
        return F.pad(tokens, (0, -len(tokens) % multiple)), lengths

    def transfer_batch(self, batch: Iterable[Tensor]) -> tuple[Tensor, ...]:
        """Start copying `batch` to the device."""
        if self.device.type == "cpu":
            return tuple(batch)
        return tuple(tensor.pin_memory().to(self.device, non_blocking=True) for tensor in batch)

    def gather_inputs(self, *batch: Tensor) -> tuple[Tensor, ...]:
        """Return the encoder's inputs for a `batch` that is on the device."""
        return batch if self.resident is None else (self.resident[batch[0]],)


@dataclass(frozen=True)
class Embedder:
    """Computes the representation f that is evaluated, certified and saved, for the items of `loader`."""

    encoder: Encoder
    temperature: float | None
    loader: Loader
    dtype: torch.dtype

    @torch.no_grad()
    def __call__(self, indices: np.ndarray) -> Tensor:
        """Return the float32 embeddings of the items at `indices`, on the host."""
        self.encoder.eval()
        device = self.loader.device
        cpu_multiplier = WORD_BATCH_MULTIPLIER if self.encoder.has_word_vectors else 1
        multiplier = GPU_BATCH_MULTIPLIER if device.type == "cuda" else cpu_multiplier
        row_batches = _split_rows(self.loader.inputs, indices, multiplier)
        host_batches = prefetch_batches(lambda rows: self.loader.fetch_batch(indices[rows]), row_batches)
        embeddings = torch.empty(0, self.encoder.dim)
        for rows, batch in zip(row_batches, host_batches, strict=True):
            # These batches vary in size, and cuDNN would benchmark its algorithms for each.
            with (
                use_device(device),
                create_autocast_context(device, self.dtype),
                torch.backends.cudnn.flags(enabled=True, benchmark=False),
            ):
                z = self.encoder.features(*self.loader.gather_inputs(*self.loader.transfer_batch(batch)))
            embeddings = embeddings if len(embeddings) else torch.empty(len(indices), z.shape[1])
            embeddings.index_copy_(0, torch.from_numpy(rows), apply_temperature(z, self.temperature).float().cpu())
        return embeddings


def apply_temperature(z: Tensor, temperature: float | None) -> Tensor:
    """Return the encoder's output `z` in at least float32, scaled to norm 1/√T if there is a temperature T."""
    z = z if z.dtype == torch.float64 else z.float()
    if temperature is None:
        return z
    norm = torch.linalg.vector_norm(z, dim=-1, keepdim=True)
    return z * (temperature**-0.5 / norm.where(norm > 1e-12, 1))


def fits_on_device(device: torch.device, byte_count: int) -> bool:
    """Return whether `device` is a GPU on which `byte_count` bytes of data may stay resident."""
    if device.type != "cuda":
        return False
    torch.cuda.empty_cache()  # cached blocks would count as allocated
    return byte_count < MAX_RESIDENT_FRACTION * torch.cuda.mem_get_info(device)[0]


def prefetch_batches[Key, Value](load: Callable[[Key], Value], keys: Iterable[Key], depth: int = 3) -> Iterator[Value]:
    """Yield `map(load, keys)`, computed `depth` values in advance by another thread."""
    with ThreadPoolExecutor(1) as executor:  # Python 3.12 lacks `Executor.map(buffersize=)`
        futures: deque[Future[Value]] = deque()
        for key in keys:
            futures.append(executor.submit(load, key))
            if len(futures) > depth:
                yield futures.popleft().result()
        yield from (future.result() for future in futures)


def _upload_array(inputs: Arrays, device: torch.device) -> Tensor:
    """Copy in chunks, since the array may be mapped from a file that is larger than the host's memory."""
    resident = torch.empty(inputs.array.shape, dtype=inputs.fetch_batch(np.arange(1))[0].dtype, device=device)
    for indices in np.array_split(np.arange(len(inputs)), min(len(inputs), 1 + inputs.array.nbytes // 2**28)):
        resident[indices[0] : indices[-1] + 1] = inputs.fetch_batch(indices)[0]
    return resident


def _split_rows(inputs: Inputs | WordIds, indices: np.ndarray, size_multiplier: int) -> list[np.ndarray]:
    """Return positions in `indices`, in batches of about equal cost. Texts are batched by length."""
    if isinstance(inputs, Tokens):
        order = np.argsort(inputs.lengths[indices], kind="stable")
        costs = inputs.lengths[indices][order] / MAX_BATCH_TOKEN_COUNT
    else:
        assert isinstance(inputs, Arrays)
        order = np.arange(len(indices))
        costs = np.full(len(indices), np.prod(inputs.shape) / MAX_BATCH_VALUE_COUNT)
    batch_ids = np.maximum(costs, 1 / MAX_BATCH_ITEM_COUNT).cumsum() // size_multiplier
    return np.split(order, np.flatnonzero(np.diff(batch_ids)) + 1) if len(indices) else []
