"""Queries on word vectors: nearest words, analogies, and the alignment of two vocabularies."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from curlrun.errors import CurlrunError
from curlrun.evaluation.inputs import Array, check_count, convert_embeddings
from curlrun.evaluation.neighbours import find_nearest_neighbours
from curlrun.serialization.files import write_atomically

ANALOGY_VOCABULARY_SIZE = 30_000  # analogies use the first words, which are the most frequent
ALIGNMENT_FOLD_COUNT = 5


class WordSpace:
    """A vocabulary and its vectors. `space[word]` is a vector, and `word in space` tests membership.

    Args:
        words: Lower-case words, the most frequent first.
        vectors: An array or tensor of shape (len(words), dim).

    Example:
        >>> space = WordSpace(["cat", "dog"], [[1, 0], [0, 1]])
        >>> space["Dog"].tolist()
        [0.0, 1.0]
    """

    def __init__(self, words: Sequence[str], vectors: Array) -> None:
        self.words = list(words)
        self.vectors = convert_embeddings(vectors, "vectors").float().cpu().numpy()
        if len(self.words) != len(self.vectors):
            raise CurlrunError(f"words has {len(self.words)} entries, but vectors has {len(self.vectors)} rows.")
        self._indices = {word: index for index, word in enumerate(self.words)}
        self._unit_vectors = F.normalize(torch.from_numpy(self.vectors), dim=1)

    def __getitem__(self, word: str) -> np.ndarray:
        return self.vectors[self._get_index(word)]

    def __contains__(self, word: str) -> bool:
        return word.lower() in self._indices

    def nearest(self, query: str | np.ndarray, k: int = 10, without: Iterable[str] = ()) -> list[tuple[str, float]]:
        """Find the words that are nearest to a word or a vector.

        Args:
            query: A vector, or a word, which is excluded from the result.
            k: The maximum number of results.
            without: Further words to exclude.

        Returns:
            Pairs of a word and its cosine similarity, in descending order of similarity.

        Example:
            >>> WordSpace(["cat", "kitten", "car"], [[1, 0], [2, 0], [0, 1]]).nearest("cat", k=1)
            [('kitten', 1.0)]
        """
        if isinstance(query, str):
            return self.nearest(self[query], k, [*without, query])
        check_count("k", k, 1)
        excluded = {word.lower() for word in without}
        similarities, indices = find_nearest_neighbours(
            torch.as_tensor(query).float()[None], self._unit_vectors, k + len(excluded)
        )
        matches = zip((self.words[index] for index in indices[0]), similarities[0].tolist(), strict=True)
        return [(word, similarity) for word, similarity in matches if word not in excluded][:k]

    def analogy(self, a: str, b: str, c: str, k: int = 5) -> list[tuple[str, float]]:
        """Complete the analogy a : b :: c : ?.

        Args:
            a: The first word of the given pair.
            b: The second word of the given pair.
            c: The first word of the pair to complete.
            k: The maximum number of results.

        Returns:
            The words other than `a`, `b` and `c` that are nearest to b − a + c, with their cosine similarities.

        Example:
            >>> space = WordSpace(["man", "woman", "king", "queen"], [[1, 0, 0], [1, 1, 0], [1, 0, 2], [1, 1, 2]])
            >>> space.analogy("man", "woman", "king")[0][0]
            'queen'
        """
        first, second, third = self._unit_vectors[[self._get_index(word) for word in (a, b, c)]]
        return self.nearest((second - first + third).numpy(), k, without=(a, b, c))

    def score_analogies(self, questions: Sequence[Sequence[str]]) -> tuple[float, float]:
        """Evaluate the analogies whose four words are among the first 30,000 of the vocabulary.

        Args:
            questions: Rows of four lower-case words, a : b :: c : d.

        Returns:
            The accuracy on those analogies, and their fraction of `questions`. Both are between 0 and 1.

        Example:
            >>> space = WordSpace(["man", "woman", "king", "queen"], [[1, 0, 0], [1, 1, 0], [1, 0, 2], [1, 1, 2]])
            >>> space.score_analogies([["man", "woman", "king", "queen"], ["man", "woman", "boy", "girl"]])
            (1.0, 0.5)
        """
        size = ANALOGY_VOCABULARY_SIZE
        indices = torch.tensor([[self._indices.get(word, size) for word in question] for question in questions])
        covered = indices[(indices < size).all(1)]
        if not len(covered):
            return 0.0, 0.0
        vectors = self._unit_vectors[:size]
        _, candidates = find_nearest_neighbours(
            vectors[covered[:, 1]] - vectors[covered[:, 0]] + vectors[covered[:, 2]], vectors, 4
        )
        is_allowed = (candidates[:, :, None] != covered[:, None, :3]).all(2)
        answers = candidates.gather(1, is_allowed.int().argmax(1, keepdim=True))[:, 0]
        return float((answers == covered[:, 3]).double().mean()), len(covered) / len(questions)

    def aligned_to(self, other: Self, pairs: Iterable[tuple[str, str]]) -> Self:
        """Apply the orthogonal Procrustes map from this space to `other`.

        Args:
            other: A space with vectors of the same dimension.
            pairs: A word of this space and its counterpart in `other`. Pairs with an unknown word are ignored.

        Returns:
            A new space with this vocabulary and the mapped vectors.

        Example:
            >>> english = WordSpace(["cat", "dog"], [[1, 0], [0, 1]])
            >>> french = WordSpace(["chat", "chien"], [[0, 1], [1, 0]])
            >>> aligned = french.aligned_to(english, [("chat", "cat"), ("chien", "dog")])
            >>> english.nearest(aligned["chat"], k=1)[0][0]
            'cat'
        """
        rotation = self._fit_rotation(other, self._index_pairs(other, pairs, min_word_count=1))
        return type(self)(self.words, self.vectors @ rotation.numpy())

    def score_alignment(self, other: Self, pairs: Iterable[tuple[str, str]]) -> tuple[float, float]:
        """Measure the precision at 1 of `aligned_to` on held-out words, by 5-fold cross-validation.

        Each word is mapped by a rotation that was fitted without any of its pairs. It is correct if its nearest word
        in the whole of `other` is one of its counterparts.

        Args:
            other: A space with vectors of the same dimension.
            pairs: A word of this space and its counterpart in `other`. A word may have several counterparts.

        Returns:
            The precision over the words that have a pair of known words, and their fraction of the words that `pairs`
            lists first. Both are between 0 and 1.

        Example:
            >>> words = [f"word{index}" for index in range(50)]
            >>> vectors = np.random.default_rng(0).normal(size=(50, 8))
            >>> WordSpace(words, vectors).score_alignment(WordSpace(words, -vectors), zip(words, words))
            (1.0, 1.0)
        """
        pairs = list(pairs)
        indices = self._index_pairs(other, pairs, min_word_count=ALIGNMENT_FOLD_COUNT)
        word_indices, word_ranks = indices[:, 0].unique(return_inverse=True)
        predictions = torch.empty_like(word_indices)
        for fold in range(ALIGNMENT_FOLD_COUNT):
            rotation = self._fit_rotation(other, indices[word_ranks % ALIGNMENT_FOLD_COUNT != fold])
            queries = self._unit_vectors[word_indices[fold::ALIGNMENT_FOLD_COUNT]] @ rotation
            _, matches = find_nearest_neighbours(queries, other._unit_vectors, 1)
            predictions[fold::ALIGNMENT_FOLD_COUNT] = matches[:, 0]
        correct_count = len(word_ranks[predictions[word_ranks] == indices[:, 1]].unique())
        return correct_count / len(word_indices), len(word_indices) / len({word.lower() for word, _ in pairs})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the vectors in word2vec's text format, which `curlrun.load_words` reads.

        Args:
            path: The output file.

        Example:
            >>> import tempfile
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     WordSpace(["cat"], [[1, 0.5]]).save(f"{directory}/vectors.txt")
            ...     Path(directory, "vectors.txt").read_text().splitlines()
            ['1 2', 'cat 1 0.5']
        """
        line_format = "%s" + " %.6g" * self.vectors.shape[1] + "\n"
        words = [re.sub(r"\s", "\u00a0", word) for word in self.words]  # an ASCII space would end the word
        with (
            write_atomically(Path(path)) as temporary_path,
            temporary_path.open("w", encoding="utf-8", newline="\n") as file,
        ):
            file.write(f"{len(self.words)} {self.vectors.shape[1]}\n")
            file.writelines(line_format % (word, *row.tolist()) for word, row in zip(words, self.vectors, strict=True))

    def _index_pairs(self, other: Self, pairs: Iterable[tuple[str, str]], min_word_count: int) -> Tensor:
        """Return the indices of the pairs of known words, with shape (pair_count, 2)."""
        indices = [(self._get_index(a), other._get_index(b)) for a, b in pairs if a in self and b in other]
        word_count = len({index for index, _ in indices})
        if word_count < min_word_count or self.vectors.shape[1] != other.vectors.shape[1]:
            raise CurlrunError(
                f"Alignment requires equal dimensions and pairs of known words for at least {min_word_count} distinct "
                f"first words; got dimensions {self.vectors.shape[1]} and {other.vectors.shape[1]}, and {word_count}."
            )
        return torch.tensor(indices)

    def _fit_rotation(self, other: Self, indices: Tensor) -> Tensor:
        """Return the orthogonal matrix that best maps the first words of the index pairs to the second."""
        u, _, vh = torch.linalg.svd(self._unit_vectors[indices[:, 0]].T @ other._unit_vectors[indices[:, 1]])
        return u @ vh

    def _get_index(self, word: str) -> int:
        if word not in self:
            raise CurlrunError(f"{word!r} is not in the vocabulary.")
        return self._indices[word.lower()]
