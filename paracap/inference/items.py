"""The units of a caption job: an image with its prompt, and the outcome of captioning it."""

import json
import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from paracap.common.messages import History
from paracap.data.image_files import hash_file


class Item(NamedTuple):
    path: str
    """A file path, a URL, or `SOURCE#split/id` for an image in a shard."""
    cells: Mapping[str, str] = {}
    """For an item of `--data`: its `id`, and any `split` and `prompt`."""
    contents: bytes | None = None
    """The image file's bytes, for an image in a shard."""
    history: History = ()
    table_row: Mapping[str, Any] = {}
    label: str = ""
    """How messages name the table row, such as `cms.csv, line 3`."""
    error: str = ""
    """Why the item cannot be captioned, if that is known without the model."""

    @property
    def prompt(self) -> str:
        """Empty if the item has no prompt of its own."""
        return self.cells.get("prompt", "")

    def get_prompt_key(self) -> str:
        """Return the prompt and its history as one string, for the request's digest."""
        return json.dumps([self.prompt, self.history]) if self.history else self.prompt

    def hash_image(self) -> str:
        return (
            hash_image_file(self.path) if self.contents is None else xxh3_128_digest(self.contents)[:6].hex()
        )


class Outcome(NamedTuple):
    item_index: int
    item: Item
    """Without its `contents`."""
    image_digest: str
    caption: str = ""
    cut_off: bool = False
    error: str = ""


def hash_image_file(path: str) -> str:
    """Hash the file's bytes, or `path` itself if it is a URL or cannot be read."""
    return hash_file(path)[:6].hex()


def resolve_location(path: str) -> str:
    """Return one canonical spelling of `path`. A symbolic link to an image file is an image of its own."""
    if "://" in path:
        return path
    directory, name = os.path.split(os.path.join(os.getcwd(), path.replace("\0", "")))  # noqa: PTH109, PTH118
    return f"{_resolve_directory(directory)}{os.sep}{name}"


_resolve_directory = lru_cache(maxsize=1024)(os.path.realpath)
