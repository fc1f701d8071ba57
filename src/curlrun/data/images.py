"""Decodes images of any size and mode to the RGB arrays that encoders take, for training and inference alike.

This module does not import torch, so that worker processes start quickly.
"""

import io
import itertools
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from curlrun.data.pixels import ImageResize, SixteenBitScaling, convert_to_pixels, seek_visible_frame
from curlrun.errors import CurlrunError, import_optional_dependency
from curlrun.limits import Limit, check_limit

PILLOW_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")
IMAGE_SUFFIXES = (*PILLOW_SUFFIXES, ".heic", ".heif", ".hif")
HEIF_SIGNATURES = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")  # from the file's fifth byte
URL_PATTERN = re.compile(r"(?i)((?:https?|ftp|s3|gs)://[^\s?#]+)\S*")  # the group omits the query
IMAGES_PER_TASK = 64
PENDING_TASKS_PER_WORKER = 16
MIN_MULTIPROCESS_FILE_COUNT = 2000  # threads contend for the GIL on small files
MAX_LISTED_ERROR_COUNT = 200


class UnreadableImagesError(CurlrunError):
    """Some images cannot be decoded. `messages` has the cause for the index of each."""

    messages: dict[int, str]


def has_image_suffix(name: str) -> bool:
    """Return whether a path, or a URL without its query, ends in one of `IMAGE_SUFFIXES`."""
    url = URL_PATTERN.fullmatch(name)
    return (url[1] if url else name).lower().endswith(IMAGE_SUFFIXES)


def decode_images(
    images: Sequence[Any],
    height: int,
    width: int,
    sixteen_bit_scaling: SixteenBitScaling = "adaptive",
    resize: ImageResize | None = None,
) -> Iterator[np.ndarray]:
    """Yield uint8 batches of `images` in order, decoded on all cores. One error lists every unreadable image."""
    import joblib

    starts = range(0, len(images), IMAGES_PER_TASK)
    worker_count = max(1, min(joblib.cpu_count(), len(starts)))
    use_processes = len(images) >= MIN_MULTIPROCESS_FILE_COUNT and isinstance(images[0], str)
    create_task = joblib.delayed(_decode_batch)
    tasks = (create_task(images[i : i + IMAGES_PER_TASK], height, width, sixteen_bit_scaling, resize) for i in starts)
    errors: dict[int, str] = {}
    image_count = 0
    with joblib.Parallel(worker_count, prefer="processes" if use_processes else "threads") as parallel:
        for pending_tasks in itertools.batched(tasks, PENDING_TASKS_PER_WORKER * worker_count):
            for pixels, batch_errors in parallel(pending_tasks):
                errors |= {image_count + index: message for index, message in batch_errors.items()}
                image_count += len(pixels)
                if not errors:
                    yield pixels
    if errors:
        error = UnreadableImagesError(format_image_errors(errors.values()))
        error.messages = errors
        raise error


def format_image_errors(messages: Iterable[str], max_count: int = MAX_LISTED_ERROR_COUNT) -> str:
    """List at most `max_count` of the distinct `messages`, one on each line."""
    distinct_messages = list(dict.fromkeys(messages))
    lines = distinct_messages[:max_count]
    if len(distinct_messages) > max_count:
        lines.append(f"and {len(distinct_messages) - max_count:,} more.")
    if len(distinct_messages) > 1:
        lines.insert(0, f"{len(distinct_messages):,} images cannot be read:")
    return "\n  ".join(lines)


def _decode_batch(
    images: Sequence[Any],
    height: int,
    width: int,
    sixteen_bit_scaling: SixteenBitScaling,
    resize: ImageResize | None = None,
) -> tuple[np.ndarray, dict[int, str]]:
    """Return the pixels of `images`, and an error message for each unreadable one."""
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # check_limit replaces it
    pixels = np.zeros((len(images), height, width, 3), np.uint8)
    errors = {}
    for index, image in enumerate(images):
        try:
            pixels[index] = decode_image(image, height, width, sixteen_bit_scaling, resize)
        except CurlrunError as error:
            errors[index] = str(error)
    return pixels, errors


def decode_image(
    image: Any,
    height: int,
    width: int,
    sixteen_bit_scaling: SixteenBitScaling = "adaptive",
    resize: ImageResize | None = None,
) -> np.ndarray:
    """Return `convert_to_pixels` of a path, the bytes of an image file, a PIL image or a uint8 array."""
    if isinstance(image, str | os.PathLike | bytes):
        if isinstance(image, str) and URL_PATTERN.fullmatch(image):
            raise CurlrunError(f"{image} is a URL: download the image, and give its path.")
        check_pixel_count = partial(check_limit, Limit.IMAGE_PIXELS)
        try:
            with _open_image(image) as opened_image:
                check_pixel_count(opened_image.width * opened_image.height)
                seek_visible_frame(opened_image, sixteen_bit_scaling, check_pixel_count)
                return decode_image(opened_image, height, width, sixteen_bit_scaling, resize)
        except (OSError, EOFError, RuntimeError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            name = f"A value of {len(image):,} bytes" if isinstance(image, bytes) else image
            raise CurlrunError(f"{name} cannot be read as an image: {error}") from error
    if not isinstance(image, Image.Image):
        image = _convert_array(np.asarray(image))
    return convert_to_pixels(image, height, width, sixteen_bit_scaling, resize)


def _open_image(image: str | os.PathLike[str] | bytes) -> Image.Image:
    """Open an image file. The optional HEIF decoder is imported only for a file that needs it."""
    try:
        return Image.open(io.BytesIO(image) if isinstance(image, bytes) else image)
    except UnidentifiedImageError:
        with io.BytesIO(image) if isinstance(image, bytes) else Path(image).open("rb") as file:
            if file.read(12)[4:] not in HEIF_SIGNATURES:
                raise
    import_optional_dependency("pillow_heif", "heic").register_heif_opener()
    return Image.open(io.BytesIO(image) if isinstance(image, bytes) else image)


def _convert_array(array: np.ndarray) -> Image.Image:
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if array.dtype != np.uint8 or not array.size or not (array.ndim == 2 or array.shape[2:] in ((3,), (4,))):
        raise CurlrunError(
            "An image must be a path, a PIL image, or a uint8 array of (height, width) or (height, width, 3 or 4); "
            f"got {array.dtype} of shape {array.shape}."
        )
    return Image.fromarray(array)
