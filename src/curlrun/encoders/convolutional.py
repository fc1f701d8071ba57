"""Convolutional image encoders. Their input has shape (n, height, width, 3) and values from 0 to 255."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from curlrun.data.items import Arrays
from curlrun.encoders.base import Encoder, EncoderSpec
from curlrun.encoders.winograd import accelerate_convolutions
from curlrun.errors import ParameterError

WHITENING_SAMPLE_VALUE_COUNT = 2**22  # the total size of the images from which patch statistics are estimated
WHITENING_NOISE_FRACTION = 5e-4  # of the pixel variance; components with less variance are damped
VGG16_STAGE_CHANNELS = [(3, 64, 64), (64, 128, 128), (128, 256, 256, 256), (256, 512, 512, 512), (512, 512, 512, 512)]


class ConvolutionalEncoder(Encoder):
    """Convolutional stages, spatial pooling and a linear head. With `layer`, that stage's output is evaluated."""

    kinds = ("image",)
    is_compilable = True
    pools_quadrants = False
    centre: Tensor  # the running mean of the output of stage `layer`

    def __init__(self, stages: list[Any], feature_count: int, dim: int, scale: float, layer: int | None) -> None:
        super().__init__()
        if layer and layer > len(stages):
            raise ParameterError("layer", layer, f"exceeds the {len(stages)} stages of {type(self).__name__}.")
        self.dim = dim
        self.scale = scale
        self.layer = layer
        self.stages = nn.Sequential(*stages).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        accelerate_convolutions(self.stages)
        self.head = nn.Linear(feature_count, dim)
        if layer:
            convolutions = [module for module in stages[layer - 1].modules() if isinstance(module, nn.Conv2d)]
            self.register_buffer("centre", torch.zeros(4 * convolutions[-1].out_channels))

    def forward(self, images: Tensor) -> Tensor:
        x = self.stages[: self.layer](_standardise_images(images))
        if self.layer:
            if self.training:
                self.centre.lerp_(_pool_quadrants(x.detach()).mean(0), 0.1)
            x = self.stages[self.layer :](x)
        pooled = _pool_quadrants(x) if self.pools_quadrants else x.mean((2, 3))
        return self.head(pooled) * self.scale

    def features(self, *batch: Tensor) -> Tensor:
        if self.layer is None:
            return self(*batch)
        # ReLU outputs are non-negative, so their inner products are informative only after centring.
        return F.normalize(_pool_quadrants(self.stages[: self.layer](_standardise_images(batch[0]))) - self.centre)


class VGG16(ConvolutionalEncoder):
    """VGG-16 with BatchNorm (Simonyan and Zisserman 2015)."""

    def __init__(self, dim: PositiveInt, scale: PositiveFloat = 1.0, layer: PositiveInt | None = None) -> None:
        stages: list[Any] = [nn.Sequential(*_build_blocks(channels)) for channels in VGG16_STAGE_CHANNELS]
        for stage in stages:
            stage[-1].insert(2, nn.MaxPool2d(2, ceil_mode=True))  # before the ReLU, with which it commutes
        super().__init__(stages, 512, dim, scale, layer)


class ResNet18(ConvolutionalEncoder):
    """ResNet-18 (He et al. 2016). For images under 64 pixels, the stem omits the fourfold downsampling."""

    def __init__(
        self, shape: list[int], dim: PositiveInt, scale: PositiveFloat = 1.0, layer: PositiveInt | None = None
    ) -> None:
        from torchvision.models import resnet18

        model = resnet18()
        stem = nn.Sequential(model.conv1, model.bn1, model.relu, model.maxpool)
        if max(shape[:2]) < 64:
            [stem] = _build_blocks([3, 64])
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                module.reset_parameters()  # the recipes' learning rates assume torch's smaller default initialisation
        super().__init__([stem, model.layer1, model.layer2, model.layer3, model.layer4], 512, dim, scale, layer)


class SmallConvNet(ConvolutionalEncoder):
    """A network for CPUs. The stride of its first layer reduces any image to about 16 × 16.

    `widths` lists each stage's channel count. With `whiten`, the first layer is frozen and whitens the patches of the
    training images. With `quarters`, the head receives the mean of each image quadrant.
    """

    def __init__(
        self,
        shape: list[int],
        dim: PositiveInt,
        widths: list[PositiveInt],
        scale: PositiveFloat = 1.0,
        layer: PositiveInt | None = None,
        whiten: bool = False,
        quarters: bool = False,
    ) -> None:
        if len(widths) < 2:
            raise ParameterError("widths", widths, "must list at least 2 channel counts.")
        convolution = nn.Conv2d(3, widths[0], *_compute_stem_geometry(shape), bias=whiten).requires_grad_(not whiten)
        stem = nn.Sequential(convolution, nn.Identity() if whiten else nn.BatchNorm2d(widths[0]), nn.ReLU(inplace=True))
        blocks = _build_blocks(widths)
        for block in blocks[:2]:
            block.insert(1, nn.MaxPool2d(2, ceil_mode=True))  # BatchNorm and the ReLU then process 4× fewer values
        super().__init__([stem, *blocks], widths[-1] * (4 if quarters else 1), dim, scale, layer)
        self.pools_quadrants = quarters

    @classmethod
    def adapt(cls, items: Arrays, train: np.ndarray, **settings: Any) -> EncoderSpec:  # type: ignore[override]
        arguments, weights = super().adapt(items, train, **settings)
        if settings.get("whiten") and settings["widths"]:
            image_count = 1 + WHITENING_SAMPLE_VALUE_COUNT // math.prod(items.shape)
            sample_indices = np.sort(np.random.default_rng(0).permutation(train)[:image_count])
            images = _standardise_images(items.fetch_batch(sample_indices)[0])
            geometry = _compute_stem_geometry(arguments["shape"])
            filters, bias = compute_whitening_filters(images, settings["widths"][0], *geometry)
            weights = {"stages.0.0.weight": filters, "stages.0.0.bias": bias}
        return EncoderSpec(arguments, weights)


def compute_whitening_filters(
    images: Tensor, filter_count: int, kernel_size: int, stride: int, padding: int
) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of a convolution onto the patches' principal components, scaled to variance 1.

    Adjacent pixels are strongly correlated, so a network without whitening learns fine detail slowly. Each component
    appears with both signs, so a following ReLU discards no information.
    """
    patches = F.unfold(F.pad(images, (padding,) * 4, "replicate"), kernel_size, stride=stride).mT.flatten(0, 1)
    mean = patches.mean(0)
    patches = patches - mean
    _, singular_values, axes = torch.svd_lowrank(patches, min(filter_count + 8, *patches.shape))
    variances = singular_values.square() / len(patches)
    noise_variance = WHITENING_NOISE_FRACTION * patches.square().mean() + 1e-12
    components = (axes * variances.sqrt() / (variances + noise_variance)).T
    signed_components = torch.stack([components, -components], 1).flatten(0, 1)
    filters = signed_components[torch.arange(filter_count) % len(signed_components)]
    return filters.view(filter_count, -1, kernel_size, kernel_size), -filters @ mean


def _compute_stem_geometry(shape: list[int]) -> tuple[int, int, int]:
    """Return the kernel size, stride and padding of the first layer of `SmallConvNet`."""
    stride = max(1, min(shape[:2]) // 16)
    padding = math.ceil(stride / 2)
    return stride + 2 * padding, stride, padding


def _build_blocks(channel_counts: list[int] | tuple[int, ...]) -> list[nn.Sequential]:
    """Build a convolution, BatchNorm and ReLU for each consecutive pair of `channel_counts`."""
    return [
        nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),  # BatchNorm would cancel a bias
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
        )
        for in_channels, out_channels in pairwise(channel_counts)
    ]


def _pool_quadrants(x: Tensor) -> Tensor:
    """Concatenate the channel means of the four quadrants, which preserves the coarse position of features."""
    rows, columns = ((slice((size + 1) // 2), slice(size // 2, None)) for size in x.shape[2:])
    return torch.cat([x[:, :, row, column].float().mean((2, 3)) for row in rows for column in columns], 1)


def _standardise_images(images: Tensor) -> Tensor:
    """Return standardised pixels with shape (n, 3, height, width), in channels-last memory format."""
    return ((images.float() - 122) / 68).permute(0, 3, 1, 2)
