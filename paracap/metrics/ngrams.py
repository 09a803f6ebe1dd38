"""Counting n-grams, and finding those that candidates share with references, with vectorized operations.

An n-gram is identified by a 64-bit hash of its words, so counts from different corpora can be matched.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from xxhash import xxh3_64_intdigest

ORDERS = 4
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Counts:
    """A sparse matrix of the n-gram counts of one order. A document is a text, or an image's references."""

    hashes: np.ndarray
    """The distinct n-grams, sorted. `ngram` indexes this."""
    document: np.ndarray
    ngram: np.ndarray
    count: np.ndarray
    """With `document` and `ngram`, the table's entries, sorted by document and then by n-gram."""

    @classmethod
    def from_hashes(cls, documents: np.ndarray, hashes: np.ndarray) -> Counts:
        distinct, ngrams = np.unique(hashes, return_inverse=True)
        cells, count = np.unique(documents * len(distinct) + ngrams, return_counts=True)
        document, ngram = np.divmod(cells, len(distinct))
        return cls(distinct, document, ngram, count)

    def lookup(self, document: np.ndarray, ngram: np.ndarray) -> np.ndarray:
        width = len(self.hashes)
        return lookup(self.document * width + self.ngram, self.count, document * width + ngram, default=0)


@dataclass(frozen=True)
class Overlap:
    """For one order, a row for each distinct n-gram of the candidate in each (candidate, reference) pair."""

    counts: Counts
    pair: np.ndarray
    entry: np.ndarray
    """The index in `counts` of the candidate's n-gram."""
    reference_count: np.ndarray


class Comparison:
    """Tokenized candidates, each paired with every reference of its image.

    Texts are numbered candidates first, then references. By default candidate i belongs to image i.
    """

    def __init__(
        self, candidates: Sequence[str], references: Sequence[Sequence[str]], images: np.ndarray | None = None
    ) -> None:
        self.size = len(candidates)
        sizes = np.array([len(group) for group in references])
        starts = self.size + np.cumsum(sizes) - sizes
        if images is not None:
            starts, sizes = starts[images], sizes[images]
        self.candidate, self.reference = _concatenate_ranges(starts, sizes)  # The two texts of each pair.
        self.lengths, words = hash_words([*candidates, *chain.from_iterable(references)])
        self.overlaps = [
            self._compute_overlap(Counts.from_hashes(*order)) for order in iter_ngrams(self.lengths, words)
        ]

    def _compute_overlap(self, counts: Counts) -> Overlap:
        bounds = np.searchsorted(counts.document, np.arange(self.size + 1))
        pair, entry = _concatenate_ranges(bounds[self.candidate], np.diff(bounds)[self.candidate])
        return Overlap(counts, pair, entry, counts.lookup(self.reference[pair], counts.ngram[entry]))


def hash_words(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the word count of each text, and the concatenated hashes of all words."""
    lengths = np.fromiter((len(text.split()) for text in texts), np.int64)
    words = map(str.encode, chain.from_iterable(map(str.split, texts)))
    return lengths, np.fromiter(map(xxh3_64_intdigest, words), np.uint64)


def iter_ngrams(lengths: np.ndarray, words: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the text index and the hash of every n-gram, for each order from 1 to `ORDERS`."""
    text = np.repeat(np.arange(len(lengths)), lengths)
    hashes = words
    for last in range(ORDERS):
        first_text = text[: len(hashes)]
        within_one_text = first_text == text[last:]
        yield first_text[within_one_text], hashes[within_one_text]
        hashes = hashes[:-1] * _HASH_MULTIPLIER + words[last + 1 :]


def lookup(sorted_keys: np.ndarray, values: np.ndarray, queries: np.ndarray, *, default: int) -> np.ndarray:
    if not len(sorted_keys):
        return np.full(len(queries), default)
    indices = np.searchsorted(sorted_keys, queries).clip(max=len(sorted_keys) - 1)
    return np.where(sorted_keys[indices] == queries, values[indices], default)


def _concatenate_ranges(starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate ranges. Return each element's range index and its value."""
    range_index = np.repeat(np.arange(len(sizes)), sizes)
    return range_index, np.arange(len(range_index)) + (starts - np.cumsum(sizes) + sizes)[range_index]
