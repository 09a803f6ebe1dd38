"""Corpus BLEU (Papineni et al. 2002), with the closest reference length in the brevity penalty."""

from functools import partial

import numpy as np

from paracap.metrics.bootstrap import Measure
from paracap.metrics.ngrams import ORDERS, Comparison, Overlap


def compute_bleu(comparison: Comparison) -> dict[str, Measure]:
    lengths = comparison.lengths[: comparison.size]
    columns = [lengths, _find_closest_reference_lengths(comparison)]
    for order, overlap in enumerate(comparison.overlaps):
        columns += [_count_clipped_matches(overlap, comparison.size), np.maximum(lengths - order, 0)]
    rows = np.stack(columns, axis=1, dtype=float)
    return {
        f"bleu{order}": Measure(rows, partial(_compute_from_totals, order)) for order in range(1, ORDERS + 1)
    }


def _compute_from_totals(order: int, totals: np.ndarray) -> np.ndarray:
    length_ratio = _compute_ratio(totals[0], totals[1])
    precisions = _compute_ratio(totals[2::2], totals[3::2])[:order]
    return precisions.prod(axis=0) ** (1 / order) * np.exp(np.minimum(1 - 1 / length_ratio, 0))


def _compute_ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide with the COCO toolkit's epsilons, which affect the score when an order has no match."""
    return (numerator + 1e-15) / (denominator + 1e-9)


def _count_clipped_matches(overlap: Overlap, candidates: int) -> np.ndarray:
    """Count each candidate's n-grams, clipped to their maximum count in any one reference."""
    counts = overlap.counts
    allowed = np.zeros_like(counts.count)
    np.maximum.at(allowed, overlap.entry, overlap.reference_count)
    return np.bincount(counts.document, np.minimum(counts.count, allowed), minlength=candidates)[:candidates]


def _find_closest_reference_lengths(comparison: Comparison) -> np.ndarray:
    """Return the closest reference length for each candidate. A tie goes to the shorter reference."""
    lengths = comparison.lengths[comparison.reference]
    gaps = np.abs(lengths - comparison.lengths[comparison.candidate])
    best_first = np.lexsort((lengths, gaps, comparison.candidate))
    return lengths[best_first][np.searchsorted(comparison.candidate, np.arange(comparison.size))]
