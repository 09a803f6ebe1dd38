"""Which images make up each batch. A global batch depends on the seed, the epoch and the step alone."""

from collections.abc import Iterator, Sequence
from itertools import batched, islice

import numpy as np

from paracap.data.records import Record, Split, Stream


def derive_seed(*numbers: int) -> int:
    """Derive one seed from `numbers`. Unlike their sum, it differs for (1, 2) and (2, 1)."""
    return int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1)[0])


def iter_global_batches(
    split: Split, size: int, *, seed: int, epoch: int, skip: int = 0
) -> Iterator[Sequence[Record]]:
    """Return an epoch's batches from index `skip`. The last may be short: no image is repeated to fill it."""
    if isinstance(split, Stream):
        records = split.iter_shuffled(derive_seed(seed, epoch))
    else:  # RandomState's results are frozen across numpy's releases; Generator's are not.
        records = (split[i] for i in np.random.RandomState(derive_seed(seed, epoch)).permutation(len(split)))
    return batched(islice(records, skip * size, None), size, strict=False)


def split_micro_batches(batch: Sequence[Record], *, rank: int, ranks: int, parts: int) -> list[list[Record]]:
    """Split this rank's part of `batch` into `parts` micro-batches, by text length. Some may be empty."""
    share = sorted(batch, key=lambda record: -sum(map(len, record.texts)))[rank::ranks]
    size = -(-len(share) // parts)
    return [share[part * size : (part + 1) * size] for part in range(parts)]


def limit_split(split: Split, count: int | None) -> Split:
    return split if count is None or count >= len(split) else list(islice(split, count))
