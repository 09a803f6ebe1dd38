"""Overwrite protection: a file is replaced only if paracap wrote it and it is unmodified."""

import logging
import os
import shutil
from itertools import count
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from paracap.common.errors import UserError
from paracap.common.files import flush, stage_path, write_text
from paracap.common.locations import get_cache_directory

logger = logging.getLogger(__name__)


def read_authorship_record(path: Path) -> str | None:
    """Return the cache's record for the current contents of `path`, or None if it has none."""
    try:
        return _get_record_path(path, path.read_bytes()).read_text()
    except OSError:
        return None


def check_replaceable(path: Path, *, overwrite: bool) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a directory. Give a file name.")
    if path.exists() and path.stat().st_size and not overwrite and read_authorship_record(path) is None:
        raise UserError(f"{path} exists and is not unmodified output. Give another name, or --overwrite.")


def write_recorded(path: Path, text: str, *, overwrite: bool) -> None:
    check_replaceable(path, overwrite=overwrite)
    if path.exists() and path.stat().st_size and read_authorship_record(path) is None:
        make_backup(path)
    _get_record_path(path, text.encode()).touch()
    write_text(path, text)


def make_backup(path: Path) -> None:
    """Copy `path` to the first unused name among `NAME.1.bak`, `NAME.2.bak`, ..."""
    candidates = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
    with stage_path(backup := next(name for name in candidates if not name.exists())) as partial:
        shutil.copyfile(path, partial)
        flush(partial)
        shutil.copymode(path, partial)
    logger.warning(f"--overwrite replaces manually edited text. The previous version is in {backup}.")


def _get_record_path(path: Path, data: bytes) -> Path:
    return get_cache_directory("written") / xxh3_128_hexdigest(os.fsencode(path.resolve()) + b"\0" + data)
