"""Runs a classifier that `curlrun export` wrote. It requires neither torch nor curlrun.

As a script, it reads a text, an image path or a JSON vector from each input line, and prints a line of JSON for each.
"""

import importlib.util
import itertools
import json
import os
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

CHUNK_ITEM_COUNTS = {"text": 4096, "vector": 4096, "image": 16}  # the number of items that are prepared at a time
MAX_BATCH_TOKEN_COUNT = 256  # with padding; a small batch stays in the CPU's cache

type Batches = Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]  # the indices of items, and the graph's inputs


class Predictor:
    """Loads the export in `directory`. `session_options` are the keywords of `onnxruntime.InferenceSession`.

    Each method takes a list of strings, of image paths or PIL images, or of vectors.
    """

    def __init__(self, directory: str | os.PathLike[str] = Path(__file__).parent, **session_options: Any) -> None:
        import onnxruntime

        directory = Path(directory)
        self.config = json.loads((directory / "classifier.json").read_bytes())
        self.labels = self.config["labels"]
        self.session = onnxruntime.InferenceSession(directory / "model.onnx", **session_options)
        if self.config["kind"] == "text":
            from tokenizers import Tokenizer

            self.tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        elif self.config["kind"] == "image":
            spec: Any = importlib.util.spec_from_file_location("pixels", directory / "pixels.py")
            self.pixels = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(self.pixels)

    def predict(self, items: Iterable[Any]) -> list[Any]:
        """Return the label of each item; for a multi-label classifier, a list of labels."""
        return [answer["label"] for answer in self.answer(items)]

    def predict_proba(self, items: Iterable[Any]) -> np.ndarray:
        """Return probabilities of shape (item_count, class_count), with columns in the order of `labels`."""
        return self._run_graph(items)[0]

    def answer(self, items: Iterable[Any], precision: float | None = None) -> list[dict[str, Any]]:
        """Return the `label`, `confidence` and `out_of_scope` of each item.

        With `precision`, the label is None where `curlrun predict --precision` leaves it empty.
        """
        rule = self.config["precisions"].get(str(precision))
        if precision is not None and rule is None:
            raise ValueError(f"precision={precision} is unsupported; supported: {list(self.config['precisions'])}.")
        answers = []
        for probabilities, similarity in zip(*self._run_graph(items), strict=True):
            label, confidence = self._select_label(probabilities)
            is_out_of_scope = bool(similarity < self.config["min_similarity"])
            if rule and (is_out_of_scope or confidence < rule["min_confidence"] or label in rule["withheld_labels"]):
                label = None
            answers.append({"label": label, "confidence": confidence, "out_of_scope": is_out_of_scope})
        return answers

    def _select_label(self, probabilities: np.ndarray) -> tuple[Any, float]:
        if self.config["thresholds"] is None:
            return self.labels[probabilities.argmax()], float(probabilities.max())
        is_selected = probabilities >= self.config["thresholds"]
        confidence = np.where(is_selected, probabilities, 1 - probabilities).prod()
        return list(itertools.compress(self.labels, is_selected)), float(confidence)

    def _run_graph(self, items: Iterable[Any]) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities, and each item's similarity to the nearest labelled item."""
        if isinstance(items, str | os.PathLike):
            raise TypeError(f"items must be a list; got a {type(items).__name__}.")
        items = list(items)
        kind = self.config["kind"]
        iter_batches = {"text": self._batch_texts, "image": self._batch_images, "vector": self._batch_vectors}[kind]
        probabilities = np.empty((len(items), len(self.labels)), np.float32)
        similarities = np.empty(len(items), np.float32)
        for start in range(0, len(items), CHUNK_ITEM_COUNTS[kind]):
            for indices, inputs in iter_batches(items[start : start + CHUNK_ITEM_COUNTS[kind]]):
                outputs = self.session.run(["probabilities", "similarity"], inputs)
                probabilities[start + indices], similarities[start + indices] = outputs
        if not np.isfinite(probabilities).all():
            raise ValueError("A probability is not finite: an item's values are far larger than the training data's.")
        return probabilities, similarities

    def _batch_texts(self, texts: Sequence[str]) -> Batches:
        """Batch texts of similar length, which need little padding."""
        token_ids = self._tokenise_texts(texts)
        lengths = np.array(list(map(len, token_ids)), np.int64)
        order = np.argsort(-lengths, kind="stable")
        while len(order):
            max_length = max(int(lengths[order[0]]), 1)
            indices, order = np.split(order, [max(MAX_BATCH_TOKEN_COUNT // max_length, 1)])
            tokens = np.zeros((len(indices), max_length), np.int64)
            for row, index in zip(tokens, indices, strict=True):
                row[: lengths[index]] = token_ids[index]
            yield indices, {"tokens": tokens, "lengths": lengths[indices]}

    def _tokenise_texts(self, texts: Sequence[str]) -> list[list[int]]:
        if "hashing" in self.config:
            return [self._hash_words(text, **self.config["hashing"]) for text in texts]
        encodings = self.tokenizer.encode_batch_fast([self.config.get("prefix", "") + text for text in texts])
        if "chunking" in self.config:
            return [_split_into_chunks(encoding.ids, **self.config["chunking"]) for encoding in encodings]
        return [encoding.ids for encoding in encodings]

    def _hash_words(self, text: str, first_id: int, bucket_count: int, max_tokens: int) -> list[int]:
        """Return the token ids of `text`, with the id of a hash bucket for each out-of-vocabulary word."""
        words = self.tokenizer.pre_tokenizer.pre_tokenize_str(self.tokenizer.normalizer.normalize_str(text))
        return [
            self.tokenizer.token_to_id(word) or first_id + zlib.crc32(word.encode()) % bucket_count
            for word, _ in words[:max_tokens]
        ]

    def _batch_images(self, images: Sequence[Any]) -> Batches:
        yield np.arange(len(images)), {"items": np.stack(list(map(self._decode_image, images)))}

    def _decode_image(self, image: Any) -> np.ndarray:
        from PIL import Image

        scaling = self.config["sixteen_bit_scaling"]
        if isinstance(image, str | os.PathLike):
            with Image.open(image) as opened_image:
                self.pixels.seek_visible_frame(opened_image, scaling)
                return self._decode_image(opened_image)
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        resize = self.config["resize"] and self.pixels.ImageResize(**self.config["resize"])
        return self.pixels.convert_to_pixels(image, *self.config["shape"][:2], scaling, resize)

    def _batch_vectors(self, rows: Sequence[Any]) -> Batches:
        vectors = np.array(rows, self.config["dtype"])
        if list(vectors.shape[1:]) != self.config["shape"] or not np.isfinite(vectors).all():
            raise ValueError(f"Each item must be a vector of {self.config['shape'][0]} finite numbers.")
        yield np.arange(len(rows)), {"items": vectors}


def _split_into_chunks(
    token_ids: list[int], leading_count: int, trailing_count: int, max_tokens: int, max_chunks: int, side: str
) -> list[int]:
    """Return the concatenated chunks of a text. Each repeats its leading and trailing tokens, such as [CLS]."""
    if len(token_ids) <= max_tokens:
        return token_ids
    content_stop = len(token_ids) - trailing_count
    content = token_ids[leading_count:content_stop]
    chunk_size = max_tokens - leading_count - trailing_count
    capacity = max_chunks * chunk_size
    retained = content[:capacity] if side == "right" else content[-capacity:]
    chunks = (
        [*token_ids[:leading_count], *ids, *token_ids[content_stop:]] for ids in itertools.batched(retained, chunk_size)
    )
    return list(itertools.chain.from_iterable(chunks))


def main() -> None:
    predictor = Predictor()
    parse_line: Any = json.loads if predictor.config["kind"] == "vector" else str.strip
    for line in sys.stdin:
        print(json.dumps(predictor.answer([parse_line(line)])[0]), flush=True)


if __name__ == "__main__":
    main()
