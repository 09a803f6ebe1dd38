"""Statistics and problems of a corpus, for `paracap data`."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from paracap.common.garbage_collection import pause_garbage_collection
from paracap.data.fetch import is_url
from paracap.data.image_files import find_duplicate_files, get_file_size
from paracap.data.records import Corpus, Record


@dataclass
class SplitStats:
    made: bool
    """Whether paracap chose the split."""
    partial: bool
    """Whether it is a public dataset's split, and not the whole of it."""
    images: int = 0
    texts: int = 0
    words: dict[str, int] = field(default_factory=dict)
    """The least, median, 95th-percentile and greatest number of words in a text."""
    remote_images: int = 0
    """Images given by URL, which are not checked."""
    missing_images: int = 0
    first_missing: list[str] = field(default_factory=list)
    duplicate_images: int = 0
    """Images that are, byte for byte, an earlier image of the split."""
    duplicate_texts: int = 0
    """Texts that their image already has."""


@dataclass
class CorpusStats:
    name: str
    layout: str
    dataset: str | None
    license: str | None
    fingerprint: str
    splits: dict[str, SplitStats]
    overlap: dict[str, int]
    """For each pair of splits, such as `train/test`, the number of images that are in both."""


@pause_garbage_collection()
def compute_stats(corpus: Corpus) -> CorpusStats:
    splits = {
        name: SplitStats(name in corpus.made_splits, name in corpus.partial_splits) for name in corpus.splits
    }
    images = {name: _count_records(records, splits[name]) for name, records in corpus.splits.items()}
    contents = _merge_duplicate_files(images)
    for name, split in splits.items():
        split.duplicate_images = split.images - len(contents[name])
    overlap = {f"{a}/{b}": len(contents[a] & contents[b]) for a, b in combinations(contents, 2)}
    return CorpusStats(
        corpus.name, corpus.layout, corpus.dataset, corpus.license, corpus.fingerprint, splits, overlap
    )


ImageKey = tuple[str | bytes, int | None]  # A path, URL or digest, and the size of a local file.


def _count_records(records: Iterable[Record], split: SplitStats) -> list[ImageKey]:
    lengths: Counter[int] = Counter()
    image_keys = []
    for record in records:
        image_keys.append(_get_image_key(record.image, split))
        lengths.update(
            text.count(" ") + 1 if "\n" not in text else len(text.split()) for text in record.texts
        )
        split.duplicate_texts += len(record.texts) - len(set(record.texts))
    split.images, split.texts = len(image_keys), lengths.total()
    percentiles = np.percentile(
        list(lengths), [0, 50, 95, 100], weights=list(lengths.values()), method="inverted_cdf"
    )
    split.words = dict(zip(("min", "median", "p95", "max"), map(int, percentiles), strict=True))
    return image_keys


def _get_image_key(image: str | bytes, split: SplitStats) -> ImageKey:
    if isinstance(image, bytes):
        split.missing_images += not image
        return xxh3_128_digest(image), None
    if is_url(image):
        split.remote_images += 1
        return image, None
    if (size := get_file_size(image)) is None:
        split.missing_images += 1
        split.first_missing = [*split.first_missing, image][:3]
    return image, size


def _merge_duplicate_files(images: dict[str, list[ImageKey]]) -> dict[str, set[Hashable]]:
    """Return each split's distinct images, with byte-identical files merged."""
    sizes = {path: size for seen in images.values() for path, size in seen if size and isinstance(path, str)}
    digests: dict[Any, Hashable] = dict(find_duplicate_files(sizes))
    return {name: {digests.get(image, image) for image, _ in seen} for name, seen in images.items()}
