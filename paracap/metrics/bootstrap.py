"""Corpus scores that can be resampled by image: confidence intervals and a paired test."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

RESAMPLE_COUNT = 1000
SEED = 0
SIGNIFICANCE = 0.05
TIE_TOLERANCE = 0.01  # In points. BLEU with no matching n-gram is slightly above 0, which is still a tie.


@dataclass(frozen=True)
class Measure:
    """A corpus score, held as a row of statistics for each image and a formula over their totals."""

    rows: np.ndarray  # (images, statistics)
    formula: Callable[[np.ndarray], np.ndarray]  # (statistics, ...) -> (...)

    @classmethod
    def from_image_scores(cls, per_image: np.ndarray) -> Measure:
        return cls(per_image[:, None], lambda totals: totals[0] / len(per_image))

    def compute_score(self) -> float:
        """Return the score, x100."""
        return 100 * float(self.formula(self.rows.sum(axis=0)))

    def compute_resampled_scores(self) -> np.ndarray:
        """Return the score on each resample. Measures with equal image counts get the same resamples."""
        rng, size = np.random.default_rng(SEED), len(self.rows)
        draws = (np.bincount(rng.integers(size, size=size), minlength=size) for _ in range(RESAMPLE_COUNT))
        return 100 * self.formula(np.stack([draw @ self.rows for draw in draws], axis=1))


@dataclass(frozen=True)
class Difference:
    """One system's score minus another's, in points."""

    difference: float
    interval: tuple[float, float]
    p_value: float
    """Two-sided. The null hypothesis is that the systems are equally good."""


def compute_interval(measure: Measure) -> tuple[float, float]:
    return _compute_percentile_interval(measure.compute_resampled_scores())


def compare_measures(a: Measure, b: Measure) -> Difference:
    interval = _compute_percentile_interval(a.compute_resampled_scores() - b.compute_resampled_scores())
    return Difference(a.compute_score() - b.compute_score(), interval, compute_p_value(a, b))


def compute_p_value(a: Measure, b: Measure) -> float:
    """Return the p-value of a paired permutation test, which swaps the outputs of `a` and `b` per image.

    Unlike a bootstrap p-value, it is valid on few images: with five, it is at least 0.06.
    """
    row_deltas = (b.rows - a.rows)[(a.rows != b.rows).any(axis=1)]
    swaps: Iterator[np.ndarray]
    if 2 ** len(row_deltas) <= RESAMPLE_COUNT:
        swaps = map(np.array, product((0.0, 1.0), repeat=len(row_deltas)))
    else:
        random = np.random.default_rng(SEED)
        # The first permutation is the identity.
        swaps = (random.integers(2, size=len(row_deltas)) * (n > 0) for n in range(RESAMPLE_COUNT + 1))
    total_deltas = np.stack([swap @ row_deltas for swap in swaps], axis=1)
    first, second = a.rows.sum(axis=0)[:, None] + total_deltas, b.rows.sum(axis=0)[:, None] - total_deltas
    differences = 100 * np.abs(a.formula(first) - b.formula(second))
    return float(np.mean(differences >= differences[0] - TIE_TOLERANCE))


def _compute_percentile_interval(samples: np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(samples, [2.5, 97.5])
    return float(low), float(high)
