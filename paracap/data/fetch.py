"""Downloading a file once, whole, into the cache."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock
from xxhash import xxh3_128_hexdigest

from paracap.common.errors import UserError
from paracap.common.files import require_space, stage_path
from paracap.common.locations import get_cache_directory
from paracap.data.downloading import DownloadFailed, HostRefused, download, get_content_length
from paracap.data.image_archives import ImageArchives, extract_image, find_image_archives
from paracap.data.records import UnreadableImage

logger = logging.getLogger(__name__)


def is_url(name: str) -> bool:
    return name[:8].lower().startswith(("http://", "https://"))


def fetch(image: str) -> Path:
    """Return the local file for a path or URL. Threads and processes may fetch one URL concurrently."""
    if not is_url(image):
        return Path(image)
    url = apply_mirror(image)
    if archives := find_image_archives(image):
        return create_once(_get_cache_path(url), lambda partial: _download_or_extract(url, archives, partial))
    return create_once(_get_cache_path(url), lambda partial: download(url, partial))


def _download_or_extract(url: str, archives: ImageArchives, target: Path) -> None:
    """Download one image, or take it from `archives` once its host has refused single images."""
    paths = [_get_cache_path(apply_mirror(archive_url)) for archive_url in archives.urls]
    if not all(path.exists() for path in paths):
        try:
            download(url, target, probe_url=apply_mirror(archives.probe_url))
            return
        except HostRefused as cause:
            with FileLock(paths[0].with_name(".archives.lock")):
                _download_archives(archives, paths, cause)
    extract_image(url, paths, target)


def _download_archives(archives: ImageArchives, paths: list[Path], cause: HostRefused) -> None:
    """State the size of the archives that are not at `paths` yet, check the free space, and download them."""
    urls = [url for url, path in zip(archives.urls, paths, strict=True) if not path.exists()]
    if not urls:
        return
    size = sum(
        get_content_length(apply_mirror(url)) or archives.approximate_size // len(paths) for url in urls
    )
    names, directory = " and ".join(url.rpartition("/")[2] for url in urls), get_cache_directory("downloads")
    size_text = f"{size / 1e9:,.1f} GB" if size >= 10**9 else f"{size / 1e6:,.1f} MB"
    logger.warning(
        f"{cause} The host refuses single images, so {names} ({size_text}) will be downloaded into "
        f"{directory} instead. If you have a copy of the images, stop and give --image_dir."
    )
    require_space(size, directory, f"Downloading {names}", "set PARACAP_CACHE to a directory on another disk")
    for url in urls:
        try:
            fetch(url)
        except UnreadableImage as error:  # This affects every image, so it must stop the run.
            raise DownloadFailed(f"{error} Download the images yourself, and give --image_dir.") from error


def fetch_uncached(url: str) -> bytes:
    """Download `url` without the cache, and return its contents."""
    with TemporaryDirectory() as directory:
        download(apply_mirror(url), file := Path(directory, "file"))
        return file.read_bytes()


def remove_cached_download(image: str) -> None:
    """Remove the cached download of `image`, if it is a URL."""
    if is_url(image):
        _get_cache_path(apply_mirror(image)).unlink(missing_ok=True)


def _get_cache_path(url: str) -> Path:
    digest = xxh3_128_hexdigest(url.encode())
    name = re.sub(r"[^\w.-]|^\.", "_", url.rpartition("/")[2], flags=re.ASCII)[-100:] or "_"
    return get_cache_directory("downloads") / digest[:2] / digest / name


def create_once(target: Path, make: Callable[[Path], object]) -> Path:
    """Return `target`, after calling `make` to create it if it is missing. Other callers wait on a lock."""
    if target.exists():
        return target
    try:
        with FileLock(target.with_name(f".{target.name}.lock")):
            if not target.exists():
                with stage_path(target) as partial:
                    make(partial)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror}. PARACAP_CACHE moves the cache.") from error
    return target


def apply_mirror(url: str) -> str:
    """Rewrite `https://host/path` as `$PARACAP_MIRROR/host/path`, if that variable is set."""
    mirror = os.environ.get("PARACAP_MIRROR")
    return f"{mirror.rstrip('/')}/{url.partition('://')[2]}" if mirror else url
