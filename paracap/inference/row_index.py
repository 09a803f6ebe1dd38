"""Matching the rows of an output file to the items of a job, in a temporary database with bounded memory."""

import heapq
import pickle
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple


class Keys(NamedTuple):
    """What identifies a row or an item. All but `location` are digests, which are empty if unknown."""

    location: bytes
    name: str
    image: str
    row_id: str
    cells: str
    input_table: str
    has_caption: bool


MOVED = "image IN (SELECT image FROM unmatched_items) AND image != '' AND has_moved(location, image)"
# The keys that must be equal, and a condition on the row. Each rule pairs what the earlier ones have left,
# one to one and in order.
MATCH_RULES = (
    ("location, image, cells", "1"),
    ("location, image, row_id", "1"),
    ("image, name, row_id", MOVED),
    ("image, row_id, cells", MOVED),
    ("image, name", f"input_table = '' AND {MOVED}"),
    ("location, cells", "1"),  # The image was replaced.
    ("location, row_id", "1"),
    ("location", "input_table = ''"),  # The row was typed, or written without the input's columns.
    # The image cell changed.
    ("input_table, row_id, cells", "input_table != '' AND (row_id != '' OR NOT has_caption)"),
)
KEY_COLUMNS = ", ".join(Keys._fields)
SCHEMA = f"""
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -20000;
    CREATE TABLE items (id INTEGER PRIMARY KEY, {KEY_COLUMNS}, data);
    CREATE TABLE rows (id INTEGER PRIMARY KEY, {KEY_COLUMNS}, data);
    CREATE TABLE matches (row INTEGER PRIMARY KEY, item INTEGER UNIQUE);
    CREATE TABLE results (item INTEGER PRIMARY KEY, data, is_merged);
    CREATE TABLE journal (key PRIMARY KEY, data);
    CREATE VIEW unmatched_items AS SELECT * FROM items WHERE id NOT IN (SELECT item FROM matches);
    CREATE VIEW unmatched_rows AS SELECT * FROM rows WHERE id NOT IN (SELECT row FROM matches);
"""


class RowIndex:
    def __init__(self, has_moved: Callable[[bytes, str], bool]):
        """`has_moved(location, image)` tells whether the image with that digest has left `location`."""
        self.database = sqlite3.connect("")
        self.database.executescript(SCHEMA)
        self.database.create_function("has_moved", 2, has_moved)

    def replace_all(self, table: str, records: Iterable[tuple[Keys, Any]]) -> int:
        """Fill `table`, which is `items` or `rows`, and return its length."""
        self.database.executescript(f"DELETE FROM {table}; DELETE FROM matches")
        values = ((index, *keys, pickle.dumps(data)) for index, (keys, data) in enumerate(records))
        placeholders = ", ".join("?" * (len(Keys._fields) + 2))
        return self.database.executemany(f"INSERT INTO {table} VALUES ({placeholders})", values).rowcount

    def match_rows(self) -> None:
        for keys, condition in MATCH_RULES:
            if not self._count("unmatched_rows") or not self._count("unmatched_items"):
                return
            ranked = f"SELECT id, {keys}, row_number() OVER (PARTITION BY {keys} ORDER BY id) AS occurrence"
            self.database.execute(
                f"INSERT INTO matches SELECT r.id, i.id "
                f"FROM ({ranked} FROM unmatched_rows WHERE {condition}) r "
                f"JOIN ({ranked} FROM unmatched_items) i USING ({keys}, occurrence) ORDER BY r.id"
            )

    def count_unmatched_rows(self, input_table: str) -> int:
        return self._count("unmatched_rows WHERE input_table = ?", input_table)

    def set_result(self, item_index: int, result: Any) -> None:
        self.database.execute("REPLACE INTO results VALUES (?, ?, 0)", (item_index, pickle.dumps(result)))
        self.database.execute("UPDATE items SET image = ? WHERE id = ?", (result.image, item_index))

    def mark_merged(self) -> None:
        self.database.execute("UPDATE results SET is_merged = 1 WHERE NOT is_merged")

    def add_journal_entries(self, entries: Iterable[tuple[str, Any]]) -> int:
        values = ((key, pickle.dumps(result)) for key, result in entries)
        return self.database.executemany("REPLACE INTO journal VALUES (?, ?)", values).rowcount

    def find_journal_entry(self, keys: Iterable[str]) -> Any:
        query = "SELECT data FROM journal WHERE key = ?"
        return next(
            (pickle.loads(data) for key in keys for (data,) in self.database.execute(query, [key])), None
        )

    def iterate_items(self) -> Iterator[tuple[Any, Any]]:
        """Yield each item with its row or None, in the job's order."""
        for item, row in self.database.execute(
            "SELECT items.data, rows.data FROM items LEFT JOIN matches ON item = items.id "
            "LEFT JOIN rows ON row = rows.id ORDER BY items.id"
        ):
            yield pickle.loads(item), row and pickle.loads(row)

    def iterate_file(self, *, keep_item_order: bool) -> Iterator[tuple[Any, Any, Any, bool]]:
        """Yield `(row, item, result, is_merged)` in the file's order. An unmatched row or item has None.

        Unmatched items come last or, if `keep_item_order`, after the rows of the items that precede them.
        """
        end = self._count("rows")
        first = self.database.execute("SELECT min(row) FROM matches").fetchone()[0]
        position = f"coalesce(max(row) OVER (ORDER BY id), {first - 1})" if first is not None else end
        existing = self.database.execute(
            "SELECT rows.id, rows.data, items.data, results.data, is_merged FROM rows "
            "LEFT JOIN matches ON row = rows.id LEFT JOIN items ON matches.item = items.id "
            "LEFT JOIN results ON results.item = items.id ORDER BY rows.id"
        )
        added = self.database.execute(
            f"SELECT position, NULL, items.data, results.data, is_merged FROM (SELECT id, row, "
            f"{position if keep_item_order else end} AS position FROM items LEFT JOIN matches ON item = id) "
            "JOIN items USING (id) LEFT JOIN results ON item = id WHERE row IS NULL ORDER BY id"
        )
        for _, *serialized, is_merged in heapq.merge(existing, added, key=lambda record: record[0]):
            row, item, result = (data and pickle.loads(data) for data in serialized)
            yield row, item, result, bool(is_merged)

    def _count(self, source: str, *parameters: str) -> int:
        return self.database.execute(f"SELECT count(*) FROM {source}", parameters).fetchone()[0]
