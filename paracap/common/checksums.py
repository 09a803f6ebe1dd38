"""Checksums of weights. safetensors validates only sizes, so corrupt tensor data would load.

A model's checksum is in the file's metadata, which any program that saves new weights replaces.
"""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open
from xxhash import xxh3_128

from paracap.common.errors import UserError

KEY = "paracap_xxh3"
MANIFEST = "manifest.json"


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def copy_with_checksum(source: Path, target: Path) -> None:
    """Copy `source` with a checksum in its header. `save_file` would order the metadata randomly."""
    with source.open("rb") as weights, target.open("wb") as copy:
        header = json.loads(weights.read(int.from_bytes(weights.read(8), "little")))
        metadata = header.get("__metadata__", {}) | {KEY: _hash_tensor_data(source)}
        header["__metadata__"] = dict(sorted(metadata.items()))
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)  # Tensor data is aligned to 8 bytes.
        copy.write(len(text).to_bytes(8, "little") + text)
        shutil.copyfileobj(weights, copy, 1 << 24)


def check_weights(directory: Path) -> None:
    """Raise `UserError` unless the weights match their own checksums and those of a checkpoint's manifest."""
    checksums = {}
    with suppress(OSError, ValueError, KeyError, TypeError):
        checksums = dict(json.loads((directory / MANIFEST).read_bytes())["checksums"])
    for path in directory.glob("*.safetensors"):
        if not (path.name.startswith("model") or path.name in checksums):  # It is never loaded.
            continue
        matches_manifest = path.name not in checksums or checksums[path.name] == compute_checksum(path)
        if not (matches_manifest and _has_valid_checksum(path)):
            raise UserError(
                f"{path} is corrupt. Copy or download it again. In a run directory, delete results.json and "
                "repeat the training command, which exports the model from the checkpoint again."
            )


def _has_valid_checksum(path: Path) -> bool:
    try:
        with safe_open(path, "numpy") as weights:
            expected = (weights.metadata() or {}).get(KEY)
    except SafetensorError:
        return False
    return not expected or expected == _hash_tensor_data(path)


def _hash_tensor_data(path: Path) -> str:
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        file.seek(header_size, os.SEEK_CUR)
        return hashlib.file_digest(file, xxh3_128).hexdigest()
