"""Large float32 matrix products on a CPU.

torch dispatches them to MKL. On AMD processors, MKL does not use AVX-512, and with AVX2 it loses a third of its speed
unless the result's rows fill whole registers. oneDNN, which torch also bundles, has neither limitation. The public
route to oneDNN, `Tensor.to_mkldnn`, copies both operands and the result, so this module calls a private operator, and
falls back to `F.linear` if that operator fails a probe.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CPU_CAPABILITY = torch.backends.cpu.get_cpu_capability()
COLUMN_MULTIPLE = 8  # the number of float32 values in an AVX2 register
MIN_ONEDNN_MULTIPLICATION_COUNT = 2**20  # oneDNN compiles a kernel for each shape, which small products do not amortise


def compute_inner_products(x: Tensor, rows: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ rows.T + bias`."""
    is_supported = is_eager_float32(x) and rows.dtype == x.dtype and not _needs_gradient(x, rows, bias)
    if is_supported and _is_onednn_faster(x, rows) and _probe_onednn():
        return _multiply_with_onednn(x, rows, bias)
    return F.linear(x, rows, bias)


def is_eager_float32(x: Tensor) -> bool:
    """Return whether an operation on `x` runs at once, in float32 on a CPU: without autocast, tracing or compiling."""
    is_transformed = torch.is_autocast_enabled("cpu") or torch.jit.is_tracing() or torch.compiler.is_compiling()
    return x.is_cpu and x.dtype == torch.float32 and not is_transformed


class OneDnnLinear(nn.Linear):
    """`nn.Linear`, computed by oneDNN where that is faster."""

    def forward(self, x: Tensor) -> Tensor:
        return compute_inner_products(x, self.weight, self.bias)


def accelerate_linear_layers(model: nn.Module) -> None:
    """Convert each `nn.Linear` of `model` to `OneDnnLinear` in place, with the same parameters."""
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = OneDnnLinear


def _is_onednn_faster(x: Tensor, rows: Tensor) -> bool:
    if x.numel() * len(rows) < MIN_ONEDNN_MULTIPLICATION_COUNT:
        return False
    return CPU_CAPABILITY == "AVX512" or (CPU_CAPABILITY == "AVX2" and len(rows) % COLUMN_MULTIPLE > 0)


def _multiply_with_onednn(x: Tensor, rows: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), rows.contiguous(), bias, "none", [], "")


@cache
def _probe_onednn() -> bool:
    """Return whether the private operator exists and agrees with `F.linear`."""
    x = torch.arange(6, dtype=torch.float32, device="cpu").view(2, 3)
    try:
        return torch.equal(_multiply_with_onednn(x, x + 1, x[0, :2]), F.linear(x, x + 1, x[0, :2]))
    except AttributeError, RuntimeError, TypeError:
        return False


def _needs_gradient(*tensors: Tensor | None) -> bool:
    """Return whether autograd records the product, which the private operator does not support."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
