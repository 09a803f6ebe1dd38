"""Training statistics: counts of images and texts, which checkpoints hold, and running means."""

import json
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from paracap.common import distributed
from paracap.common.files import write_json
from paracap.data.leakage import SeenImages
from paracap.features.batches import Batch

FILE_NAME = "ledger.json"


@dataclass
class TrainingStats:
    seen: SeenImages = field(default_factory=SeenImages)
    unreadable: dict[str, str] = field(default_factory=dict)
    """The error message for each image id."""
    texts: int = 0
    truncated: int = 0
    seconds: float = 0.0

    def record_batch(self, batch: Batch, truncated_count: int, id_space: str | None) -> None:
        self.unreadable |= batch.unreadable
        # Images have content keys in the first epoch only, so each is counted once.
        if examples := [example for example in batch.examples if example.content_key]:
            self.seen.add_ids((example.record.id for example in examples), id_space)
            self.seen.add_content(example.content_key for example in examples)
            self.texts += sum(map(len, batch.texts))
            self.truncated += truncated_count

    def merge(self, other: TrainingStats) -> None:
        self.seen.update(other.seen)
        self.unreadable |= other.unreadable
        self.texts += other.texts
        self.truncated += other.truncated

    def save_counts(self, directory: Path) -> None:
        """Write everything but `seen`, which is one of the model's files."""
        write_json(directory / FILE_NAME, {key: value for key, value in vars(self).items() if key != "seen"})

    @classmethod
    def load(cls, directory: Path) -> TrainingStats:
        counts = json.loads((directory / FILE_NAME).read_bytes())
        return cls(SeenImages.load(directory) or SeenImages(), **counts)


@dataclass
class StatsCollector:
    total: TrainingStats
    """Of all processes, up to the last `sync`."""
    pending: TrainingStats = field(default_factory=TrainingStats)
    """Of this process, since the last `sync`."""
    sync_time: float = field(default_factory=time.monotonic)

    def sync(self) -> TrainingStats:
        """Merge every process's `pending` into `total`, and return that. Every process must call it."""
        for stats in distributed.gather(self.pending):
            self.total.merge(stats)
        self.total.seconds += time.monotonic() - self.sync_time
        self.pending, self.sync_time = TrainingStats(), time.monotonic()
        return self.total


class RunningMeans:
    """Means of training metrics between two log entries, over all processes."""

    def __init__(self) -> None:
        self._entries: list[tuple[str, float, int]] = []

    def add(self, name: str, total: float, count: int) -> None:
        """Record `count` values of the metric `name` whose sum is `total`."""
        self._entries.append((name, total, count))

    def pop_means(self) -> dict[str, float]:
        """Return the mean of each metric that has values, and reset. Every process must call it."""
        sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        for entries in distributed.gather(self._entries):
            for name, total, count in entries:
                sums[name] += total, count
        self._entries = []
        return {name: float(total / count) for name, (total, count) in sums.items() if count}
