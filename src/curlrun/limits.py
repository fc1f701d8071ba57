"""The sizes above which input is rejected, before long work starts. docs/large-runs.md lists them."""

from enum import StrEnum

from curlrun.errors import CurlrunError


class Limit(StrEnum):
    """A limited quantity. Its value is the unit that the error message prints."""

    ITEMS = "items"
    CLASSES = "classes"
    IMAGE_PIXELS = "pixels in one image"
    TABLE_BYTES = "bytes in one table"
    ARCHIVE_BYTES = "bytes unpacked from an archive"
    GUARANTEE_WAYS = "ways of a few-shot guarantee"
    FEW_SHOT_ITEMS = "labelled items of a few-shot classifier"
    FEW_SHOT_IMAGES = "labelled images of a few-shot classifier"
    FEW_SHOT_CLASSES = "classes of a few-shot classifier"
    TAG_CELLS = "cells (rows times tags) of a multi-label classifier"
    SUGGESTED_ITEMS = "items suggested at once"
    SUGGESTION_POOL_ITEMS = "items in the pool of a suggestion"
    BATCH_BLOCKS = "blocks in one batch"
    PAIRWISE_BATCH_ITEMS = "items in one batch of a pairwise loss"
    BLOCK_TABLE_ITEMS = "items in the table of blocks"


LIMITS = {
    Limit.ITEMS: 100_000_000,
    Limit.CLASSES: 1_000_000,
    Limit.IMAGE_PIXELS: 170_000_000,
    Limit.TABLE_BYTES: 16 * 2**30,
    Limit.ARCHIVE_BYTES: 20 * 2**30,
    Limit.GUARANTEE_WAYS: 1000,
    Limit.FEW_SHOT_ITEMS: 200_000,
    Limit.FEW_SHOT_IMAGES: 30_000,
    Limit.FEW_SHOT_CLASSES: 5000,
    Limit.TAG_CELLS: 20_000_000,
    Limit.SUGGESTED_ITEMS: 1000,
    Limit.SUGGESTION_POOL_ITEMS: 100_000,
    Limit.BATCH_BLOCKS: 32_768,
    Limit.PAIRWISE_BATCH_ITEMS: 32_768,
    Limit.BLOCK_TABLE_ITEMS: 1_000_000_000,
}


def check_limit(limit: Limit, count: int) -> None:
    """Raise `CurlrunError` if `count` exceeds `LIMITS[limit]`."""
    if count > LIMITS[limit]:
        raise CurlrunError(f"{count:,} {limit} is past curlrun's limit of {LIMITS[limit]:,}.")
