"""Rows of an Excel or LibreOffice workbook."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook

from paracap.common.errors import UserError, warn_left_out
from paracap.config.data import SourceSettings
from paracap.data.sources.columns import NoSuchColumn, Row, find_columns
from paracap.data.sources.header import MAX_HEADER_LINES, Header, find_header, label_cells
from paracap.data.sources.splits import ALIASES

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

Sheet = list[list[str]]


def read_workbook_rows(path: Path, settings: SourceSettings) -> Iterator[tuple[str, Row]]:
    """Yield the rows of the only sheet with captions, or of the sheets that are named for splits."""
    sheets = _read_sheets(path)
    chosen = [name for name in sheets if settings.is_selected(name) and settings.text_from] or list(sheets)
    headers = _find_headers(path, {name: sheets[name] for name in chosen}, settings)
    if len(headers) > 1 and not all(name.strip().lower() in ALIASES for name in headers):
        choices = " or ".join(f"--text_from {shlex.quote(name)}" for name in headers)
        raise UserError(f"{path} has captions on {len(headers)} sheets. Choose with {choices}.")
    for name, header in headers.items():
        split = name.strip().lower() in ALIASES and not find_columns(header.names, settings).split
        lines = list(enumerate(sheets[name], 1))[header.lines_before_rows :]
        for number, row in label_cells(lines, header.names):
            yield f"sheet '{name}', row {number}", {**row, "split": name} if split else row
    warn_left_out([name for name in chosen if name not in headers], "sheets with no table of captions")


def _read_sheets(path: Path) -> dict[str, Sheet]:
    merges = path.suffix.lower() != ".ods"  # calamine cannot tell which cells of that format are merged.
    try:
        with CalamineWorkbook.from_path(path) as book:
            sheets = {name: _read_sheet_rows(book, name, merges=merges) for name in book.sheet_names}
    except (CalamineError, OSError) as error:
        raise UserError(f"Cannot read {path}: {error}. Save it again, with no password.") from error
    return {name: rows for name, rows in sheets.items() if rows}


def _read_sheet_rows(book: CalamineWorkbook, name: str, *, merges: bool) -> Sheet:
    """Return the rows of sheet `name`. A vertically merged cell is repeated in each of its rows."""
    sheet = book.get_sheet_by_name(name, load_merged_cells=merges)
    rows = [list(map(_format_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
    for (top, column), (bottom, _) in sheet.merged_cell_ranges if merges else []:
        for row in rows[top + 1 : bottom + 1]:
            if column < len(row):  # Empty columns at the right are not read.
                row[column] = rows[top][column]
    return rows


def _format_cell(cell: object) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def _find_headers(path: Path, sheets: dict[str, Sheet], settings: SourceSettings) -> dict[str, Header]:
    headers, errors = {}, []
    for name, rows in sheets.items():
        top = [(before, "", cells) for before, cells in enumerate(rows[:MAX_HEADER_LINES])]
        try:
            headers[name] = find_header(top, settings, f"{path}, sheet '{name}'", "row")
        except NoSuchColumn as error:
            errors.append(error)
    if not headers:
        raise next(iter(errors), NoSuchColumn(f"{path} has no rows."))
    return headers
