"""Redacting local paths and secrets from settings before they are published."""

import re
from pathlib import Path
from typing import Any

import yaml

from paracap import runs

_ABSOLUTE_PATH = re.compile(r"[/\\~]|[A-Za-z]:[/\\]")
_DATA_SOURCE_KEYS = ("data", "also_evaluate", "expected_on")
_FREE_TEXT_KEYS = ("description", "image_column", "text_column", "split_column", "text_from")
_LOADER_KEY = re.compile(r".*_(path|file|dir)|(use_auth_)?token")


def read_public_recipe(run: Path) -> str:
    """Return the run's recipe.yaml, with `path/to/KEY` in place of each local path."""
    return dump_yaml(redact_paths(yaml.safe_load((run / runs.RECIPE).read_bytes())))


def redact_data_names(values: dict[str, Any]) -> dict[str, Any]:
    """Redact Hub ids, column names and descriptions, which could identify private data."""

    def redact(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [redact(key, item) for item in value]
        if key in _DATA_SOURCE_KEYS and "/" in (value or ""):
            return f"path/to/{key}"
        return key.upper() if key in _FREE_TEXT_KEYS and value else value

    return {key: redact(key, value) for key, value in values.items()}


def dump_yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def redact_paths(value: Any, key: str = "") -> Any:
    """Redact the absolute paths in `value`. In a run's recipe, every path is absolute."""
    if isinstance(value, dict):
        return {name: redact_paths(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [redact_paths(item, key) for item in value]
    return f"path/to/{key}" if is_path(value) else value


def is_path(value: object) -> bool:
    return isinstance(value, str) and bool(_ABSOLUTE_PATH.match(value))


def remove_loader_keys(config: Any) -> Any:
    """Remove the keys in which a transformers config records its source path or token."""
    if not isinstance(config, dict):
        return config
    return {
        key: remove_loader_keys(value)
        for key, value in config.items()
        if not (value and isinstance(value, str) and _LOADER_KEY.fullmatch(key))
    }
