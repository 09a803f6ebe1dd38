"""Flickr30k (Young, Lai, Hodosh and Hockenmaier, 2014): the official token file, Kaggle's or Karpathy's."""

from collections.abc import Iterator
from pathlib import Path
from types import MappingProxyType

from paracap.common.text_files import read_head
from paracap.data.sources.builder import CaptionBuilder, apply_split_lists
from paracap.data.sources.index import Entry
from paracap.data.sources.source_directory import SourceDirectory
from paracap.data.sources.tables import Table

SPLITS = {"train": "train", "validation": "val", "test": "test"}
KAGGLE_SIGNS = (b"1000092795.jpg", b"image_name| comment_number| comment")  # The first photo, or the header.


class Flickr30k(CaptionBuilder):
    TITLE = "Flickr30k"
    HOMEPAGE = "https://shannon.cs.illinois.edu/DenotationGraph"
    LICENSE = "For non-commercial research and education; the photos belong to their owners"
    IMAGE_DIRECTORIES = ("flickr30k-images", "flickr30k_images")
    FILES = ("dataset_flickr30k.json", "results_20130124.token", "results.csv", "captions.txt")
    SIZES = MappingProxyType(  # Karpathy's, and those of Flickr30k Entities.
        {"train": (29_000, 29_783), "validation": (1_014, 1_000), "test": (1_000,)}
    )
    HUB_COPY = "nlphuji/flickr30k"

    @classmethod
    def annotations(cls, directory: SourceDirectory) -> list[Path]:
        tables = directory.find_files("results.csv") + directory.find_files("captions.txt")
        kaggle = [file for file in tables if any(sign in read_head(file) for sign in KAGGLE_SIGNS)]
        return (directory.find_files("dataset_flickr30k.json", "results_20130124.token") or kaggle)[:1]

    def read(self, file: Path, directory: SourceDirectory) -> Iterator[Entry]:
        """Karpathy's file has its own splits. For the others, Flickr30k Entities publishes lists."""
        if file.suffix == ".json":
            return Table(file).iter_entries()
        lists = {split: directory.find_companion(file, f"{short}.txt") for split, short in SPLITS.items()}
        return apply_split_lists(Table(file).iter_entries(), lists)
