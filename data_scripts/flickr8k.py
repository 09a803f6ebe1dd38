"""Flickr8k (Hodosh, Young and Hockenmaier, 2013): the official files, Kaggle's or Karpathy's."""

from collections.abc import Iterator
from pathlib import Path
from types import MappingProxyType

from paracap.common.text_files import read_head
from paracap.data.sources.builder import CaptionBuilder, apply_split_lists
from paracap.data.sources.index import Entry
from paracap.data.sources.source_directory import SourceDirectory
from paracap.data.sources.tables import Table

SPLITS = {"train": "train", "validation": "dev", "test": "test"}
FIRST_PHOTO = b"1000268201_693b08cb0e.jpg"
NO_SUCH_PHOTO = "2258277193_586949ec62.jpg.1"


class Flickr8k(CaptionBuilder):
    TITLE = "Flickr8k"
    HOMEPAGE = "https://hockenmaier.cs.illinois.edu/8k-pictures.html"
    LICENSE = "For non-commercial research and education; the photos belong to their owners"
    DOWNLOADS = (
        "https://github.com/jbrownlee/Datasets/releases/download/Flickr8k/Flickr8k_text.zip",
        "https://github.com/jbrownlee/Datasets/releases/download/Flickr8k/Flickr8k_Dataset.zip",
    )
    IMAGE_DIRECTORIES = ("Flicker8k_Dataset", "Flickr8k_Dataset", "Images")
    FILES = ("Flickr8k.token.txt", "dataset_flickr8k.json", "captions.txt")
    SIZES = MappingProxyType({"train": (6_000,), "validation": (1_000,), "test": (1_000,)})
    HUB_COPY = "jxie/flickr8k"

    @classmethod
    def annotations(cls, directory: SourceDirectory) -> list[Path]:
        has_lists = directory.find_files("Flickr_8k.trainImages.txt")
        kaggle = [
            file
            for file in directory.find_files("captions.txt")
            if has_lists or FIRST_PHOTO in read_head(file)
        ]
        return (directory.find_files("Flickr8k.token.txt", "dataset_flickr8k.json") or kaggle)[:1]

    def read(self, file: Path, directory: SourceDirectory) -> Iterator[Entry]:
        entries = (entry for entry in Table(file).iter_entries() if entry.name != NO_SUCH_PHOTO)
        lists = {
            split: directory.find_companion(file, f"Flickr_8k.{short}Images.txt")
            for split, short in SPLITS.items()
        }
        return apply_split_lists(entries, lists)
