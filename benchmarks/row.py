"""One line of the benchmark's table, and how its two sides are timed."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import median
from typing import Any


@dataclass(frozen=True)
class Row:
    work: str
    unit: str
    baseline_seconds: float
    """Median seconds for one unit."""
    paracap_seconds: float
    evidence: str
    """That both did the same work."""

    def format_cells(self) -> list[str]:
        times = (f"{seconds:.3g} s {self.unit}" for seconds in (self.baseline_seconds, self.paracap_seconds))
        return [self.work, *times, f"{self.baseline_seconds / self.paracap_seconds:.1f}x", self.evidence]


@dataclass(frozen=True)
class Timed:
    seconds: float
    outputs: list[Any]


def time_interleaved[T](sides: list[Callable[[T], Any]], inputs: Iterable[T]) -> list[Timed]:
    """Each side on each input in turn, so that all meet the same machine. Medians over the inputs."""
    seconds: list[list[float]] = [[] for _ in sides]
    outputs: list[list[Any]] = [[] for _ in sides]
    for value in inputs:
        for number, side in enumerate(sides):
            start_time = time.perf_counter()
            outputs[number].append(side(value))
            seconds[number].append(time.perf_counter() - start_time)
    return [Timed(median(times), found) for times, found in zip(seconds, outputs, strict=True)]
