"""Duplicate detection: content hashes, and the grouping of items that are copies of one observation."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import polars as pl
import scipy  # its submodules are imported on first use
import torch
import torch.nn.functional as F
import xxhash

from curlrun.arrays import compute_offsets, iter_slices
from curlrun.data.cache import get_or_build_cache_entry
from curlrun.data.items import Arrays, Items, Texts, Tokens
from curlrun.data.neighbour_search import find_isolated_pairs, find_neighbours
from curlrun.groups import concatenate_ranges

MIN_CACHED_ITEM_COUNT = 20_000
CHUNK_SIZE = 2**14

# Near-duplicate images, such as resized or recompressed ones, are compared by thumbnails of these sizes in pixels.
LUMA_SIZE = 8
CHROMA_SIZE = 4
RGB_TO_YCC = torch.tensor([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]])
STORED_SKETCH_DIM = 32
# Two images are duplicates if their distance is within this fraction of their contrast, or this many grey levels.
RELATIVE_TOLERANCE = 0.09
ABSOLUTE_TOLERANCE = 1.0
CANDIDATE_COUNT = 6
SEARCH_AXIS_COUNT = 12
# The distance between near-duplicates is at most this fraction of the distance to any other item.
IMAGE_DISTANCE_RATIO = 0.3
VECTOR_DISTANCE_RATIO = 0.05
MAX_CHANCE_PAIR_RATE = 1e-3  # with d features, a fraction of about ratio ** d of independent vectors is that close
VECTOR_SKETCH_DIM = 32
# More similar images than this may be a series from a fixed camera, so they must be within a number of grey levels.
MAX_LOOSE_CLUSTER_SIZE = 3
SERIES_TOLERANCE = 1.5

MAX_LEVEL_COUNT = 12  # the number of distinct values of a discrete feature
NEGLIGIBLE_MATCH_COUNT = 1e-6

REPLY_PREFIX_PATTERN = r"(?i)^(?:\s*(?:>|(?:re|fwd?|aw|wg|sv|tr|rv|回复|转发)\s*[:\uFF1A]))+"
WORD_PATTERN = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|[\w&&[^\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]+|\p{So}"
MIN_QUOTED_WORD_COUNT = 5
MAX_QUOTATION_COUNT = 4  # a text that starts or ends more texts is a template
EDIT_CANDIDATE_COUNT = 8
MIN_TRIGRAM_SIMILARITY = 0.7


def compute_duplicate_ids(items: Items, embeddings: np.ndarray | None = None) -> np.ndarray:
    """Return an id from 0 for each item, which is equal for duplicates and near-duplicates.

    Equal rows of a few discrete features, and similar photos from a fixed camera, are independent observations and
    get different ids. `embeddings` has a row for each item, and serves to find texts that differ by small edits.
    """
    if len(items) < 2:
        return np.arange(len(items))
    ids = _cache_keys("duplicate-ids", items, lambda: _group_duplicates(items))
    if isinstance(items, Texts) and embeddings is not None:
        return _join_edited_texts(items.texts, ids, embeddings)
    return ids


def merge_group_ids(first_ids: np.ndarray, second_ids: np.ndarray) -> np.ndarray:
    """Return ids from 0 that are equal for the entries that a chain of equal `first_ids` or `second_ids` connects."""
    first_nodes = np.unique(first_ids, return_inverse=True)[1]
    second_nodes = np.unique(second_ids, return_inverse=True)[1] + len(first_ids)
    component_ids = label_connected_components(2 * len(first_ids), first_nodes, second_nodes)
    return np.unique(component_ids[first_nodes], return_inverse=True)[1]


def _group_duplicates(items: Items) -> np.ndarray:
    is_image = items.kind == "image"
    keys = items.keys if is_image else compute_duplicate_keys(items)
    _, first_indices, key_ids = np.unique(keys, return_index=True, return_inverse=True)
    if isinstance(items, Texts):
        return label_connected_components(len(first_indices), *_find_quotations(items.texts[first_indices]))[key_ids]
    assert isinstance(items, Arrays)
    if is_image:
        pairs = find_image_copies(compute_sketches(items.array)[first_indices])
        return label_connected_components(len(first_indices), *pairs)[key_ids]
    ids = label_connected_components(len(first_indices), *_find_vector_copies(items.array, first_indices))[key_ids]
    is_independent = _count_chance_matches(items.array, key_ids) >= 1
    return np.unique(np.where(is_independent, len(ids) + np.arange(len(ids)), ids), return_inverse=True)[1]


def _find_vector_copies(vectors: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the pairs of positions in `indices` whose vectors differ only as rounding makes them differ."""
    origin = vectors.min(0).astype(np.float64)
    ranges = vectors.max(0) - origin
    scales = np.divide(1, ranges, out=np.zeros_like(ranges), where=ranges > 0)
    projection = np.random.default_rng(0).normal(size=(len(scales), VECTOR_SKETCH_DIM))
    chunks = ((vectors[rows] - origin) * scales for rows in iter_slices(len(vectors), CHUNK_SIZE))
    if len(scales) > VECTOR_SKETCH_DIM:
        chunks = (chunk @ projection for chunk in chunks)
    sketches = np.concatenate([chunk.astype(np.float32) for chunk in chunks])
    ratio = min(VECTOR_DISTANCE_RATIO, MAX_CHANCE_PAIR_RATE ** (1 / max(int(np.count_nonzero(ranges)), 1)))
    return find_isolated_pairs(sketches[indices], ratio)[0]


def _count_chance_matches(vectors: np.ndarray, key_ids: np.ndarray) -> np.ndarray:
    """Estimate, for each repeated row, the number of equal rows in an independent sample of the same size.

    One estimate multiplies the frequencies of the row's values. It is too low if features are correlated, so another
    extrapolates from the rows that differ in exactly one feature.
    """
    repeat_counts = np.bincount(key_ids)[key_ids]
    match_counts = np.where(repeat_counts > 1, float(len(vectors)), 0)
    mismatch_odds = np.zeros(len(vectors))
    value_keys = []
    for index, column in enumerate(vectors.T):
        if match_counts.max() < NEGLIGIBLE_MATCH_COUNT:
            return match_counts
        _, value_ids, value_counts = np.unique(column, return_inverse=True, return_counts=True)
        # In a continuous feature, the row's own repeats are no evidence that its value is frequent.
        counts = value_counts[value_ids] - (repeat_counts if len(value_counts) > MAX_LEVEL_COUNT else 0)
        match_counts *= counts / len(vectors)
        mismatch_odds += len(vectors) / np.maximum(counts, 1) - 1
        value_keys.append(hash_integers(value_ids + (index << 32)))
    row_keys = sum(value_keys)
    neighbour_counts = sum(_count_occurrences(row_keys - keys) - repeat_counts for keys in value_keys)
    return np.where(match_counts > 0, np.maximum(match_counts, neighbour_counts / np.maximum(mismatch_odds, 1)), 0)


def _count_occurrences(values: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[inverse]


def remove_reply_prefixes(texts: pl.Series) -> pl.Series:
    """Return `texts` without the prefixes of replies and forwarded messages, such as "Re:"."""
    return texts.str.replace(REPLY_PREFIX_PATTERN, "")


def _find_quotations(texts: pl.Series) -> np.ndarray:
    """Return the pairs of texts with the same words, or of which one only adds a greeting or a signature."""
    chunks = [_hash_affixes(texts[rows], rows.start) for rows in iter_slices(len(texts), CHUNK_SIZE)]
    affixes = pl.concat(chunks)
    is_complete = pl.col("added_count") == 0
    originals = affixes.filter(is_complete).group_by("key").agg(original=pl.col("text").min())
    matches = affixes.join(originals, "key")
    # Each text quotes only its longest match, so that no text connects two originals.
    quotations = matches.filter(~is_complete).sort("added_count", "key").unique("text", keep="first")
    quotations = quotations.filter(pl.len().over("original") <= MAX_QUOTATION_COUNT)
    return pl.concat([matches.filter(is_complete), quotations]).select("text", "original").to_numpy().T


def _hash_affixes(texts: pl.Series, first_index: int) -> pl.DataFrame:
    """Return a `key` for each prefix and suffix of a `text` that has at least half of its words."""
    normalized = remove_reply_prefixes(texts.str.normalize("NFKC")).str.to_uppercase().str.to_lowercase()
    words = normalized.str.extract_all(WORD_PATTERN)
    lengths = words.list.len().to_numpy().astype(np.int64)
    word_keys = words.filter(lengths > 0).explode().hash().to_numpy()
    text_indices = np.repeat(np.arange(len(texts)), lengths)
    positions = concatenate_ranges(np.zeros_like(lengths), lengths)
    added_counts = lengths[text_indices] - positions - 1
    is_long = (added_counts == 0) | (positions + 1 >= np.maximum(added_counts, MIN_QUOTED_WORD_COUNT))
    starts = compute_offsets(lengths)[text_indices]
    frames = []
    for direction, order in enumerate([starts + positions, starts + added_counts]):
        totals = np.append(np.uint64(0), hash_integers(word_keys[order] ^ hash_integers(2 * positions + direction)))
        totals = totals.cumsum()
        columns = {"text": first_index + text_indices, "key": totals[1:] - totals[starts], "added_count": added_counts}
        frames.append(pl.DataFrame(columns).filter(is_long))
    return pl.concat(frames)


def _join_edited_texts(texts: pl.Series, ids: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
    """Join two groups if each is the other's closest match in spelling, among its neighbours in `embeddings`."""
    order = np.argsort(Texts(texts).keys)
    indices = order[np.unique(ids[order], return_index=True)[1]]
    neighbours, _ = find_neighbours(np.asarray(embeddings)[indices], EDIT_CANDIDATE_COUNT, leaf_size=2048)
    group_ids = np.arange(len(indices))
    similarities = _compare_trigrams(texts[indices], neighbours) * (neighbours != group_ids[:, None])
    closest_ids = neighbours[group_ids, similarities.argmax(1)]
    match_ids = np.where(similarities.max(1) >= MIN_TRIGRAM_SIMILARITY, closest_ids, group_ids)
    is_mutual = match_ids[match_ids] == group_ids
    return label_connected_components(len(indices), group_ids[is_mutual], match_ids[is_mutual])[ids]


def _compare_trigrams(texts: pl.Series, other_indices: np.ndarray) -> np.ndarray:
    """Return the Jaccard similarity of each text's character trigrams to those at its row of `other_indices`."""
    from sklearn.feature_extraction.text import CountVectorizer

    trigrams = scipy.sparse.csr_array(CountVectorizer(analyzer=_get_trigrams, dtype=np.int32).fit_transform(texts))
    trigrams.sort_indices()
    sizes = trigrams.sum(1)
    common_counts = np.column_stack([(trigrams * trigrams[column]).sum(1) for column in other_indices.T])
    return common_counts / (sizes[:, None] + sizes[other_indices] - common_counts)


def _get_trigrams(text: str) -> set[str]:
    text = text.casefold()
    return {text[start : start + 3] for start in range(len(text) + 1)}


def find_image_copies(sketches: np.ndarray) -> np.ndarray:
    """Return the pairs of sketches that are within tolerance, and much closer to each other than to the rest."""
    pairs, cluster_sizes = find_isolated_pairs(sketches[:, 1:], IMAGE_DISTANCE_RATIO)
    first, second = sketches[pairs]
    is_series = (cluster_sizes > MAX_LOOSE_CLUSTER_SIZE) & (_compute_distances(first, second) > SERIES_TOLERANCE)
    return pairs[:, _mask_within_tolerance(first, second) & ~is_series]


def compute_content_keys(items: Items) -> np.ndarray:
    """Return a hash of each item that is independent of the data set, letter case, whitespace and number format."""
    if isinstance(items, Texts):
        return _cache_keys("text-keys", items, lambda: _hash_texts(items.texts))
    assert isinstance(items, Arrays)
    return items.keys if items.kind == "image" else hash_rows(items.array, np.float32)


def compute_duplicate_keys(items: Items) -> np.ndarray:
    """Return keys that are equal for equal texts or vectors, and for images with similar thumbnails.

    The benchmarks' splits depend on these keys, so they must never change. They are comparable only within `items`.
    """
    if not isinstance(items, Arrays):
        return compute_content_keys(items)
    if items.kind == "vector":  # without its offset, a column of timestamps keeps its differences in float32
        return hash_rows(items.array, np.float32, items.array.min(0).astype(np.float64))
    return _cache_keys("image-copies", items, lambda: _compute_image_keys(items))


def hash_tokens(tokens: Tokens, is_ordered: bool) -> np.ndarray:
    """Return a hash of each text's token sequence if `is_ordered`, and otherwise of its multiset of tokens."""
    keys = np.empty(len(tokens), np.uint64)
    for indices in np.array_split(np.arange(len(tokens)), 1 + len(tokens) // CHUNK_SIZE):
        token_ids, lengths = tokens.gather_tokens(indices)
        position_bits = concatenate_ranges(np.zeros_like(lengths), lengths) << 32 if is_ordered else 0
        totals = np.concatenate([np.zeros(1, np.uint64), hash_integers(token_ids + position_bits).cumsum()])
        keys[indices] = totals[lengths.cumsum()] - totals[compute_offsets(lengths)]
    return keys


def hash_rows(array: np.ndarray, dtype: type, origin: np.ndarray | int = 0) -> np.ndarray:
    """Return a hash of each row of `array - origin`, converted to `dtype`."""
    chunks = (array[rows] for rows in iter_slices(len(array), CHUNK_SIZE))
    with np.errstate(over="ignore"):
        # Adding zero converts −0 to 0.
        return _hash_bytes(row.tobytes() for chunk in chunks for row in np.asarray(chunk - origin, dtype) + 0)


def hash_integers(values: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each value: the output function of SplitMix64 (Steele et al. 2014)."""
    x = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _hash_texts(texts: pl.Series) -> np.ndarray:
    # Upper-casing first makes ß and SS equal.
    normalized = pl.first().str.normalize("NFKC").str.to_uppercase().str.to_lowercase().str.replace_all(r"\s+", "")
    texts = texts.to_frame().lazy().select(normalized).collect(engine="streaming").to_series()
    return _hash_bytes(text.encode() for text in texts)


def _hash_bytes(contents: Iterator[bytes]) -> np.ndarray:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, contents), np.uint64)


def _cache_keys(name: str, items: Items, compute_keys: Callable[[], np.ndarray]) -> np.ndarray:
    def write_cache(directory: Path) -> None:
        np.save(directory / "keys.npy", compute_keys())

    if len(items) < MIN_CACHED_ITEM_COUNT:
        return compute_keys()
    return np.load(get_or_build_cache_entry(name, items.fingerprint, write_cache) / "keys.npy")


def _compute_image_keys(items: Arrays) -> np.ndarray:
    """Return a hash of the lowest key among each image's near-duplicates."""
    keys, first_indices, inverse = np.unique(items.keys, return_index=True, return_inverse=True)
    sketches = compute_sketches(items.array)[first_indices]
    component_ids = label_connected_components(len(keys), *find_near_duplicates(sketches, sketches))
    return hash_integers(keys[np.unique(component_ids, return_index=True)[1]])[component_ids][inverse]


def compute_sketches(images: np.ndarray) -> np.ndarray:
    """Return a row for each image: its contrast, then a thumbnail whose distances are RMS grey levels."""
    sketches = np.empty((len(images), 1 + LUMA_SIZE**2 + 2 * CHROMA_SIZE**2), np.float32)
    for rows in iter_slices(len(images), max(1, 2**22 // images[0].size)):
        pixels = torch.from_numpy(np.array(images[rows])).permute(0, 3, 1, 2).float()
        thumbnails = F.interpolate(pixels, (LUMA_SIZE, LUMA_SIZE), mode="bilinear", antialias=True)
        thumbnails = torch.einsum("oc,nchw->nohw", RGB_TO_YCC, thumbnails)
        chroma = F.adaptive_avg_pool2d(thumbnails[:, 1:], CHROMA_SIZE).flatten(1) * (LUMA_SIZE / CHROMA_SIZE / 2)
        luma = thumbnails[:, 0].flatten(1)
        sketches[rows, 0] = luma.std(1)
        sketches[rows, 1:] = torch.cat([luma - 128, chroma], 1) / LUMA_SIZE
    return sketches


def compute_projected_sketches(images: np.ndarray) -> np.ndarray:
    """Return the sketches under a random projection, which roughly preserves distances but not the image.

    Runs store these, so the projection must never change.
    """
    sketches = compute_sketches(images)
    signs = np.random.RandomState(0).randint(2, size=(sketches.shape[1] - 1, STORED_SKETCH_DIM)) * 2 - 1
    return np.column_stack([sketches[:, 0], sketches[:, 1:] @ signs / STORED_SKETCH_DIM**0.5]).astype(np.float32)


def find_near_duplicates(queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
    """Return the (query row, gallery row) of each pair of sketches within tolerance, with shape (2, pairs)."""
    sample = gallery[:: 1 + len(gallery) // 5000, 1:]
    axes = np.linalg.svd(sample - sample.mean(0), full_matrices=False).Vh[:SEARCH_AXIS_COUNT].T
    tree = scipy.spatial.KDTree(gallery[:, 1:] @ axes)
    pairs = []
    # The distance along a few axes is a lower bound. Queries of similar contrast use one search radius.
    for rows in np.array_split(np.argsort(queries[:, 0]), 1 + len(queries) // 2000):
        radius = _compute_tolerance(queries[rows[-1], 0])
        candidates = tree.query(queries[rows, 1:] @ axes, CANDIDATE_COUNT, distance_upper_bound=radius, workers=-1)[1]
        query_rows = np.repeat(rows, CANDIDATE_COUNT)[candidates.ravel() < len(gallery)]
        gallery_rows = candidates[candidates < len(gallery)]
        is_duplicate = _mask_within_tolerance(queries[query_rows], gallery[gallery_rows])
        pairs.append(np.stack([query_rows[is_duplicate], gallery_rows[is_duplicate]]))
    return np.concatenate(pairs, 1)


def _mask_within_tolerance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return _compute_distances(first, second) <= _compute_tolerance(np.minimum(first[:, 0], second[:, 0]))


def _compute_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    differences: np.ndarray = first[:, 1:] - second[:, 1:]
    return np.linalg.norm(differences, axis=1)


def _compute_tolerance(contrast: np.ndarray) -> np.ndarray:
    return np.maximum(RELATIVE_TOLERANCE * contrast, ABSOLUTE_TOLERANCE)


def label_connected_components(node_count: int, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return each node's component id, in the undirected graph with an edge from each source to its target."""
    edges = scipy.sparse.coo_array((np.ones(len(sources)), (sources, targets)), (node_count, node_count))
    return scipy.sparse.csgraph.connected_components(edges, directed=False)[1].astype(np.int64)
