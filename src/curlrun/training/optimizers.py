"""The optimisers, their assignment to parameters, and the learning rate schedule."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from curlrun.config.schema import TrainConfig
from curlrun.errors import CurlrunError, Hint
from curlrun.matmul import is_eager_float32
from curlrun.objectives.base import Objective

NEWTON_SCHULZ_ITERATION_COUNT = 5
NEWTON_SCHULZ_LINEAR_COEFFICIENT = 3.4445
MIN_GRAM_ROW_COUNT = 128  # a smaller matrix takes a negligible time


class Muon(Optimizer):
    """Nesterov momentum, with each update orthogonalised (Jordan et al. 2024).

    `torch.optim.Muon` rejects convolution weights, and always computes in bfloat16, which many CPUs only emulate.
    """

    def __init__(self, weights: list[Tensor], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay, "dtype": dtype})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        [group] = self.param_groups
        lr = torch.as_tensor(group["lr"])
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            if "momentum" not in self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
            momentum = self.state[weight]["momentum"].lerp_(weight.grad, 0.1)
            direction = weight.grad.lerp(momentum, 0.9).movedim(1, -1)  # contiguous, if the weight is channels-last
            update = orthogonalise_matrix(direction.flatten(1).to(group["dtype"])).reshape(direction.shape)
            weight.mul_(1 - lr * group["weight_decay"]).addcmul_(update.movedim(-1, 1), lr, value=-1)


def orthogonalise_matrix(matrix: Tensor) -> Tensor:
    """Apply Newton-Schulz iterations, which bring every singular value near 1."""
    row_count, column_count = matrix.shape
    if row_count > column_count:
        return orthogonalise_matrix(matrix.T).T * math.sqrt(row_count / column_count)
    x = matrix / matrix.norm().clamp(min=1e-7)
    if is_eager_float32(x) and row_count >= MIN_GRAM_ROW_COUNT and column_count > 2 * row_count:
        return _iterate_on_gram_matrix(x @ x.T) @ x
    for _ in range(NEWTON_SCHULZ_ITERATION_COUNT):
        x = torch.addmm(x, _evaluate_polynomial(x @ x.T), x, beta=NEWTON_SCHULZ_LINEAR_COEFFICIENT)
    return x


def _iterate_on_gram_matrix(gram: Tensor) -> Tensor:
    """Return the product of all iterations' square factors. It is cheaper for a wide matrix, but needs float32."""
    identity = torch.eye(len(gram)).to(gram)
    product = identity
    for _ in range(NEWTON_SCHULZ_ITERATION_COUNT):
        factor = _evaluate_polynomial(gram) + NEWTON_SCHULZ_LINEAR_COEFFICIENT * identity
        gram = factor @ gram @ factor
        product = factor @ product
    return product


def _evaluate_polynomial(gram: Tensor) -> Tensor:
    """Return the coefficient of x in the cubic and quintic terms of an iteration, where `gram` is x @ x.T."""
    return torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)


def build_optimizers(
    encoder: nn.Module, objective: Objective, config: TrainConfig, dtype: torch.dtype
) -> list[Optimizer]:
    """Return SGD or AdamW; with `optimizer="muon"`, also Muon for the hidden convolutional and recurrent weights."""
    model = nn.ModuleList([encoder, objective])
    if not any(weight.requires_grad for weight in model.parameters()):
        raise CurlrunError(f"{type(encoder).__name__} has no trainable parameter.", Hint("Set {}.", "steps", 0))
    device = next(model.parameters()).device
    embedding_lr = config.embedding_lr or config.lr
    custom_optimizer = objective.optimizer(encoder, embedding_lr)
    custom_weights = set(custom_optimizer.param_groups[0]["params"] if custom_optimizer else [])
    weights = [weight for weight in model.parameters() if weight.requires_grad and weight not in custom_weights]
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    linear = [layer.weight for layer in encoder.modules() if isinstance(layer, nn.Linear) and config.muon_linear]
    matrices = {*_list_hidden_matrices(model), *linear} if config.optimizer == "muon" else set()

    adamw = partial(AdamW, fused=True, capturable=device.type == "cuda")
    default = partial(SGD, momentum=0.9, nesterov=True, fused=True) if config.optimizer == "sgd" else adamw
    assignments: list[tuple[Callable[..., Optimizer], list[nn.Parameter], float]] = [
        (default, [weight for weight in weights if weight not in tables and weight not in matrices], config.lr),
        (default, [weight for weight in weights if weight in tables], embedding_lr),
        (partial(Muon, dtype=dtype), [weight for weight in weights if weight in matrices], config.matrix_lr),
    ]
    optimizers = [create(group, lr, weight_decay=config.weight_decay) for create, group, lr in assignments if group]
    optimizers += [custom_optimizer] if custom_optimizer else []
    for optimizer in optimizers:
        [group] = optimizer.param_groups
        # A CUDA graph reads the learning rate from a tensor.
        group.update(initial_lr=group["lr"], lr=torch.tensor(group["lr"], device=device))
    return optimizers


def _list_hidden_matrices(model: nn.Module) -> list[nn.Parameter]:
    layers = [layer for layer in model.modules() if isinstance(layer, nn.RNNBase | nn.Conv2d)]
    hidden_layers = [layer for layer in layers if isinstance(layer, nn.RNNBase) or layer.in_channels > 3]
    return [weight for layer in hidden_layers for weight in layer.parameters() if weight.ndim > 1]


def compute_lr_factor(step: int, step_count: int, warmup: float, cooldown: float | None = None) -> float:
    """Return the minimum of a linear warm-up and a decay, which is linear with `cooldown` and otherwise a cosine."""
    progress = step / max(step_count, 1)
    decay = min(1, (1 - progress) / cooldown) if cooldown else (1 + math.cos(math.pi * progress)) / 2
    return min((step + 1) / max(warmup * step_count, 1), decay)


def build_schedulers(optimizers: list[Optimizer], step: int, step_count: int, config: TrainConfig) -> list[LambdaLR]:
    """Return a scheduler for each optimiser, in its state after `step` of `step_count` steps."""
    first_step = max(config.extended_from, default=0)  # an extension has its own warm-up and decay

    def compute_factor(index: int) -> float:
        return compute_lr_factor(max(index - first_step, 0), step_count - first_step, config.warmup, config.cooldown)

    return [LambdaLR(optimizer, compute_factor, step - 1) for optimizer in optimizers]


def flatten_optimizer_state(optimizers: list[Optimizer]) -> dict[str, Tensor]:
    """Return every state tensor, under the key that checkpoints store."""
    return {
        f"{optimizer_index}.{weight_index}.{name}": value
        for optimizer_index, optimizer in enumerate(optimizers)
        for weight_index, state in optimizer.state_dict()["state"].items()
        for name, value in state.items()
    }


def load_optimizer_state(optimizers: list[Optimizer], state: dict[str, Tensor]) -> None:
    """Invert `flatten_optimizer_state`."""
    for key, value in state.items():
        optimizer_index, weight_index, name = key.split(".")
        optimizer = optimizers[int(optimizer_index)]
        weight = optimizer.param_groups[0]["params"][int(weight_index)]
        # Fused updates require a weight and its state to have the same memory format, such as channels-last.
        restored = torch.empty_like(weight).copy_(value) if value.shape == weight.shape else value.to(weight.device)
        optimizer.state[weight][name] = restored
