"""Zip archives of the images of hosts that are known to refuse requests for single images."""

import os
import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

from paracap.data.downloading import DownloadFailed
from paracap.data.records import UnreadableImage


class ImageArchives(NamedTuple):
    url_prefix: str
    """The start of the URL of every image in the archives, without the scheme."""
    urls: tuple[str, ...]
    approximate_size: int
    """The total in bytes, for a server that sends no Content-Length."""
    probe_url: str
    """An image that exists. If it is served, a refusal concerns one file and not the host."""


IMAGE_ARCHIVES = (
    ImageArchives(  # Visual Genome, whose photos the Stanford paragraphs describe.
        url_prefix="cs.stanford.edu/people/rak248/VG_100K",
        urls=(
            "https://cs.stanford.edu/people/rak248/VG_100K_2/images.zip",
            "https://cs.stanford.edu/people/rak248/VG_100K_2/images2.zip",
        ),
        approximate_size=14 * 10**9,
        probe_url="https://cs.stanford.edu/people/rak248/VG_100K/2356347.jpg",
    ),
)


def find_image_archives(url: str) -> ImageArchives | None:
    """Return the archives that contain the image at `url`, if any are known."""
    for archives in IMAGE_ARCHIVES:
        if url.partition("://")[2].startswith(archives.url_prefix) and url not in archives.urls:
            return archives
    return None


def extract_image(url: str, archive_paths: Sequence[Path], target: Path) -> None:
    """Write the archive member that has the file name of `url` to `target`."""
    file_name = url.rpartition("/")[2]
    for path in archive_paths:
        try:
            archive, members = _open_archive(path, path.stat().st_mtime_ns, os.getpid())
            if file_name in members:
                target.write_bytes(archive.read(members[file_name]))
                return
        except (BadZipFile, zlib.error, EOFError) as error:
            raise DownloadFailed(
                f"Cannot read {path}: {error}. Delete it and run again to download it again."
            ) from error
    raise UnreadableImage(f"{url} is not in {' or '.join(path.name for path in archive_paths)}.")


@cache
def _open_archive(path: Path, modified_ns: int, process_id: int) -> tuple[ZipFile, dict[str, str]]:
    """Open `path` once per version and process, because forked workers must not share a file offset."""
    archive = ZipFile(path)
    return archive, {name.rpartition("/")[2]: name for name in archive.namelist()}
