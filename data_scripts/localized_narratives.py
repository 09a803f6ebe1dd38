"""Localized Narratives (Pont-Tuset and others, 2020): spoken descriptions, written down.

They describe the photos of COCO, Flickr30k, ADE20K and Open Images. By name, COCO's are downloaded.
"""

from collections.abc import Iterator
from pathlib import Path
from types import MappingProxyType

from paracap.common.text_files import read_head
from paracap.data.sources.builder import CaptionBuilder
from paracap.data.sources.index import Entry
from paracap.data.sources.source_directory import SourceDirectory
from paracap.data.sources.splits import get_file_split
from paracap.data.sources.tables import Table

ANNOTATIONS = "https://storage.googleapis.com/localized-narratives/annotations"
COCO_IMAGES = "http://images.cocodataset.org"


class LocalizedNarratives(CaptionBuilder):
    TITLE = "Localized Narratives"
    HOMEPAGE = "https://google.github.io/localized-narratives"
    LICENSE = "CC BY 4.0 for the narratives; the photos belong to their owners"
    DOWNLOADS = (f"{ANNOTATIONS}/coco_train_captions.jsonl", f"{ANNOTATIONS}/coco_val_captions.jsonl")
    IMAGE_DIRECTORIES = ("train2017", "val2017", "flickr30k-images", "images")
    FILES = ("*_captions*.jsonl", "*_localized_narratives*.jsonl")  # The second kind adds the mouse traces.
    SIZES = MappingProxyType({"train": (118_287,), "validation": (5_000,)})  # COCO's.

    @classmethod
    def annotations(cls, directory: SourceDirectory) -> list[Path]:
        for pattern in cls.FILES:
            if files := [
                file for file in directory.find_files(pattern) if b'"dataset_id"' in read_head(file)
            ]:
                return files
        return []

    def read(self, file: Path, directory: SourceDirectory) -> Iterator[Entry]:
        split = get_file_split(Path(file.name))
        for _, row, entry in Table(file).read():
            entry.split, entry.id = split, entry.name
            source, _, subset = str(row.get("dataset_id")).partition("_")
            if source == "mscoco":
                entry.name = f"{entry.name:0>12}.jpg"
                entry.url = f"{COCO_IMAGES}/{subset}/{entry.name}"
            yield entry
