"""The training examples: labelled items and the groups that they form, class names and unlabelled items."""

import difflib
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from curlrun.data.duplicates import compute_content_keys, compute_duplicate_ids, merge_group_ids
from curlrun.data.items import Arrays, Items, Texts
from curlrun.data.training_items import TrainingItems, mask_trained_items
from curlrun.errors import CurlrunError, Hint
from curlrun.few_shot.class_names import NAME_TEMPLATES, Names, get_name_texts, list_name_sentences

MAX_LISTED_CLASS_COUNT = 5  # in a warning


class TrainingRows(NamedTuple):
    """The items that one encoder or head is fitted to. Each field has one entry for each item."""

    indices: np.ndarray
    class_indices: np.ndarray
    duplicate_ids: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class Examples:
    """All the items of a fit: the labelled items, then the class names, then the unlabelled items."""

    items: Items
    class_indices: np.ndarray  # for each item; −1 if it is unlabelled
    labelled_indices: np.ndarray
    name_indices: np.ndarray  # of shape (named_class_count, template_count)
    unlabelled_indices: np.ndarray  # without those that repeat another item
    classes: np.ndarray
    are_training_items_known: bool  # of the encoder
    # For each labelled item:
    is_trained: np.ndarray  # whether the encoder was, or may have been, trained on it
    sample_weights: np.ndarray  # positive, with a mean of 1
    duplicate_ids: np.ndarray
    group_ids: np.ndarray  # equal for duplicates, and within the user's groups

    @cached_property
    def item_weights(self) -> np.ndarray:
        """For each labelled item. Those of a set of duplicates sum to 1."""
        return 1 / np.bincount(self.duplicate_ids)[self.duplicate_ids]

    @property
    def class_count(self) -> int:
        return len(self.classes)

    @cached_property
    def class_sizes(self) -> np.ndarray:
        """The number of distinct labelled items of each class."""
        return np.bincount(self.class_indices[self.labelled_indices], self.item_weights, self.class_count)

    def select_rows(self, indices: np.ndarray) -> TrainingRows:
        """Return the labelled items at `indices`."""
        return TrainingRows(
            indices, self.class_indices[indices], self.duplicate_ids[indices], self.sample_weights[indices]
        )

    def group_related_items(
        self, labelled_items: Items, embeddings: np.ndarray | None, user_group_ids: np.ndarray | None, seed: int
    ) -> Self:
        """Return the examples with `duplicate_ids`, which are numbered in random order, and `group_ids`."""
        duplicate_ids = compute_duplicate_ids(labelled_items, embeddings)
        first_rows = np.unique(duplicate_ids, return_index=True)[1]
        priorities = np.random.default_rng(seed).random(len(duplicate_ids))[first_rows]
        duplicate_ids = priorities.argsort().argsort()[duplicate_ids]
        group_ids = duplicate_ids if user_group_ids is None else merge_group_ids(duplicate_ids, user_group_ids)
        pair_ids = np.unique(group_ids * self.class_count + self.class_indices[self.labelled_indices])
        _warn_about_singleton_classes(np.bincount(pair_ids % self.class_count), self.classes.tolist())
        return replace(self, duplicate_ids=duplicate_ids, group_ids=group_ids)

    def __str__(self) -> str:
        distinct_count = self.duplicate_ids.max(initial=-1) + 1
        group_count = self.group_ids.max(initial=-1) + 1
        unlabelled_count = np.count_nonzero(self.class_indices < 0)
        counts = {
            "are duplicates, which share a fold": len(self.labelled_indices) - distinct_count,
            "groups": group_count if group_count < distinct_count else 0,
            "class names": len(self.name_indices),
            "classes have only a name": np.count_nonzero(self.class_sizes == 0) if distinct_count else 0,
            "unlabelled items": len(self.unlabelled_indices),
            "repeated unlabelled items excluded": unlabelled_count - len(self.unlabelled_indices),
        }
        details = "".join(f"; {count:,} {role}" for role, count in counts.items() if count)
        return f"{len(self.labelled_indices):,} labelled {self.items.kind}s in {self.class_count:,} classes{details}."


def build_examples(
    labelled_items: Items,
    class_indices: np.ndarray,
    classes: np.ndarray,
    names: Names,
    unlabelled_items: Items | None,
    training_items: TrainingItems | None,
) -> Examples:
    """Concatenate the labelled items, the class names and the unlabelled items. Each item is its own group."""
    if not isinstance(names, bool) and labelled_items.kind != "text":
        raise CurlrunError(f"Descriptions in names require text items; got {labelled_items.kind}s.")
    name_texts = get_name_texts(classes.tolist(), names) if labelled_items.kind == "text" else {}
    name_items = Texts(pl.Series(list_name_sentences(name_texts.values()))) if name_texts else None
    items = concatenate_items([part for part in (labelled_items, name_items, unlabelled_items) if part])
    name_classes = np.array(list(name_texts), int).repeat(len(NAME_TEMPLATES))
    class_indices = np.concatenate([class_indices, name_classes, np.full(len(unlabelled_items or ()), -1)])
    labelled_indices = np.arange(len(labelled_items))
    is_trained = mask_trained_items(training_items, labelled_items)
    unlabelled_indices = np.flatnonzero(class_indices < 0)
    if unlabelled_items:
        first_indices = np.unique(compute_content_keys(items), return_index=True)[1]
        unlabelled_indices = np.intersect1d(unlabelled_indices, first_indices)
    return Examples(
        items=items,
        class_indices=class_indices,
        labelled_indices=labelled_indices,
        name_indices=len(labelled_items) + np.arange(len(name_classes)).reshape(-1, len(NAME_TEMPLATES)),
        unlabelled_indices=unlabelled_indices,
        classes=classes,
        are_training_items_known=is_trained is not None,
        is_trained=np.ones(len(labelled_items), bool) if is_trained is None else is_trained,
        sample_weights=np.ones(len(labelled_items)),
        duplicate_ids=labelled_indices,
        group_ids=labelled_indices,
    )


def collect_labelled_items(labelled_items: Items, duplicate_ids: np.ndarray) -> TrainingItems:
    """Return the hashes of the labelled items, except of rows that recur as independent observations."""
    pairs = pl.DataFrame({"key": compute_content_keys(labelled_items), "duplicate_id": duplicate_ids})
    is_identifying = pairs.select(pl.col("duplicate_id").n_unique().over("key") == 1).to_series()
    return TrainingItems.from_items(labelled_items, np.flatnonzero(is_identifying))


def check_classes_have_examples(examples: Examples) -> None:
    if labels := np.delete(examples.classes, examples.class_indices[examples.class_indices >= 0]).tolist():
        raise CurlrunError(
            f"The class {labels[0]!r} has no labelled item, and its name does not consist of words of its own.",
            Hint("Give it a description in {}.", "names"),
        )


def check_label_conflicts(items: Items, raw_items: Sequence[Any], labels: np.ndarray) -> None:
    """Raise `CurlrunError` if equal texts or images have different labels. Equal feature vectors may."""
    if items.kind == "vector":
        return
    _, first_rows, key_indices = np.unique(compute_content_keys(items), return_index=True, return_inverse=True)
    original_rows = first_rows[key_indices]
    conflict_rows = np.flatnonzero(labels != labels[original_rows])
    if len(conflict_rows):
        rows = [int(original_rows[conflict_rows[0]]), int(conflict_rows[0])]
        item_names = [
            str(raw_items[row]) if isinstance(raw_items[row], str | os.PathLike) else f"row {row}" for row in rows
        ]
        subject = (
            f"The text {item_names[1][:80]!r}" if items.kind == "text" else f"One image ({' and '.join(item_names)})"
        )
        raise CurlrunError(
            f"{subject} has two labels, {' and '.join(map(repr, labels[rows].tolist()))}: remove one. "
            f"Rows with a conflicting label: {len(conflict_rows):,}."
        )


def concatenate_items(parts: list[Any]) -> Items:
    if isinstance(parts[0], Texts):
        return Texts(pl.concat([part.texts for part in parts]))
    return Arrays(np.concatenate([part.array for part in parts])) if len(parts) > 1 else parts[0]


def _warn_about_singleton_classes(class_sizes: np.ndarray, labels: list[Any]) -> None:
    singleton_labels = [str(labels[index]) for index in np.flatnonzero(class_sizes == 1)]
    other_labels = [str(labels[index]) for index in np.flatnonzero(class_sizes > 1)]
    descriptions = []
    for label in singleton_labels[:MAX_LISTED_CLASS_COUNT]:
        matches = difflib.get_close_matches(label, other_labels, n=1, cutoff=0.85)
        descriptions.append(f"{label!r} (a typo for {matches[0]!r}?)" if matches else repr(label))
    if descriptions:
        warnings.warn(
            f"Classes with only one item or group ({len(singleton_labels):,} in total): {', '.join(descriptions)}. "
            "They are fitted, but cross-validation cannot test them: label more items of each.",
            stacklevel=5,
        )
