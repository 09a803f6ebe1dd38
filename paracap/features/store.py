"""Entries of any size on disk, by key: shared between processes, and safe to kill.

`values.bin` holds the values, and `keys.bin` an index entry for each: its key, offset, size and checksum. An
index entry is written after its value is on disk, so a partial write is ignored. A value that does not match
its checksum counts as missing, and is stored again. A truncated SQLite file would lose every entry instead.
"""

import os
import struct
import threading
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock
from xxhash import xxh3_64_intdigest

from paracap.common.files import flush

INDEX_ENTRY = struct.Struct("<16sQQQ")


class FeatureStore:
    def __init__(self, directory: Path):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory, self._keys, self._values = directory, directory / "keys.bin", directory / "values.bin"
        self._keys.touch()
        self._values.touch()
        self._count = 0
        self._index: dict[bytes, tuple[int, int, int]] = {}
        self._index_lock = threading.Lock()

    def __len__(self) -> int:
        self._refresh_index()
        return len(self._index)

    def get(self, key: bytes) -> bytes | None:
        if (value := self._read(key)) is None:
            self._refresh_index()
        return self._read(key) if value is None else value

    def add(self, entries: Mapping[bytes, bytes]) -> None:
        """Store the `entries` whose keys are missing. Existing entries never change."""
        with FileLock(self.directory / "lock"):
            new = {key: value for key, value in entries.items() if self.get(key) is None}
            index_entries = []
            with self._values.open("ab") as file:
                for key, value in new.items():
                    index_entries.append(
                        INDEX_ENTRY.pack(key, file.tell(), len(value), xxh3_64_intdigest(value))
                    )
                    file.write(value)
            flush(self._values)
            with self._keys.open("ab") as file:
                file.truncate(file.tell() - file.tell() % INDEX_ENTRY.size)
                file.writelines(index_entries)
            flush(self._keys)

    def _read(self, key: bytes) -> bytes | None:
        start, size, checksum = self._index.get(key, (0, 0, 0))
        with self._values.open("rb", buffering=0) as file:
            if not size or start + size > os.fstat(file.fileno()).st_size:
                return None
            file.seek(start)
            value = file.read(size)
        return value if xxh3_64_intdigest(value) == checksum else None

    def _refresh_index(self) -> None:
        """Read the index entries that any process has added since the last call."""
        with self._index_lock, self._keys.open("rb") as file:
            file.seek(self._count * INDEX_ENTRY.size)
            while len(index_entry := file.read(INDEX_ENTRY.size)) == INDEX_ENTRY.size:
                key, start, size, checksum = INDEX_ENTRY.unpack(index_entry)
                self._index[key], self._count = (start, size, checksum), self._count + 1
