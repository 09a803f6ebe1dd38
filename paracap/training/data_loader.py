"""The training data loader and its collator."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import ceil
from typing import Any

from PIL import Image

from paracap.common import distributed
from paracap.config.data import AugmentationSettings
from paracap.data.augment import augment_image
from paracap.data.records import Record, Split
from paracap.data.sampler import iter_global_batches, split_micro_batches
from paracap.features.batches import Batch, BatchReader, build_targets
from paracap.models.backend import Backend, Targets


@dataclass(frozen=True)
class CaptionCollator:
    """Tokenizes a batch's texts, and returns the keyword arguments of `CaptioningModel.forward`."""

    backend: Backend
    max_target_length: int

    def __call__(self, batch: Batch) -> dict[str, Any]:
        if not batch.examples:  # A process without images must still take part in the gradient reduction.
            return {"batch": batch, "labels": Targets.create_eos_only(self.backend), "weights": [0.0]}
        labels = build_targets(batch.records, self.backend, self.max_target_length)
        return {"batch": batch, "labels": labels, "weights": [1.0] * len(labels.token_ids)}


@dataclass
class CaptionDataLoader:
    """Yields this process's `accumulation_steps` batches of each update. A batch may be empty.

    Unlike with torch's `DataLoader`, the order depends only on the seed, the epoch and the step, also for a
    stream, and no image is repeated to fill the last batch.
    """

    dataset: Split
    reader: BatchReader
    collate_fn: Callable[[Batch], dict[str, Any]]
    augmentation: AugmentationSettings
    global_batch_size: int
    accumulation_steps: int
    seed: int
    epoch: int = 0
    skipped_updates: int = 0

    def __len__(self) -> int:
        return ceil(len(self.dataset) / self.global_batch_size) * self.accumulation_steps

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[dict[str, Any]]:
        updates = iter_global_batches(
            self.dataset, self.global_batch_size, seed=self.seed, epoch=self.epoch, skip=self.skipped_updates
        )
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        shard = {"rank": rank, "ranks": world_size, "parts": self.accumulation_steps}
        groups = (group for records in updates for group in split_micro_batches(records, **shard))
        transform = self._transform_image if self.augmentation.augments else None
        return map(self.collate_fn, self.reader.read(groups, identify=self.epoch == 0, augment=transform))

    def _transform_image(self, image: Image.Image, record: Record) -> Image.Image:
        return augment_image(image, self.augmentation, seed=self.seed, epoch=self.epoch, id=record.id)
