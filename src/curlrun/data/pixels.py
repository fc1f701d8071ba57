"""Converts an opened image to RGB pixels. An exported classifier has a copy, so it imports only Pillow and numpy."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageOps, ImageSequence

# How pixels become 8-bit RGB. It is stored with each encoder, and the migration sets the last two values.
# "adaptive": as "bit_depth", except for light, negative or multi-page content that would then be invisible.
# "bit_depth": white is the maximum of the smallest bit depth that holds the image. Transparent pixels are white.
# "full_range": as "bit_depth", but white is 65535 in a 16-bit image.
type SixteenBitScaling = Literal["adaptive", "bit_depth", "full_range"]

MIN_VISIBLE_CONTRAST = 16  # of 255
BIT_DEPTH_MAXIMA = (1, 255, 1023, 4095, 16383, 65535)  # cameras and microscopes store 8 to 16 bits in a 16-bit file


class ImageResize(NamedTuple):
    """An image is resized to `height` and `width`, and then centre-cropped to the model's input size."""

    height: int
    width: int
    keeps_aspect_ratio: bool  # if so, one axis may exceed its size
    interpolation: int  # a value of `Image.Resampling`
    offset_rounding: Literal["down", "even"]  # of an odd margin's half: transformers rounds down, timm to even

    def resize_image(self, image: Image.Image, crop_height: int, crop_width: int) -> Image.Image:
        """Resample only the cropped region, so that an extreme aspect ratio needs no more memory."""
        height = self.height
        width = self.width
        if self.keeps_aspect_ratio:
            height = max(self.height, self.width * image.height // image.width)
            width = max(self.width, self.height * image.width // image.height)
        top = self.compute_offset(height, crop_height)
        left = self.compute_offset(width, crop_width)
        box = (
            left * image.width / width,
            top * image.height / height,
            (left + crop_width) * image.width / width,
            (top + crop_height) * image.height / height,
        )
        return image.resize((crop_width, crop_height), self.interpolation, box)

    def compute_offset(self, length: int, crop_length: int) -> int:
        margin = length - crop_length
        return round(margin / 2) if self.offset_rounding == "even" else margin // 2


def convert_to_pixels(
    image: Image.Image, height: int, width: int, sixteen_bit_scaling: SixteenBitScaling, resize: ImageResize | None
) -> np.ndarray:
    """Apply the EXIF orientation, convert to RGB, centre-crop and resize to (height, width, 3).

    Without `resize`, the crop is the largest central region.
    """
    image = _convert_to_rgb(ImageOps.exif_transpose(image) if image.getexif() else image, sixteen_bit_scaling)
    if resize:
        image = resize.resize_image(image, height, width)
    elif image.size != (width, height):
        scale = min(image.width / width, image.height / height)
        left = max(0, image.width - scale * width) / 2
        top = max(0, image.height - scale * height) / 2
        box = (left, top, image.width - left, image.height - top)
        image = image.resize((width, height), Image.Resampling.BICUBIC, box, reducing_gap=2)
    return np.asarray(image)


def seek_visible_frame(
    image: Image.Image, sixteen_bit_scaling: SixteenBitScaling, check_pixel_count: Callable[[int], None] | None = None
) -> None:
    """Select the first page or frame that has more than one colour, or else the first."""
    has_frames = image.format in ("TIFF", "GIF") and getattr(image, "is_animated", False)
    if sixteen_bit_scaling != "adaptive" or not has_frames:
        return
    for frame in ImageSequence.Iterator(image):
        if check_pixel_count:
            check_pixel_count(frame.width * frame.height)
        pixels = np.asarray(frame)
        if (pixels != pixels[0, 0]).any():
            return
    image.seek(0)


def _convert_to_rgb(image: Image.Image, sixteen_bit_scaling: SixteenBitScaling) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's conversion clips these modes at 255
        image = Image.fromarray(_scale_to_uint8(image, sixteen_bit_scaling))
    if image.has_transparency_data:  # the colour values of transparent pixels are arbitrary
        foreground = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), foreground)
        if sixteen_bit_scaling == "adaptive" and _is_light_shape(foreground, image):
            image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), foreground)
    return image if image.mode == "RGB" else image.convert("RGB")


def _is_light_shape(foreground: Image.Image, image_on_white: Image.Image) -> bool:
    """Return whether the alpha channel has a shape that is invisible on white."""
    alpha = np.asarray(foreground.getchannel("A"))
    return bool(np.ptp(alpha) > 0 and np.asarray(image_on_white).min() > 255 - MIN_VISIBLE_CONTRAST)


def _scale_to_uint8(image: Image.Image, sixteen_bit_scaling: SixteenBitScaling) -> np.ndarray:
    values = np.asarray(image, np.float32)
    is_adaptive = sixteen_bit_scaling == "adaptive"
    if is_adaptive and (finite_values := values[np.isfinite(values)]).size:
        lowest = float(finite_values.min())
        values = np.nan_to_num(values, nan=min(lowest, 0), posinf=finite_values.max(), neginf=lowest)
    values = np.nan_to_num(values)
    max_value = float(values.max())
    white_level = next((maximum for maximum in BIT_DEPTH_MAXIMA if max_value <= maximum), max_value)
    if sixteen_bit_scaling == "full_range" and (image.mode.startswith("I;16") or 255 < max_value <= 65535):
        white_level = 65535
    pixels = (values * (255 / white_level)).clip(0, 255).round()
    if is_adaptive and max_value > values.min() and (np.ptp(pixels) == 0 or np.median(values) < 0):
        return np.interp(values, [float(values.min()), max_value], [0, 255]).round().astype(np.uint8)
    return pixels.astype(np.uint8)
