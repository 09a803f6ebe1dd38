"""Detecting whether a model was trained on an image, by its id or by a perceptual hash."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from hashlib import shake_128
from itertools import batched
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from PIL import Image
from safetensors import SafetensorError
from safetensors.numpy import load_file, save
from xxhash import xxh3_64_intdigest

from paracap.common.errors import UserError
from paracap.common.files import stage_path
from paracap.data.images import read_image
from paracap.data.read_ahead import read_ahead
from paracap.data.records import Record, UnreadableImage

# In safetensors format, with a suffix that model loaders ignore.
FILE_NAME = "seen_images.fingerprints"
KEY_BYTES = 64
MAX_DISTANCE = 40  # Bits of 512 by which the keys of two copies of one image may differ.
PREFILTER_DISTANCE = 20  # Of the first 64 bits. Copies are far below it, and nearly all others above.
SIDE, FREQUENCIES = 48, 24
READ_THREADS = 8

FLICKR_NAME = re.compile(r"(\d+)_[0-9a-f]{10}(?:_[a-z])?|([1-9]\d{7,10})")
COCO_NAME = re.compile(r"(?:COCO_[a-z]+\d{4}_)?0{6}(\d{6})")


def get_photo_id(record_id: str, dataset: str | None = None) -> str:
    """Return an id for the photo that is the same in every dataset that contains it.

    Flickr's and COCO's file names are known by their form. Any other id, such as `1` or `IMG_0001`,
    means something only within `dataset`; without one it gives the empty string, which matches nothing.
    """
    name = re.sub(r"^.*/|\.jpe?g$", "", record_id, flags=re.IGNORECASE)
    if coco := COCO_NAME.fullmatch(name):
        return f"coco/{int(coco[1])}"
    if flickr := FLICKR_NAME.fullmatch(name):
        return f"flickr/{flickr[1] or flickr[2]}"
    return f"{'flickr' if dataset == 'flickr30k' else dataset}/{record_id}" if dataset else ""


def compute_content_key(image: Image.Image) -> bytes:
    """Return a 512-bit perceptual hash of an RGB image, stable under resizing and re-encoding.

    Each bit says on which side of a fixed random plane the image's low spatial frequencies lie, so the
    share of bits in which two keys differ measures the angle between the two images.
    """
    small = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=3).convert("YCbCr")
    channels = np.asarray(small, dtype=np.float32).transpose(2, 0, 1) - 127.5  # (3, SIDE, SIDE)
    cosines, planes = _build_projections()
    spectrum = cosines @ channels @ cosines.T  # (3, FREQUENCIES, FREQUENCIES)
    return np.packbits(np.einsum("bf,f->b", planes, spectrum.ravel()) > 0).tobytes()


@cache
def _build_projections() -> tuple[np.ndarray, np.ndarray]:
    steps = np.arange(FREQUENCIES)
    cosines = np.cos(np.pi * np.outer(steps, np.arange(SIDE) + 0.5) / SIDE)
    # Without this weighting, the lowest frequencies, which unrelated images share, would decide every bit.
    luma = np.hypot(*np.meshgrid(steps, steps)) + 0.02
    chroma = 2 * luma * (luma < 16)  # JPEG keeps little fine colour.
    weights = np.stack([luma, chroma, chroma]).ravel()
    # From a hash, since saved keys must outlive any change to NumPy's generators.
    noise = np.frombuffer(shake_128(b"paracap").digest(8 * KEY_BYTES * weights.size), np.uint8) - 127.5
    return cosines.astype(np.float32), (noise.reshape(-1, weights.size) * weights).astype(np.float32)


class Match(NamedTuple):
    """Whether the record `record_id` is a training image, by each of the two checks."""

    record_id: str
    by_id: bool
    by_content: bool

    @property
    def is_seen(self) -> bool:
        return self.by_id or self.by_content


class SeenImages:
    """The images that a model was trained on, kept as hashes only, since they are published with it."""

    def __init__(self) -> None:
        self._ids: set[int] = set()
        self._keys: set[bytes] = set()
        self._words = np.empty((KEY_BYTES // 8, 0), np.uint64)

    def add_ids(self, ids: Iterable[str], dataset: str | None = None) -> None:
        photos = (get_photo_id(record_id, dataset) for record_id in ids)
        self._ids.update(xxh3_64_intdigest(photo.encode()) for photo in photos if photo)

    def add_content(self, keys: Iterable[bytes]) -> None:
        self._keys.update(keys)

    def update(self, other: SeenImages) -> None:
        self._ids |= other._ids
        self._keys |= other._keys

    def has_id(self, record_id: str, dataset: str | None = None) -> bool:
        return xxh3_64_intdigest(get_photo_id(record_id, dataset).encode()) in self._ids

    def has_content(self, key: bytes) -> bool:
        if self._words.shape[1] != len(self._keys):
            self._words = self._build_key_table().view(np.uint64).T.copy()  # (8, images)
        query = np.frombuffer(key, np.uint64)[:, None]
        near = np.flatnonzero(np.bitwise_count(self._words[0] ^ query[0]) <= PREFILTER_DISTANCE)
        return bool((np.bitwise_count(self._words[:, near] ^ query).sum(axis=0) <= MAX_DISTANCE).any())

    def match_records(self, records: Iterable[Record], dataset: str | None, side: int) -> Iterator[Match]:
        """Check each record against the training images. `side` is passed to `read_image` as `size`."""

        def compute_key(record: Record) -> tuple[str, bytes | None]:
            try:
                return record.id, compute_content_key(read_image(record.image, size=side))
            except UnreadableImage:  # Evaluation reports it.
                return record.id, None

        for keys in read_ahead(compute_key, batched(records, READ_THREADS, strict=False), READ_THREADS):
            for record_id, key in keys:
                yield Match(record_id, self.has_id(record_id, dataset), bool(key and self.has_content(key)))

    def _build_key_table(self) -> np.ndarray:
        return np.frombuffer(b"".join(sorted(self._keys)), np.uint8).reshape(-1, KEY_BYTES)

    def save(self, directory: Path) -> None:
        with stage_path(directory / FILE_NAME) as partial:
            partial.write_bytes(
                save({"ids": np.array(sorted(self._ids), np.uint64), "keys": self._build_key_table()})
            )

    @classmethod
    def load(cls, directory: Path) -> Self | None:
        """Return the fingerprints in `directory`, or None if it has none."""
        path = directory / FILE_NAME
        if not path.is_file():
            return None
        seen = cls()
        try:
            arrays = load_file(path)
            seen._ids, seen._keys = set(arrays["ids"].tolist()), {key.tobytes() for key in arrays["keys"]}
        except (SafetensorError, KeyError) as error:
            raise UserError(
                f"{path} is corrupt. Restore it, or delete it to skip the leakage check."
            ) from error
        return seen
