"""The base class of the builders in `data_scripts/`."""

import logging
import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import datasets

from paracap.common.errors import UserError, warn_left_out
from paracap.common.text_files import read_text
from paracap.data.fetch import fetch, remove_cached_download
from paracap.data.sources.archives import DamagedArchive, is_archive
from paracap.data.sources.index import Entry, get_stem
from paracap.data.sources.locator import Locator
from paracap.data.sources.source_directory import SourceDirectory

logger = logging.getLogger(__name__)

IMAGE_NAME = re.compile(r"[\w./-]+")  # In a list of lines, or of JSON.


class CaptionBuilder(datasets.GeneratorBasedBuilder):
    """A public dataset, whose rows are `{"id", "image", "texts"}` with a path or URL for the image.

    A subclass says how its annotation files are recognised and read. Given no `data_dir`, it downloads them.
    """

    TITLE: ClassVar[str]
    HOMEPAGE: ClassVar[str] = ""
    LICENSE: ClassVar[str]
    DOWNLOADS: ClassVar[tuple[str, ...]] = ()
    """The annotations, and the images too unless each entry has a `url`."""
    IMAGE_DIRECTORIES: ClassVar[tuple[str, ...]] = ()
    """Where the images may be when the source is only the directory or file of annotations next to them."""
    FILES: ClassVar[tuple[str, ...]] = ("*",)
    """Patterns for the annotation files, as a literal: a directory with no match skips the script."""
    SIZES: ClassVar[Mapping[str, tuple[int, ...]]] = {}
    """How many images each split has, in each edition. A copy with another number is not official."""
    HUB_COPY: ClassVar[str] = ""
    """The `--data` value of a third-party copy on the Hub, suggested if the download fails."""
    HAS_PARAGRAPH_BREAKS: ClassVar[bool] = False
    """In most datasets, a line break in a text is accidental."""

    def __init__(
        self, *, directory: SourceDirectory | None = None, image_dir: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.directory, self.image_dir = directory, image_dir
        self.layout = self.TITLE

    @classmethod
    def annotations(cls, directory: SourceDirectory) -> list[Path]:
        """Return the annotation files, if `directory` is a copy of this dataset."""
        return directory.find_files(*cls.FILES)[:1]

    @abstractmethod
    def read(self, file: Path, directory: SourceDirectory) -> Iterable[Entry]:
        """Return the entries of the annotation file `file`."""

    def download(self) -> SourceDirectory:
        if not self.DOWNLOADS:
            raise UserError(f"Its owners give it out on request, at {self.HOMEPAGE}.")
        logger.info(f"Fetching {self.TITLE}, unless it is in the cache")
        files = [fetch(url) for url in self.DOWNLOADS]
        try:
            return SourceDirectory([files[0].parent], files, []).with_extracted(
                list(filter(is_archive, files))
            )
        except DamagedArchive as error:
            remove_cached_download(self.DOWNLOADS[files.index(error.archive)])  # A rerun downloads it again.
            raise

    def _info(self) -> datasets.DatasetInfo:
        text = datasets.Value("string")
        features = datasets.Features({"id": text, "image": text, "texts": datasets.List(text)})
        return datasets.DatasetInfo(
            self.TITLE, homepage=self.HOMEPAGE, license=self.LICENSE, features=features
        )

    def _split_generators(self, dl_manager: object) -> list[datasets.SplitGenerator]:
        splits: dict[str, dict[str, Entry]] = defaultdict(dict)
        for entry in self._iter_entries():
            first = splits[entry.split or "train"].setdefault(entry.image, entry)
            if first is not entry:
                first.add(entry)
        return [datasets.SplitGenerator(name, {"entries": split.values()}) for name, split in splits.items()]

    def _generate_examples(self, entries: Iterable[Entry]) -> Iterator[tuple[int, dict[str, Any]]]:
        for key, entry in enumerate(entries):
            yield key, {"id": entry.id or get_stem(entry.name), "image": entry.image, "texts": entry.texts}

    def _iter_entries(self) -> Iterator[Entry]:
        copy = self.directory or (
            SourceDirectory.from_path(Path(self.config.data_dir).absolute()) if self.config.data_dir else None
        )
        directory = copy or self._download_with_hint()
        if not (files := self.annotations(directory)):
            raise UserError(f"Found no annotations of {self.TITLE} in {directory.roots[0]}.")
        self.layout = f"{self.TITLE}, from {directory.format_files(files)}"
        locator = Locator(self._add_image_directories(directory), self.image_dir, names_are_unique=True)
        for file in files:
            for entry in locator.locate_images(self.read(file, directory), file):
                if not copy and not self.image_dir:  # A local copy never causes a download.
                    entry.image = entry.url or entry.image
                yield entry

    def _download_with_hint(self) -> SourceDirectory:
        try:
            return self.download()
        except UserError as error:
            raise UserError(
                f"Cannot get {self.TITLE}. {error}\nIf you have a copy, give its directory as "
                "the data (--data DIRECTORY, or data=DIRECTORY with make). The built-in data, 'scenes', "
                "needs no download."
                + (f" The Hub has a copy: --data {self.HUB_COPY}" if self.HUB_COPY else "")
            ) from error

    def _add_image_directories(self, directory: SourceDirectory) -> SourceDirectory:
        if directory.images:
            return directory
        beside = [directory.roots[0].parent / name for name in self.IMAGE_DIRECTORIES]
        return SourceDirectory(directory.roots + [path for path in beside if path.is_dir()])


def apply_split_lists(entries: Iterable[Entry], lists: Mapping[str, Path | None]) -> Iterator[Entry]:
    """Assign `entries` to splits by the files of image names in `lists`, if there are any."""
    found = {split: path for split, path in lists.items() if path}
    if found and len(found) < len(lists):
        missing = " and ".join(split for split in lists if split not in found)
        raise UserError(
            f"{next(iter(found.values()))} lists one split, but the list for {missing} is missing."
        )
    splits = {
        get_stem(name): split for split, path in found.items() for name in IMAGE_NAME.findall(read_text(path))
    }
    unlisted: dict[str, None] = {}
    for entry in entries:
        entry.split = splits.get(get_stem(entry.name), entry.split)
        if entry.split or not found:
            yield entry
        else:
            unlisted[entry.name] = None
    warn_left_out(list(unlisted), "images that are in no official split")
