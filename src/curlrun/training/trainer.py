"""One step of training, and the state that it changes."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from curlrun.config.schema import AugmentConfig, TrainConfig
from curlrun.data.items import Arrays, Tokens
from curlrun.devices import create_autocast_context, resolve_training_dtype
from curlrun.encoders.base import Encoder
from curlrun.encoders.embedding import Loader, apply_temperature
from curlrun.errors import CurlrunError
from curlrun.fast_paths import FastPaths
from curlrun.objectives.base import Objective
from curlrun.objectives.temperature import get_input_temperature
from curlrun.samplers.base import Batch
from curlrun.training.augmentation import augment_images, orient_blocks
from curlrun.training.cuda_graph import CaptureError, CudaGraphStep
from curlrun.training.distributed import SINGLE_PROCESS, ProcessGroup
from curlrun.training.optimizers import (
    build_optimizers,
    build_schedulers,
    flatten_optimizer_state,
    load_optimizer_state,
)

logger = logging.getLogger(__name__)

MIN_COMPILED_ITEM_COUNT = 3_000_000  # over a whole run; compilation takes about half a minute
CUDA_GRAPH_FALLBACK = "each kernel is launched by itself"


class StepMetrics(NamedTuple):
    """Means over the steps since the previous measurement. On CUDA they may arrive a few steps after `step`."""

    step: int
    loss: float
    embedding_variance: float  # the variance of f over a batch, summed over its coordinates


class MetricsBuffer:
    """Accumulates metrics on the device, and copies them to the host without synchronising."""

    def __init__(self, device: torch.device) -> None:
        self.totals = torch.zeros(3, device=device)  # the step count, the loss and the embedding variance
        self._transfers: deque[tuple[int, Tensor, torch.cuda.Event | None]] = deque()

    def add_step(self, loss: Tensor, embedding_variance: Tensor) -> None:
        self.totals += torch.stack([torch.ones_like(loss), loss, embedding_variance])

    def start_transfer(self, step: int) -> None:
        """Start copying the totals to the host, and reset them."""
        host_totals = self.totals.to("cpu", non_blocking=True, copy=True)
        event = torch.cuda.Event() if self.totals.is_cuda else None
        if event:
            event.record()
        self._transfers.append((step, host_totals, event))
        self.totals.zero_()

    def read_pending_loss(self) -> float:
        """Return the sum of the losses since the last transfer. This synchronises with the device."""
        return self.totals.tolist()[1]

    def iter_completed_transfers(self, wait: bool) -> Iterator[StepMetrics]:
        """Yield the metrics of the completed transfers; with `wait`, of all transfers."""
        while self._transfers:
            step, host_totals, event = self._transfers[0]
            if event and not event.query():
                if not wait:
                    return
                event.synchronize()
            self._transfers.popleft()
            step_count, loss, embedding_variance = host_totals.tolist()
            yield StepMetrics(step, loss / step_count, embedding_variance / step_count)


@dataclass(eq=False)
class Trainer:
    """Owns the model, the optimisers and the step counter. `train_encoder` describes the arguments."""

    encoder: Encoder
    objective: Objective
    loader: Loader
    config: TrainConfig
    seed: int = 0
    group: ProcessGroup = SINGLE_PROCESS

    def __post_init__(self) -> None:
        self.step = 0
        self.step_count = int(self.config.steps)
        self.device = self.loader.device
        self.dtype = resolve_training_dtype(self.config.precision, self.device)
        self.fast_paths = FastPaths(selected_paths={"compile": False, "cuda_graph": False})
        self.encoder.to(self.device).choose_kernels(self.device, self.dtype, self.config.fused_rnn, self.fast_paths)
        if self.step_count:
            self.objective.on_train_start(self.encoder)  # a copy of the encoder inherits the selected kernels
        self.model = nn.ModuleDict({"encoder": self.encoder, "objective": self.objective}).to(self.device).train()
        self.optimizers = (
            build_optimizers(self.encoder, self.objective, self.config, self.dtype) if self.step_count else []
        )
        self.schedulers = build_schedulers(self.optimizers, 0, self.step_count, self.config)
        self.metrics = MetricsBuffer(self.device)

        has_images = isinstance(self.loader.inputs, Arrays) and self.loader.inputs.kind == "image"
        self.augmentation = self.config.augment if has_images else None
        is_cuda = self.device.type == "cuda"
        self._generator = torch.cuda.default_generators[self.device.index] if is_cuda else torch.default_generator

        self._encode_batch: Callable[..., Tensor] = encode_batch
        self._fetch_inputs = self.loader.fetch_batch
        self._graph: CudaGraphStep | None = None

    def enable_fast_paths(self, batch: Batch) -> None:
        """Try torch.compile on `batch`, and prepare the CUDA graph, which the first steps then try to capture."""
        if self.device.type == "cuda":
            is_capturable = self._find_capture_obstacle() is None
            setting = self.config.cuda_graph
            if self.fast_paths.try_path("cuda_graph", setting, is_capturable, self._prepare_graph, CUDA_GRAPH_FALLBACK):
                self._fetch_inputs = self.loader.fetch_padded_batch
        elif self.config.cuda_graph is True:
            logger.warning("cuda_graph=true has no effect on a CPU.")
        compile_encoder = partial(self._compile_encoder, batch)
        self.fast_paths.selected_paths["compile"] = self.fast_paths.try_path(
            "compile", self.config.compile, self._is_compilation_beneficial(), compile_encoder, "the step is uncompiled"
        )

    def _is_compilation_beneficial(self) -> bool:
        item_count = self.step_count * self.config.batch_size
        return self.device.type == "cuda" and self.encoder.is_compilable and item_count >= MIN_COMPILED_ITEM_COUNT

    def _find_capture_obstacle(self) -> str | None:
        if not self.encoder.capturable(self.device):
            return "the encoder reads values back from the GPU"
        if not self.objective.capturable(self.device):
            return f"{type(self.objective).__name__}.capturable returns False"
        if self.group.size > 1 and isinstance(self.loader.inputs, Tokens):
            return "ranks whose batches differ in shape would capture at different steps"
        return None

    def _prepare_graph(self) -> None:
        if obstacle := self._find_capture_obstacle():
            raise CurlrunError(obstacle)
        self._graph = CudaGraphStep(self._update_weights)

    def _compile_encoder(self, batch: Batch) -> None:
        """Compile the encoder and verify it with one forward and backward pass, which leaves the model unchanged."""
        # Compiling a module-level function lets the jobs of a sweep, each with its own encoder, reuse the code.
        compiled = torch.compile(encode_batch, dynamic=False if self.augmentation else None)
        inputs = self.loader.gather_inputs(*self.loader.transfer_batch(self.fetch_batch(batch)[1:]))
        saved_buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        try:
            with create_autocast_context(self.device, self.dtype):
                z = compiled(self.encoder.train(), self.objective, self.augmentation, *inputs)
            z.backward(torch.ones_like(z))
        finally:
            self.model.zero_grad()
            for buffer, saved_value in saved_buffers:
                buffer.copy_(saved_value)
        if not z.isfinite().all():
            raise RuntimeError("the compiled encoder gives NaN or infinity")
        self._encode_batch = compiled

    def fetch_batch(self, batch: Batch) -> tuple[Tensor, ...]:
        """Return, on the host, the target of the entire `batch` and the inputs of this rank's blocks."""
        return torch.from_numpy(batch.target), *self._fetch_inputs(self.group.shard_rows(batch.index).ravel())

    def train_step(self, host_batch: tuple[Tensor, ...]) -> None:
        # With a seed for each step, there is no random state to save, and none for a callback to disturb.
        [seed] = np.random.SeedSequence([self.seed, self.step, self.group.rank]).generate_state(1)
        self._generator.manual_seed(int(seed))
        if not self.encoder.training:
            self.encoder.train()
        batch = self.loader.transfer_batch(host_batch)
        if not self._replay_graph(batch):
            self._update_weights(*batch)
        for scheduler in self.schedulers:
            scheduler.step()
        self.step += 1
        self._update_objective()

    @torch.no_grad()
    def _update_objective(self) -> None:
        """Call the objective's hook. It is outside the CUDA graph, which would replay its first `progress` forever."""
        previous_attributes = dict(vars(self.objective))  # `nn.Module` keeps buffers and submodules elsewhere
        self.objective.on_optimizer_step(self.encoder, self.step / self.step_count)
        for name, value in vars(self.objective).items():
            if isinstance(value, int | float | Tensor) and value is not previous_attributes.get(name):
                raise CurlrunError(
                    f"{type(self.objective).__name__}.on_optimizer_step assigns self.{name}, which a checkpoint would "
                    "not store. Keep the value in a tensor that is registered with register_buffer."
                )

    def _replay_graph(self, batch: tuple[Tensor, ...]) -> bool:
        """Run the step through the CUDA graph, if there is one. Return whether the step ran."""
        if self._graph is None:
            return False
        try:
            self._graph(*batch)
        except CaptureError as error:
            self._graph = None
            self.model.zero_grad()  # the capture allocated gradients without computing them
            self.fast_paths.use_fallback("cuda_graph", self.config.cuda_graph, error, CUDA_GRAPH_FALLBACK)
        self.fast_paths.selected_paths["cuda_graph"] = bool(self._graph and self._graph.graphs)
        return self._graph is not None

    def backward(self, target: Tensor, *batch: Tensor) -> None:
        """Compute the loss and its gradient, averaged over the ranks."""
        inputs = self.loader.gather_inputs(*batch)
        if (orientation_count := int(self.config.augment.orientations)) > 1:
            inputs = (orient_blocks(inputs[0], len(target) // self.group.size, orientation_count),)
        with create_autocast_context(self.device, self.dtype):
            z = self._encode_batch(self.encoder, self.objective, self.augmentation, *inputs)
            z = self.group.gather_rows(z.float())
            f = apply_temperature(self.objective.project(z).float(), get_input_temperature(self.objective))
            loss = self.objective(f.view(len(target), -1, f.shape[1]), target)
        loss.backward()
        self.group.average_gradients(self.model.parameters())
        sample = apply_temperature(z.detach()[:256, : self.encoder.dim], self.objective.temperature)
        self.metrics.add_step(loss.detach(), (sample - sample.mean(0)).square().sum(1).mean())

    def _update_weights(self, target: Tensor, *batch: Tensor) -> None:
        self.backward(target, *batch)
        if self.config.clip:
            dense_parameters = [p for p in self.model.parameters() if p.grad is not None and not p.grad.is_sparse]
            nn.utils.clip_grad_norm_(dense_parameters, self.config.clip)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def state_dict(self) -> dict[str, Tensor]:
        states = {"model": self.model.state_dict(), "optimizers": flatten_optimizer_state(self.optimizers)}
        tensors = {f"{owner}.{name}": tensor for owner, state in states.items() for name, tensor in state.items()}
        return tensors | {"step": torch.tensor(self.step), "totals": self.metrics.totals}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        def select_prefixed(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}

        self.model.load_state_dict(select_prefixed("model."))
        load_optimizer_state(self.optimizers, select_prefixed("optimizers."))
        self.metrics.totals.copy_(state["totals"])
        self.step = int(state["step"])
        self.schedulers = build_schedulers(self.optimizers, self.step, self.step_count, self.config)

    def close(self) -> None:
        """Free the optimiser state, for evaluation; and the CUDA graphs, which would block NCCL's shutdown."""
        for optimizer in self.optimizers:
            optimizer.state.clear()
        self._graph = None
        if self.device.type == "cuda":
            torch.cuda.empty_cache()


def encode_batch(encoder: Encoder, objective: Objective, augmentation: AugmentConfig | None, *batch: Tensor) -> Tensor:
    """Augment and encode `batch`. This is the function that torch.compile traces."""
    if augmentation:
        batch = (augment_images(batch[0], augmentation),)
    return objective.encode_inputs(encoder, *objective.view(*batch))
