"""DOCCI (Onoe and others, 2024): long descriptions of 15,000 photos."""

from collections.abc import Iterator
from pathlib import Path
from types import MappingProxyType

from paracap.common.errors import warn_left_out
from paracap.data.sources.builder import CaptionBuilder
from paracap.data.sources.index import Entry
from paracap.data.sources.source_directory import SourceDirectory
from paracap.data.sources.tables import Table

DATA = "https://storage.googleapis.com/docci/data"


class Docci(CaptionBuilder):
    TITLE = "DOCCI"
    HOMEPAGE = "https://google.github.io/docci"
    LICENSE = "CC BY 4.0"
    DOWNLOADS = (f"{DATA}/docci_descriptions.jsonlines", f"{DATA}/docci_images.tar.gz")
    FILES = ("docci_descriptions.json*",)
    SIZES = MappingProxyType({"train": (9_647,), "test": (5_000,)})
    HAS_PARAGRAPH_BREAKS = True

    def read(self, file: Path, directory: SourceDirectory) -> Iterator[Entry]:
        qualitative = []
        for _, row, entry in Table(file).read(splits=False):
            if row.get("split") in self.SIZES:
                entry.split = row["split"]
                yield entry
            else:
                qualitative.append(entry.name)
        warn_left_out(qualitative, "images of qual_dev and qual_test, which are for qualitative evaluation")
