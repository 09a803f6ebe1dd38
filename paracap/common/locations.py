"""Paths of bundled files and cache directories."""

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]


def get_bundled_path(name: str) -> Path:
    """Return the path of `name`, which is inside the package in a wheel and next to it in a checkout."""
    wheel_path = PACKAGE / name
    return wheel_path if wheel_path.exists() else PACKAGE.parent / name


def get_cache_directory(name: str) -> Path:
    """Create and return the subdirectory `name` of $PARACAP_CACHE (default: ~/.cache/paracap)."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    directory = Path(os.environ.get("PARACAP_CACHE") or user_cache / "paracap").expanduser() / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory
