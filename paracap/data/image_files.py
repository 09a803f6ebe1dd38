"""Finding image files, missing files and duplicates, without decoding any."""

import logging
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path

from xxhash import xxh3_128_digest

from paracap.common.errors import warn_left_out
from paracap.common.plain_text import escape_unprintable
from paracap.data.fetch import is_url
from paracap.data.records import Record

logger = logging.getLogger(__name__)

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif"),
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}
UNSUPPORTED_SUFFIXES = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".iiq", ".nef", ".nrw", ".orf", ".pef", ".raf"),
    *(".raw", ".rw2", ".rwl", ".sr2", ".srw", ".x3f"),
    *(".dcm", ".dds", ".eps", ".exr", ".hdr", ".icns", ".ico", ".svg", ".svgz"),
    *(".j2k", ".jp2", ".jxl", ".jxr", ".mpo", ".pbm", ".pcx", ".psd", ".qoi", ".tga", ".xcf"),
)
MAX_LISTED_FILES = 50  # For each unsupported format.
PARTIAL_HASH_BYTES = 4096


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def is_hidden(name: str) -> bool:
    # Excel keeps `~$a.xlsx` beside an open `a.xlsx`.
    return name.startswith((".", "~$")) or name == "__MACOSX"


def normalize_file_name(name: str) -> str:
    """Normalize case and Unicode form, which Windows and macOS ignore or change in file names."""
    return unicodedata.normalize("NFC", name).lower()


def warn_of_unsupported(files: Iterable[str]) -> None:
    images = [file for file in files if file.lower().endswith(UNSUPPORTED_SUFFIXES)]
    by_format = defaultdict(list)
    for file in images:
        by_format[file.rpartition(".")[2].upper()].append(file)
    counts = ", ".join(f"{len(names):,} {name}" for name, names in by_format.items())
    warn_left_out(images, f"images in formats that must first be exported as JPEG or PNG ({counts})")
    for name, names in by_format.items() if len(images) > 1 else ():
        rest = f" and {len(names) - MAX_LISTED_FILES:,} more" if len(names) > MAX_LISTED_FILES else ""
        logger.warning(escape_unprintable(f"  {name}: {', '.join(names[:MAX_LISTED_FILES])}{rest}"))


def walk(directory: str | Path) -> Iterator[tuple[str, list[str]]]:
    """Yield each directory with its files, sorted, except hidden ones. Follow each symlink once."""
    visited = set()
    for parent, directories, files in os.walk(directory, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            directories.clear()
            continue
        visited.add(real)
        directories[:] = sorted(name for name in directories if not is_hidden(name))
        yield parent, sorted(name for name in files if not is_hidden(name))


def find_files(directory: Path) -> Iterator[str]:
    return (f"{parent}{os.sep}{name}" for parent, names in walk(directory) for name in names)


def get_file_size(path: str) -> int | None:
    """Return the size of `path` in bytes, or None if it does not exist."""
    try:
        return os.stat(path).st_size  # noqa: PTH116 (several times quicker, over a million files)
    except OSError, ValueError:
        return None


def find_missing_images(records: Iterable[Record]) -> list[Record]:
    """Return the records whose local file does not exist. Nothing is downloaded or decoded."""
    return [
        record
        for record in records
        if isinstance(record.image, str) and not is_url(record.image) and get_file_size(record.image) is None
    ]


def find_duplicate_files(sizes: Mapping[str, int]) -> dict[str, bytes]:
    """Return a digest for each duplicate file. Only files with equal partial hashes are read in full."""
    partial_hashes = {path: compute_partial_hash(path, sizes[path]) for path in _find_collisions(sizes)}
    digests = {
        path: partial_hashes[path] if sizes[path] <= PARTIAL_HASH_BYTES else hash_file(path)
        for path in _find_collisions(partial_hashes)
    }
    return {path: digests[path] for path in _find_collisions(digests)}


def compute_partial_hash(path: str, size: int) -> bytes:
    """Hash a file's `size` and its middle bytes, which is enough to distinguish two photos."""
    start = max(size - PARTIAL_HASH_BYTES, 0) // 2
    return hash_file(path, start, PARTIAL_HASH_BYTES) + size.to_bytes(8, "little")


def hash_file(path: str, start: int = 0, length: int = -1) -> bytes:
    """Hash `length` bytes of `path` from `start`. An unreadable file gets the hash of its path."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            file.seek(start)
            return xxh3_128_digest(file.read(length))
    except OSError, ValueError:
        return xxh3_128_digest(os.fsencode(path))


def _find_collisions(keys: Mapping[str, Hashable]) -> list[str]:
    counts = Counter(keys.values())
    return [path for path, key in keys.items() if counts[key] > 1]
