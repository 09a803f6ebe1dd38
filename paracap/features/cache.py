"""A frozen encoder's output for each image, computed once and shared between runs."""

import json
import random
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from statistics import fmean

import torch
import xxhash
from PIL import Image
from safetensors.torch import load, save

from paracap.common.files import require_space
from paracap.common.locations import get_cache_directory
from paracap.data.images import read_image
from paracap.data.records import Record, Split, Stream, UnreadableImage
from paracap.features.store import FeatureStore
from paracap.models.backend import Backend, Features, ImageInputs
from paracap.models.precision import autocast

VERSION = 4  # Raise it when the same image file would be read into other pixels, or stored in another form.
SAMPLE_SIZE = 16


class FeatureCache:
    def __init__(self, backend: Backend, precision: str, kernels: str = ""):
        """`precision` is that of autocast. Weights in half precision compute in their own."""
        in_fp32 = next(backend.get_components().vision.parameters()).dtype == torch.float32
        self.backend, self.precision = backend, precision if in_fp32 else "fp32"
        # In fp32, packed layers differ from plain ones by too little to keep two copies.
        variant = "" if in_fp32 and kernels == "packed" else kernels
        self.store = FeatureStore(
            get_cache_directory("features") / _hash_encoder(backend, self.precision + variant)
        )
        backend.model.eval()

    @staticmethod
    def key(image_file: bytes) -> bytes:
        return xxhash.xxh3_128_digest(image_file)

    @torch.no_grad()
    def estimate_entry_bytes(self, split: Split) -> int:
        """Return the mean size of an entry. If it depends on the image, a sample of `split` is read."""
        blank = self.backend.create_dummy_inputs()
        entry_bytes = len(self._serialize(*self.backend.encode([blank])))
        blank_size = blank["pixel_values"].numel()
        if self.backend.prepare(Image.new("RGB", (1024, 128)))["pixel_values"].numel() == blank_size:
            return entry_bytes
        input_sizes = []
        for record in _sample_records(split):
            with suppress(UnreadableImage):
                image = read_image(record.image, size=self.backend.image_size)
                input_sizes.append(self.backend.prepare(image)["pixel_values"].numel())
        return round(entry_bytes * fmean(input_sizes or [blank_size]) / blank_size)  # They are proportional.

    def has_room(self, split: Split) -> bool:
        return len(split) * self.estimate_entry_bytes(split) < shutil.disk_usage(self.store.directory).free

    def check_space(self, split: Split, image_count: int) -> None:
        """Raise `UserError` unless the disk has room for `image_count` images like those of `split`."""
        require_space(
            (image_count - len(self.store)) * self.estimate_entry_bytes(split),
            self.store.directory,
            f"Caching the features of {image_count:,} images",
            "set PARACAP_CACHE, or give --cache_features false",
        )

    def get(self, key: bytes) -> Features | None:
        """Return the stored features on the CPU, or None. Thread-safe."""
        return load(entry) if (entry := self.store.get(key)) else None

    @torch.no_grad()
    def encode(self, inputs: Mapping[bytes, ImageInputs]) -> dict[bytes, Features]:
        """Encode and store the missing `inputs`. All are read back, so that a miss equals a hit."""
        if missing := [key for key in inputs if self.store.get(key) is None]:
            with autocast(self.precision, self.backend.device):
                encoded = self.backend.encode([inputs[key] for key in missing])
            self.store.add(dict(zip(missing, map(self._serialize, encoded), strict=True)))
        found = {key: features for key in inputs if (features := self.get(key))}
        if len(found) < len(inputs):
            raise OSError(
                f"The feature cache in {self.store.directory} does not keep what is written. Delete it."
            )
        return found

    def _serialize(self, features: Features) -> bytes:
        dtype = torch.float32 if self.precision == "fp32" else torch.float16
        tensors = {name: x.to(dtype) if x.dtype == torch.float32 else x for name, x in features.items()}
        return save(
            {name: x.cpu().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
        )


def _sample_records(split: Split) -> Iterable[Record]:
    if isinstance(split, Stream):
        return islice(split, SAMPLE_SIZE)
    return (
        split[index] for index in random.Random(0).sample(range(len(split)), min(SAMPLE_SIZE, len(split)))
    )


def _hash_encoder(backend: Backend, precision: str) -> str:
    """Hash everything that the features depend on, except the image."""
    settings = [VERSION, backend.get_encoder_settings(), precision, backend.device.type]
    digest = xxhash.xxh3_128(json.dumps(settings, sort_keys=True, default=str).encode())
    for name, weight in sorted(backend.get_components().vision.state_dict().items()):
        if not name.startswith("pooler."):  # Unused, and random where the checkpoint has none.
            digest.update(weight.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
