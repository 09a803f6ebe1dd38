"""Stanford image paragraphs (Krause, Johnson, Krishna and Fei-Fei, 2017), on Visual Genome's photos."""

from collections.abc import Iterator
from pathlib import Path
from types import MappingProxyType

from paracap.common.errors import UserError
from paracap.data.sources.builder import CaptionBuilder, apply_split_lists
from paracap.data.sources.cells import parse_image_name, parse_texts
from paracap.data.sources.column_names import normalize_name
from paracap.data.sources.columns import Row
from paracap.data.sources.index import Entry, get_stem
from paracap.data.sources.source_directory import SourceDirectory
from paracap.data.sources.tables import Table

SPLITS = {"train": "train", "validation": "val", "test": "test"}
OFFICIAL_LISTS = Path(__file__).with_name("stanford_splits")  # As the authors publish them.


class StanfordParagraphs(CaptionBuilder):
    TITLE = "Stanford image paragraphs"
    HOMEPAGE = "https://cs.stanford.edu/people/ranjaykrishna/im2p"
    LICENSE = "CC BY 4.0, as Visual Genome; the photos belong to their owners"
    DOWNLOADS = ("https://homes.cs.washington.edu/~ranjay/visualgenome/data/dataset/paragraphs_v1.json.zip",)
    IMAGE_DIRECTORIES = ("VG_100K", "VG_100K_2")
    FILES = ("paragraphs_v1.json", "stanford_df_rectified.csv")
    SIZES = MappingProxyType({"train": (14_575,), "validation": (2_487,), "test": (2_489,)})

    def read(self, file: Path, directory: SourceDirectory) -> Iterator[Entry]:
        entries: dict[str, Entry] = {}
        for position, row in Table(file).iter_rows():
            try:
                entry = to_entry({normalize_name(key): value for key, value in row.items()})
            except (KeyError, UserError) as error:
                raise UserError(f"{file}, {position}: not an image with its paragraph ({error}).") from error
            entries.setdefault(entry.name, entry)  # Ten images occur twice; published work keeps the first.
        lists = {
            split: directory.find_companion(file, f"{short}_split.json") for split, short in SPLITS.items()
        }
        if not (self.directory or self.config.data_dir):
            lists = {split: OFFICIAL_LISTS / f"{short}_split.json" for split, short in SPLITS.items()}
        return apply_split_lists(entries.values(), lists)


def to_entry(row: Row) -> Entry:
    """From the official JSON, or from Kaggle's table, which has a true-or-false column for each split."""
    id = get_stem(parse_image_name(row["imagename"] if "imagename" in row else row["imageid"]))
    marked = (split for split, short in SPLITS.items() if str(row.get(short)).lower() in ("true", "1"))
    return Entry(f"{id}.jpg", parse_texts(row["paragraph"]), next(marked, None), url=row.get("url", ""))
