"""Describes the preprocessing of an image model's library as data, which is stored with the encoder."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from curlrun.data.pixels import ImageResize

type Transform = Callable[[Image.Image], Tensor]  # returns a model's input, of shape (3, height, width)

DEFAULT_CROP_FRACTION = 224 / 256  # some processors, such as LeViT's, apply it without a setting


def create_probe_image() -> Image.Image:
    """Return a textured, non-square image, on which a different crop or channel order changes most pixels."""
    pixels = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
    return Image.fromarray(pixels).resize((500, 375), Image.Resampling.BICUBIC)


def measure_normalisation(transform: Transform) -> dict[str, list[Any]]:
    """Return the `channel_order`, `mean` and `std` with which `transform` maps pixel values in [0, 1].

    Measuring uniform images covers every combination of a processor's rescaling and normalisation settings.
    """
    images = [Image.new("RGB", (256, 256), colour) for colour in ("#000", "#f00", "#0f0", "#00f")]
    outputs = torch.stack([transform(image).flatten(1).median(1).values for image in images]).double()
    black_output = outputs[0]
    slopes, channel_order = (outputs[1:] - black_output).max(0)
    mean = -black_output / slopes
    return {"channel_order": channel_order.tolist(), "mean": mean.tolist(), "std": (1 / slopes).tolist()}


def list_resize_candidates(processor: Any, height: int, width: int) -> list[ImageResize]:
    """List the meanings that processors of transformers give to their settings, for a model's input size."""
    size = processor.size
    crop_fraction = getattr(processor, "crop_pct", None) or DEFAULT_CROP_FRACTION
    sizes = [
        (size.get("height") or size.get("shortest_edge") or 0, size.get("width") or size.get("shortest_edge") or 0),
        (int(height / crop_fraction), int(width / crop_fraction)),
        (height, width),
    ]
    interpolation = int(Image.Resampling.BILINEAR if processor.resample is None else processor.resample)
    return [
        ImageResize(resized_height, resized_width, keeps_aspect_ratio, interpolation, "down")
        for resized_height, resized_width in sizes
        if resized_height >= height and resized_width >= width
        for keeps_aspect_ratio in (True, False)
    ]


def select_resize(candidates: list[ImageResize], transform: Transform, normalisation: dict[str, Any]) -> ImageResize:
    """Return the candidate whose result correlates best with that of `transform`."""
    image = create_probe_image()
    expected = transform(image)[0].numpy()

    def compute_correlation(resize: ImageResize) -> float:
        actual = np.asarray(resize.resize_image(image, *expected.shape))[..., normalisation["channel_order"][0]]
        return np.corrcoef(actual.ravel(), expected.ravel())[0, 1]

    return max(candidates, key=compute_correlation)


def describe_timm_resize(data_config: dict[str, Any]) -> ImageResize:
    """Return the resize of timm's evaluation transform for `data_config`."""
    height, width = (int(length / data_config["crop_pct"]) for length in data_config["input_size"][1:])
    interpolation = Image.Resampling[data_config["interpolation"].upper()]
    return ImageResize(height, width, data_config["crop_mode"] != "squash", int(interpolation), "even")
