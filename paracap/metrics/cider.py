"""CIDEr-D (Vedantam et al. 2015): agreement with the references, where rare n-grams count most."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from paracap.metrics.ngrams import Comparison, Counts, Overlap, hash_words, iter_ngrams, lookup

LENGTH_SIGMA = 6.0


class Cider:
    """Holds the document frequencies of a corpus of tokenized references, one group for each image."""

    def __init__(self, references: Sequence[Sequence[str]]) -> None:
        self.images = len(references)
        image_of = np.repeat(np.arange(self.images), [len(group) for group in references])
        orders = iter_ngrams(*hash_words(list(chain.from_iterable(references))))
        self.frequencies = [
            _count_document_frequencies(Counts.from_hashes(image_of[text], hashes)) for text, hashes in orders
        ]

    def __call__(self, comparison: Comparison) -> np.ndarray:
        """Each candidate's score, from 0 to 10."""
        gaps = comparison.lengths[comparison.candidate] - comparison.lengths[comparison.reference]
        return self.compute_similarity(comparison, compute_length_penalty(gaps))

    def compute_similarity(
        self, comparison: Comparison, pair_weights: np.ndarray | float = 1.0
    ) -> np.ndarray:
        """Return each candidate's score with `pair_weights`, one per reference, as the length penalty."""
        similarities = [
            _compute_cosines(comparison, overlap, self._compute_idf(order, overlap.counts.hashes))
            for order, overlap in enumerate(comparison.overlaps)
        ]
        per_pair = 10 * np.mean(similarities, axis=0) * pair_weights
        return np.bincount(comparison.candidate, per_pair) / np.bincount(comparison.candidate)

    def _compute_idf(self, order: int, hashes: np.ndarray) -> np.ndarray:
        known, images = self.frequencies[order]
        return np.log(self.images / lookup(known, images, hashes, default=1))


def _count_document_frequencies(counts: Counts) -> tuple[np.ndarray, np.ndarray]:
    """Return n-grams with their document frequencies. Frequency 1 is omitted, since it is the default."""
    images = np.bincount(counts.ngram)
    return counts.hashes[images > 1], images[images > 1]


def _compute_cosines(comparison: Comparison, overlap: Overlap, weights: np.ndarray) -> np.ndarray:
    """Return each pair's cosine of weighted counts, with the candidate's clipped to the reference's."""
    counts = overlap.counts
    squared = weights[counts.ngram] ** 2
    text_count = len(comparison.lengths)
    norms = np.sqrt(np.bincount(counts.document, counts.count**2 * squared, minlength=text_count))
    clipped = np.minimum(counts.count[overlap.entry], overlap.reference_count)
    products = clipped * overlap.reference_count * squared[overlap.entry]
    scale = norms[comparison.candidate] * norms[comparison.reference]
    return np.bincount(overlap.pair, products, minlength=len(scale)) / np.where(scale > 0, scale, 1)


def compute_length_penalty(gaps: np.ndarray) -> np.ndarray:
    """Return the factor for candidates that are `gaps` words longer or shorter than their references."""
    return np.exp(-(gaps**2) / (2 * LENGTH_SIGMA**2))
