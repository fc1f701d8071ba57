"""3 × 3 convolutions of small feature maps on a CPU, by Winograd's minimal filtering (Lavin and Gray 2016).

A tile of 4 × 4 outputs needs 36 multiplications for each pair of channels, where a direct convolution needs 144.
Every step is a matrix product, so autograd derives a backward pass with the same saving.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curlrun.matmul import is_eager_float32

# Beyond these limits, the transforms cost more than they save.
MAX_SIDE = 8
MIN_CHANNEL_COUNT = 128
MIN_BATCH_SIZE = 64

MAX_TILE_SIDE = 4
INTERPOLATION_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0, 2.0)  # with these, the relative rounding error is about 3e-6


class Transforms(NamedTuple):
    """Each evaluates or interpolates a polynomial along one axis of an image."""

    input: Tensor  # (point_count, tile_count, side)
    filter: Tensor  # (point_count, 3)
    output: Tensor  # (point_count, tile_count, side)


class WinogradConv2d(nn.Conv2d):
    """A 3 × 3 convolution with padding 1 and no bias, computed by `convolve_by_winograd` where that is faster."""

    def forward(self, x: Tensor) -> Tensor:
        if is_eager_float32(x) and max(x.shape[2:]) <= MAX_SIDE and len(x) >= MIN_BATCH_SIZE:
            return convolve_by_winograd(x, self.weight)
        return super().forward(x)


def accelerate_convolutions(model: nn.Module) -> None:
    """Convert each suitable `nn.Conv2d` of `model` to `WinogradConv2d` in place, with the same parameters."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and _is_suitable(layer):
            layer.__class__ = WinogradConv2d


def _is_suitable(layer: nn.Conv2d) -> bool:
    preserves_size = layer.kernel_size == (3, 3) and layer.stride == layer.padding == layer.dilation == (1, 1)
    is_plain = layer.bias is None and layer.groups == 1 and layer.padding_mode == "zeros"
    return preserves_size and is_plain and layer.in_channels >= MIN_CHANNEL_COUNT


def convolve_by_winograd(x: Tensor, weight: Tensor) -> Tensor:
    """Return `F.conv2d(x, weight, padding=1)`, in channels-last memory format."""
    batch_size, channel_count, height, width = x.shape
    rows = _build_transforms(height)
    columns = _build_transforms(width)
    input_matrix = _combine_axes(rows.input, columns.input).to(x)
    filter_matrix = torch.kron(rows.filter, columns.filter).to(x)
    output_matrix = _combine_axes(rows.output, columns.output).to(x)
    point_count = len(filter_matrix)

    tiles = input_matrix @ x.permute(2, 3, 0, 1).reshape(height * width, -1)
    filters = filter_matrix @ weight.permute(2, 3, 1, 0).reshape(9, -1)
    products = tiles.view(point_count, -1, channel_count) @ filters.view(point_count, channel_count, -1)
    outputs = output_matrix.T @ products.view(len(tiles), -1)
    return outputs.view(height, width, batch_size, -1).permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def _build_transforms(side: int) -> Transforms:
    """Return the transforms for an axis of `side` pixels. They include the zero padding and the split into tiles."""
    tile_side = min(side, MAX_TILE_SIDE)
    powers = torch.linalg.vander(torch.tensor(INTERPOLATION_POINTS[: tile_side + 2], dtype=torch.float64))
    pixels = F.pad(torch.eye(side, dtype=torch.float64), (0, -side % tile_side))
    input_tiles = F.pad(pixels, (1, 1)).unfold(1, tile_side + 2, tile_side)
    output_tiles = pixels.unfold(1, tile_side, tile_side)
    return Transforms(
        input=(input_tiles @ powers.inverse()).permute(2, 1, 0),
        filter=powers[:, :3].contiguous(),
        output=(output_tiles @ powers[:, :tile_side].T).permute(2, 1, 0),
    )


def _combine_axes(rows: Tensor, columns: Tensor) -> Tensor:
    """Return the transform of both axes, with shape (point_count × tile_count, height × width)."""
    return torch.einsum("iah,jbw->ijabhw", rows, columns).flatten(0, 3).flatten(1)
