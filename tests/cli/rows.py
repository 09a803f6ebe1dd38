"""Reading and editing what `caption` wrote, with no code of paracap's."""

import csv
import json
from pathlib import Path

from pyarrow import Table, parquet

from tests import tiny

ALL = {f"photos/{color}.png": text for color, text in tiny.TEXTS.items()}


def read_rows(name):
    path = Path(name)
    if path.suffix == ".parquet":
        return parquet.read_table(path, use_threads=False).to_pylist()
    with path.open(newline="", encoding="utf-8-sig", errors="surrogateescape") as file:
        if path.suffix == ".json":
            return json.load(file)
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def write_rows(name, rows):
    path, columns = Path(name), list(dict.fromkeys(key for row in rows for key in row))
    if path.suffix == ".parquet":
        parquet.write_table(Table.from_pydict({key: [row.get(key) for row in rows] for key in columns}), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([columns, *([row.get(key) for key in columns] for row in rows)])
    else:
        lines = [rows] if path.suffix == ".json" else rows
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def edit_row(name, index, **cells):
    rows = read_rows(name)
    rows[index] |= cells
    write_rows(name, rows)


def read_column(name, column="caption"):
    return [row.get(column) or "" for row in read_rows(name)]


def get_captions(rows):
    found = {row["path"]: row.get("caption") for row in rows}
    assert len(found) == len(rows), "a photo has two rows"
    return found
