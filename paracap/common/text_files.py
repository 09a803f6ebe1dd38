"""Reading text and JSON files, with errors that name the file and the line."""

import io
import json
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, TextIO

from paracap.common.errors import UserError

COMPRESSION_MODULES = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "compression.zstd"}
CHUNK_SIZE = 1 << 20  # Characters.
VALUE_START = re.compile(r"[^\s,\ufeff]")


def decode_text(data: bytes, path: Path, encoding: str | None = None) -> str:
    """Decode `data`, the contents of `path`, as UTF-8, UTF-16 or UTF-32.

    An 8-bit code page is never guessed, because the same bytes are valid in several. `encoding` is the one
    that the user named. It applies only to files that are not Unicode, as a source may contain both kinds.
    """
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        if encoding is None:
            raise _create_encoding_error(path, error, error.encoding) from None
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise _create_encoding_error(path, error, encoding) from None


def _create_encoding_error(path: Path, error: UnicodeDecodeError, encoding: str) -> UserError:
    line_number = error.object.count(b"\n", 0, error.start) + 1
    return UserError(
        f"{path}, line {line_number}: byte {error.object[error.start]:#04x} is not valid {encoding}. "
        "Save it as UTF-8 (in Excel, 'CSV UTF-8'). For a data source or predictions, you can instead name "
        "the code page with --encoding: cp1252 (Western European), cp1250 (Central European), "
        "cp1251 (Cyrillic), etc."
    )


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path` before any compression suffix: `.csv` for `a.csv.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSION_MODULES else path).suffix.lower()


def read_bytes(path: Path, size: int = -1) -> bytes:
    """Read at most `size` bytes of `path`, decompressed if its suffix names a compression format."""
    module = COMPRESSION_MODULES.get(path.suffix.lower())
    try:
        with import_module(module).open(path) if module else path.open("rb") as file:
            return file.read(size)
    except Exception as error:  # Each compression module has its own exception types.
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def read_text(path: Path, encoding: str | None = None) -> str:
    return decode_text(read_bytes(path), path, encoding)


def open_text(path: Path, encoding: str | None = None, *, newline: str | None = None) -> TextIO:
    """Open `path` for streaming, with the encoding that `read_text` would use, or raise its error."""
    module = COMPRESSION_MODULES.get(path.suffix.lower())
    open_file = partial(import_module(module).open if module else open, path, "rt", newline=newline)
    for candidate in filter(None, [json.detect_encoding(read_head(path)), encoding]):
        with suppress(Exception):  # `read_text` names the cause.
            with open_file(encoding=candidate) as file:
                deque(iter(partial(file.read, CHUNK_SIZE), ""), maxlen=0)
            return open_file(encoding=candidate)
    return io.StringIO(read_text(path, encoding), newline=newline)


def iter_json_values(path: Path, encoding: str | None = None) -> Iterator[tuple[int, Any]]:
    """Yield the first line number and the value of each top-level item of a JSON or JSON Lines file."""
    decoder = json.JSONDecoder(object_pairs_hook=partial(_build_object, path), strict=False)
    text, line, start, end = "", 1, 0, 0  # `line` is the line number of `text[start]`.
    with open_text(path, encoding) as file:
        while True:
            found = VALUE_START.search(text, end)
            position = found.start() if found else len(text)
            line, start = line + text.count("\n", start, position), position
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                # JSON Lines is read in chunks of whole lines. A value that spans chunks needs the whole file.
                if chunk := file.read(-1 if found else CHUNK_SIZE) + file.readline():
                    text, start, end = text[start:] + chunk, 0, 0
                    continue
                if not found:
                    return
                line += text.count("\n", start, error.pos)
                raise UserError(f"{path}, line {line}: not valid JSON ({error.msg}).") from error
            yield line, value


def _build_object(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):  # The last value would silently replace the others.
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise UserError(f"{path} has the key '{key}' twice in one object. Remove one, or use a list.")
    if "raw" in fields:  # Karpathy's files repeat each text as a list of words, which takes far more memory.
        fields.pop("tokens", None)
    return fields


def read_head(path: Path) -> bytes:
    """Return the first 4,096 bytes of `path` for format detection, or b"" if it is unreadable."""
    try:
        return read_bytes(path, 4096)
    except UserError:
        return b""
