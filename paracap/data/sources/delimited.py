"""Reading CSV, TSV and other delimited text files."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice, product
from pathlib import Path
from typing import Any

from paracap.common.errors import UserError
from paracap.common.text_files import open_text
from paracap.config.data import SourceSettings
from paracap.data.sources.columns import Row
from paracap.data.sources.header import IMAGE_FILE, MAX_HEADER_LINES, Header, find_header, label_cells

DELIMITERS = "\t,;|"
MAX_HEADER_LENGTH = 20_000  # Characters.
# Flickr's `name.jpg#0<tab>text`, and `name.jpg| 0| text`, in which one real row lacks its second bar.
NUMBERED_LINE = re.compile(rf"({IMAGE_FILE})(?:(\.\d)?#\d+\s|\|\s*\d+(?:\s*\||\s\s))(.*)")

Cells = Iterator[tuple[int, list[str]]]


def read_delimited_rows(path: Path, settings: SourceSettings) -> Iterator[tuple[int, Row]]:
    def read_lines() -> Iterator[str]:
        with open_text(path, settings.encoding) as file:
            is_fenced = False  # Whether the table was copied with its Markdown code fence.
            for index, line in enumerate(file):
                is_fence = line.startswith("```") and (index == 0 or is_fenced)
                is_fenced |= is_fence
                yield "\n" if is_fence else line

    top = [line[:MAX_HEADER_LENGTH] for line in islice(read_lines(), MAX_HEADER_LINES)]
    if _is_numbered(top):
        return _read_numbered_rows(path, read_lines())
    header = find_header(list(_iter_candidate_parses(top)), settings, path, "line")
    quoted = header.delimiter in ",;" or _is_well_quoted(_read_cells(path, read_lines(), header, quoted=True))
    return label_cells(_read_cells(path, read_lines(), header, quoted=quoted), header.names)


def _iter_candidate_parses(top: list[str]) -> Iterator[tuple[int, str, list[str]]]:
    for (before, line), delimiter in product(enumerate(top), DELIMITERS):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        yield before, delimiter, line.split("\t") if delimiter == "\t" and len(cells) == 1 else cells


def _is_numbered(top: list[str]) -> bool:
    lines = [line.strip() for line in top if line.strip()]
    rows = lines[1:] if lines and lines[0].replace(" ", "") == "image_name|comment_number|comment" else lines
    return bool(rows and NUMBERED_LINE.match(rows[0]))


def _read_numbered_rows(path: Path, lines: Iterable[str]) -> Iterator[tuple[int, Row]]:
    for number, line in enumerate(lines, 1):
        if found := NUMBERED_LINE.match(line):
            yield number, {"image": found[1] + (found[2] or ""), "caption": found[3]}
        elif line.strip() and "comment_number" not in line:
            raise UserError(f"{path}, line {number}: expected an image, a number and a text, as above.")


def _is_well_quoted(lines: Iterable[object]) -> bool:
    """Return whether `lines` parse. Spreadsheets quote TSV cells, but scripts write quotes as plain text."""
    try:
        return all(True for _ in lines)
    except UserError:
        return False


def _read_cells(path: Path, lines: Iterable[str], header: Header, *, quoted: bool) -> Cells:
    width = max(number for number, name in enumerate(header.names, 1) if name)
    body, first = islice(lines, header.lines_before_rows, None), header.lines_before_rows + 1
    for number, raw in read_csv_records(path, body, header.delimiter, first=first, quoted=quoted):
        cells = [cell.strip().lstrip("\ufeff") for cell in raw]
        if len(cells) > width:
            check_width(path, number, cells, width, header.delimiter)
        yield number, cells


class UnclosedQuote(UserError):
    def __init__(self, path: Path, line: int, cause: csv.Error):
        super().__init__(
            f"{path}, line {line}: a quoted cell is not closed properly ({cause}). "
            'Quote the whole cell, and write a quote within it as "".'
        )
        self.line = line


def read_csv_records(
    path: Path, lines: Iterable[str], delimiter: str, *, first: int = 1, quoted: bool = True
) -> Cells:
    """Yield each row's first line number and its cells."""
    embedded_row = re.compile(rf"\n{IMAGE_FILE}\s*{re.escape(delimiter)}")
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    number = first
    try:
        for cells in reader:
            if first + reader.line_num > number + 1 and any(map(embedded_row.search, cells)):
                raise csv.Error("it runs on into the next row")
            yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        raise UnclosedQuote(path, number, error) from error


def check_width(path: Path, number: int, cells: list[str], width: int, delimiter: str) -> None:
    if any(cells[width:]):
        raise UserError(
            f"{path}, line {number}: more cells than the header has. "
            f"Put double quotes around a text that holds {delimiter!r}."
        )
