"""Finding the header row of a delimited file or a sheet, and pairing cells with column names."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from paracap.common.errors import UserError
from paracap.config.data import SourceSettings
from paracap.data.image_files import IMAGE_SUFFIXES
from paracap.data.sources.columns import NoSuchColumn, Row, find_columns

MAX_HEADER_LINES = 30
SUFFIX = f"(?i:{'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})"
IMAGE_FILE = rf"[^\t,;|\n]*{SUFFIX}"
IMAGE_CELL = re.compile(rf"{IMAGE_FILE}|https?://\S+")


class Header(NamedTuple):
    names: tuple[str, ...]
    delimiter: str
    lines_before_rows: int


def find_header(
    lines: Sequence[tuple[int, str, list[str]]], settings: SourceSettings, table: object, unit: str
) -> Header:
    """Return the first line that names an image and a text column. Titles and notes may precede it.

    `lines` has each candidate parse of the first lines: the line index, the delimiter and the cells.
    """
    best_error: UserError = NoSuchColumn(f"{table} holds no table with a header such as 'image,caption'.")
    widest, implicit = 1, None
    for index, delimiter, cells in lines:
        names = _deduplicate_names(cells)
        images = [bool(IMAGE_CELL.fullmatch(name)) for name in names]
        if widest == 1 and not implicit and sorted(images) == [False, True] and all(names):
            implicit = Header(("image", "caption") if images[0] else ("caption", "image"), delimiter, index)
        if any(images) or (implicit and implicit.lines_before_rows == index):
            continue
        try:
            find_columns(names, settings)
            return Header(names, delimiter, index + 1)
        except NoSuchColumn as error:
            if (width := sum(map(bool, names))) > widest and not re.search(SUFFIX, " ".join(names)):
                best_error, widest = NoSuchColumn(f"{table}, {unit} {index + 1}: {error}"), width
        except UserError as error:
            raise UserError(f"{table}, {unit} {index + 1}: {error}") from None
    if implicit:
        return implicit
    raise best_error


def _deduplicate_names(cells: list[str]) -> tuple[str, ...]:
    """Return the column names, with an index appended to duplicates."""
    names = [cell.strip() for cell in cells]
    return tuple(f"{name} {i}" if name and name in names[:i] else name for i, name in enumerate(names))


def label_cells(lines: Iterable[tuple[int, list[str]]], names: tuple[str, ...]) -> Iterator[tuple[int, Row]]:
    for number, cells in lines:
        if any(cells) and tuple(cells) != names:  # Files that were joined repeat their header.
            yield number, dict(zip(names, cells + [""] * (len(names) - len(cells)), strict=False))
