"""MS COCO captions (Chen and others, 2015): the official files of 2014 or 2017, or Karpathy's splits."""

from collections.abc import Iterator
from pathlib import Path
from types import MappingProxyType

from paracap.data.sources.builder import CaptionBuilder
from paracap.data.sources.index import Entry
from paracap.data.sources.source_directory import SourceDirectory
from paracap.data.sources.splits import get_file_split
from paracap.data.sources.tables import Table

IMAGES = "http://images.cocodataset.org"


class Coco(CaptionBuilder):
    TITLE = "MS COCO"
    HOMEPAGE = "https://cocodataset.org"
    LICENSE = "CC BY 4.0 for the captions; the photos belong to their owners"
    DOWNLOADS = ("https://cs.stanford.edu/people/karpathy/deepimagesent/caption_datasets.zip",)
    IMAGE_DIRECTORIES = ("train2017", "val2017", "train2014", "val2014", "images")
    FILES = ("dataset_coco*.json", "captions_*.json")
    SIZES = MappingProxyType(  # Karpathy's, 2017's and 2014's.
        {"train": (113_287, 118_287, 82_783), "validation": (5_000, 40_504), "test": (5_000,)}
    )
    HUB_COPY = "yerevann/coco-karpathy --image_column url"

    @classmethod
    def annotations(cls, directory: SourceDirectory) -> list[Path]:
        """The editions divide the same photos differently, so only one is read: first the one papers use."""
        editions = ("dataset_coco.json", "captions_[tv][ra]*2017.json", "captions_[tv][ra]*2014.json")
        files = directory.find_files(*editions, "dataset_coco*.json")
        return sorted({file.name: file for file in reversed(files)}.values())

    def read(self, file: Path, directory: SourceDirectory) -> Iterator[Entry]:
        split = get_file_split(Path(file.name))
        for entry in Table(file).iter_entries():
            entry.split = entry.split or split
            # COCO_val2014_000000391895.jpg is what the 2017 edition calls 000000391895.jpg.
            if entry.name.startswith("COCO_"):
                _, subset, entry.other_name = entry.name.split("_", 2)
                entry.url = f"{IMAGES}/{subset}/{entry.name}"
            yield entry
