"""Hashes of the items that an encoder was trained on, by which they are recognised in any other data."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from curlrun.data.duplicates import (
    STORED_SKETCH_DIM,
    compute_content_keys,
    compute_duplicate_ids,
    compute_projected_sketches,
    find_image_copies,
    hash_rows,
    label_connected_components,
    remove_reply_prefixes,
)
from curlrun.data.items import Arrays, Items, Texts

NO_SKETCHES = np.zeros((0, 1 + STORED_SKETCH_DIM), np.float32)


@dataclass(frozen=True, eq=False)
class TrainingItems:
    """A set of items, from which no item can be reconstructed. `first | second` is the union."""

    keys: np.ndarray  # uint64 content hashes
    sketches: np.ndarray  # of images, whose hashes change with resizing and compression

    @classmethod
    def from_items(cls, items: Items, indices: np.ndarray) -> Self:
        """Return the set of the items at `indices`."""
        keys = np.unique(np.concatenate([keys[indices] for keys in _list_content_keys(items)]))
        if isinstance(items, Arrays) and items.kind == "image":
            return cls(keys, compute_projected_sketches(items.array)[indices])
        return cls(keys, NO_SKETCHES)

    def __or__(self, other: Self) -> Self:
        sketches = np.unique(np.concatenate([self.sketches, other.sketches]), axis=0)
        return type(self)(np.union1d(self.keys, other.keys), sketches)


NO_TRAINING_ITEMS = TrainingItems(np.zeros(0, np.uint64), NO_SKETCHES)


def mask_trained_items(training_items: TrainingItems | None, items: Items) -> np.ndarray | None:
    """Return which of `items` are training items or duplicates of one. None means unknown, in and out."""
    if training_items is None:
        return None
    if not (len(training_items.keys) and len(items)):
        return np.zeros(len(items), bool)
    # Older runs stored the hashes of the items exactly as they were read, or of vectors in float64.
    candidate_keys = [*_list_content_keys(items), items.keys]
    if isinstance(items, Arrays) and items.kind == "vector":
        candidate_keys.append(hash_rows(items.array, np.float64))
    is_trained = np.isin(np.stack(candidate_keys), training_items.keys).any(0)
    if isinstance(items, Arrays) and items.kind == "image" and len(training_items.sketches):
        is_trained |= _mask_image_copies(compute_projected_sketches(items.array), training_items.sketches)
    if not is_trained.any():
        return is_trained
    duplicate_ids = compute_duplicate_ids(items)
    return np.isin(duplicate_ids, duplicate_ids[is_trained])


def _list_content_keys(items: Items) -> list[np.ndarray]:
    """Return each item's content hash, and for texts also the hash of the message without a reply prefix."""
    if not isinstance(items, Texts):
        return [compute_content_keys(items)]
    unescaped_texts = items.texts.str.strip_prefix("'")  # a CSV output has an apostrophe before a text such as @name
    return [compute_content_keys(items), compute_content_keys(Texts(remove_reply_prefixes(unescaped_texts)))]


def _mask_image_copies(queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
    """Return which sketches in `queries` are those of a copy of an image in `gallery`."""
    sketches, inverse = np.unique(np.concatenate([queries, gallery]), axis=0, return_inverse=True)
    component_ids = label_connected_components(len(sketches), *find_image_copies(sketches))[inverse]
    return np.isin(component_ids[: len(queries)], component_ids[len(queries) :])
