"""Extracting an archive into the cache. Unlike the cache of `datasets`, this detects a changed archive."""

import logging
import tarfile
import zipfile
import zlib
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from paracap.common.errors import UserError
from paracap.common.files import require_space
from paracap.common.locations import get_cache_directory
from paracap.data.fetch import create_once

logger = logging.getLogger(__name__)

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")


class DamagedArchive(UserError):
    def __init__(self, archive: Path, cause: Exception):
        super().__init__(f"Cannot unpack {archive}: {cause}. If it is incomplete, download it again.")
        self.archive = archive


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES)


def compute_cache_key(*files: Path, also: object = None) -> str:
    """Return a cache key that changes with the path, size or mtime of `files`, and with `also`."""
    states = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return xxh3_128_hexdigest(repr((states, also)).encode())


def extract_cached(archive: Path) -> Path:
    return create_once(
        get_cache_directory("unpacked") / compute_cache_key(archive),
        lambda directory: _extract(archive, directory),
    )


def _extract(archive: Path, directory: Path) -> None:
    logger.info(f"Unpacking {archive.name} into {directory.parent}")
    directory.mkdir()
    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                _check_members(
                    {member.filename: member.file_size for member in zipped.infolist()}, archive, directory
                )
                zipped.extractall(directory)
        else:
            with tarfile.open(archive) as tarred:
                files = [member for member in tarred if member.isfile()]  # No links, no devices.
                _check_members({member.name: member.size for member in files}, archive, directory)
                tarred.extractall(directory, files, filter="data")
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise DamagedArchive(archive, error) from error


def _check_members(sizes: dict[str, int], archive: Path, directory: Path) -> None:
    for name in sizes:
        if name.startswith("/") or ".." in name.split("/"):
            raise UserError(f"{archive} would write outside its directory ({name}), so it was not unpacked.")
    hint = "set PARACAP_CACHE to a directory on another disk"
    require_space(sum(sizes.values()), directory, f"Unpacking {archive}", hint)
