"""Writing rows in the format that a file's suffix names."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from paracap.common import authorship
from paracap.common.errors import UserError
from paracap.common.files import format_json
from paracap.data.job_rows import escape_formula, escape_surrogates

Rows = Sequence[Mapping[str, Any]]


def check_table_suffix(path: Path | None) -> None:
    """Refuse a `path` whose suffix names a format that `write_rows` does not write."""
    if path and path.suffix.lower() not in (".csv", ".json", ".jsonl", ".jsonlines", ".ndjson"):
        raise UserError(f"{path} has an unsupported suffix. Use .csv, .json or .jsonl.")


def write_rows(path: Path, rows: Rows, *, overwrite: bool) -> None:
    """Write `rows` as CSV, a JSON array or JSON Lines, by the suffix of `path`."""
    check_table_suffix(path)
    format_rows = {".csv": format_csv, ".json": format_json}.get(path.suffix.lower(), _format_json_lines)
    authorship.write_recorded(path, escape_surrogates(format_rows(rows)), overwrite=overwrite)


def format_csv(rows: Rows) -> str:
    """Format `rows` as CSV. A list becomes one JSON cell, and formulas are escaped."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerows([columns, *([_format_cell(row.get(name)) for name in columns] for row in rows)])
    return text.getvalue()


def _format_cell(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return json.dumps(value, ensure_ascii=False)
    return escape_formula(value) if isinstance(value, str) else value


def _format_json_lines(rows: Rows) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
