"""Resolving the image names in annotations to files."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path, PurePath
from urllib.parse import unquote

from paracap.common.errors import UserError
from paracap.data.fetch import is_url
from paracap.data.image_files import find_files, get_file_size, is_image_name, normalize_file_name
from paracap.data.sources.index import Entry, get_stem
from paracap.data.sources.source_directory import SourceDirectory
from paracap.data.sources.splits import get_directory_split

logger = logging.getLogger(__name__)

ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


class Locator:
    """Searches the annotations' directory, then the whole source for a path that ends with the name."""

    def __init__(
        self, directory: SourceDirectory, image_dir: str | None, *, names_are_unique: bool = False
    ) -> None:
        self.image_dir = Path(os.path.abspath(Path(image_dir).expanduser())) if image_dir else None  # noqa: PTH100
        if self.image_dir and not self.image_dir.is_dir():
            raise UserError(f"--image_dir {image_dir} is not a directory.")
        self.directory = SourceDirectory([self.image_dir]) if self.image_dir else directory
        self.names_are_unique = names_are_unique
        self._names_by_path: dict[str, str] = {}

    def locate_images(self, entries: Iterable[Entry], annotations: Path) -> Iterator[Entry]:
        """Yield `entries` with `image` set. A missing image gets the path where it was expected."""
        base, last = str(self.image_dir or annotations.parent), None
        remaining = iter(entries)
        for entry in remaining:
            if is_url(entry.name):
                yield from self._resolve_urls([entry, *remaining], base)
                return
            if last and (last.name, last.split) == (entry.name, entry.split):
                entry.image = last.image
            else:
                entry.image = self._resolve_path(entry, base)
            last = entry
            yield entry

    def _resolve_urls(self, entries: list[Entry], base: str) -> list[Entry]:
        """Use local files for URLs, if most URLs have a file named by their row's id or by their basename."""
        urls = {entry.name: entry for entry in entries if is_url(entry.name)}
        by_id = self._find_local_copies({url: entry.row_id for url, entry in urls.items()})
        by_name = self._find_local_copies(
            {url: unquote(url.partition("?")[0]).rpartition("/")[2] for url in urls}
        )
        copies = max(by_name, by_id, key=len)
        if copies and (self.image_dir or 2 * len(copies) >= len(urls)):
            logger.info(f"Using local files for {len(copies):,} of {len(urls):,} URLs.")
        else:
            copies = {}
        for entry in entries:
            entry.image = (
                copies.get(entry.name, entry.name) if entry.name in urls else self._resolve_path(entry, base)
            )
        return entries

    def _find_local_copies(self, names: dict[str, str]) -> dict[str, str]:
        """Return the file of each URL whose name is unique and matches exactly one file."""
        uses = Counter(get_stem(normalize_file_name(name)) for name in names.values())
        found = ((url, get_stem(normalize_file_name(name))) for url, name in names.items() if name)
        return {
            url: self._nearby_by_stem[key][0]
            for url, key in found
            if uses[key] == len(self._nearby_by_stem.get(key, ())) == 1
        }

    @cached_property
    def _nearby_by_stem(self) -> dict[str, list[str]]:
        """Images by stem. A named table may be in a home directory, so only two levels are searched."""
        if self.image_dir or self.directory.images is not None:
            return self._by_stem
        files = (str(file) for pattern in ("*", "*/*") for file in self.directory.roots[0].glob(pattern))
        return _group_by_stem(filter(is_image_name, files))

    def _resolve_path(self, entry: Entry, base: str) -> str:
        if entry.image:  # An embedded image is already in the cache.
            return entry.image
        expected = os.path.normpath(entry.name if entry.name[0] == "/" else f"{base}/{entry.name}")
        if is_image_name(expected) and get_file_size(expected) is not None:
            return expected
        found = self._find_matches(entry.name) or self._find_matches(entry.other_name)
        if not found:
            return expected
        return found[0] if self.names_are_unique else self._select_unique_match(found, entry, base)

    def _find_matches(self, name: str) -> list[str]:
        name = normalize_file_name(name)
        candidates = self._by_stem.get(get_stem(name), [])
        if not is_image_name(name):
            return [
                path
                for path in candidates
                if normalize_file_name(path).rpartition(".")[0].endswith(f"/{name}")
            ]
        found = [path for path in candidates if normalize_file_name(path).endswith(f"/{name}")]
        if not found and (self.image_dir or ABSOLUTE.match(name)):  # Written before the images were moved.
            return [
                path
                for path in candidates
                if name.endswith(normalize_file_name(f"/{self.directory.get_relative_name(Path(path))}"))
            ]
        return found

    def _select_unique_match(self, found: list[str], entry: Entry, base: str) -> str:
        """Require a one-to-one match of name and file, or a text could be paired with the wrong image."""
        if len(found) > 1:
            found = [path for path in found if path.startswith(base + os.sep)] or found
            found = [path for path in found if get_directory_split(PurePath(path)) == entry.split] or found
        path, *others = found
        if others:
            raise UserError(
                f"'{entry.name}' could be {path} or {others[0]}. Write its whole path, or give --image_dir."
            )
        other = self._names_by_path.setdefault(path, entry.name)
        if normalize_file_name(other) != normalize_file_name(entry.name):
            raise UserError(
                f"Both '{other}' and '{entry.name}' could be {path}. Give their common parent as --image_dir."
            )
        return path

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        images = self.directory.images
        if images is None:
            images = [
                file for root in self.directory.roots for file in find_files(root) if is_image_name(file)
            ]
        return _group_by_stem(images)


def _group_by_stem(images: Iterable[str]) -> dict[str, list[str]]:
    by_stem = defaultdict(list)
    for path in images:
        by_stem[get_stem(normalize_file_name(path))].append(path)
    return by_stem
