"""Parsing one cell of a row as texts, object names, an image name or an embedded image."""

import ast
import base64
import json
import posixpath
import re
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

from xxhash import xxh3_128_hexdigest

from paracap.common.errors import UserError
from paracap.common.locations import get_cache_directory
from paracap.data.fetch import create_once, is_url

BASE64_PREFIXES = ("data:", "/9j/", "iVBORw0KGgo")  # A data URL, or a bare JPEG or PNG.
ROUNDED_NUMBER = re.compile(r"\d[.,]\d+[Ee]\+\d+")


def parse_object_names(cell: object) -> tuple[str, ...] | None:
    """Parse a list of names or a comma-separated string. Return None for anything else, such as boxes."""
    if isinstance(cell, str):
        cell = re.split("[,;]", re.sub(r"""[][]|(?<!\w)["']|["'](?!\w)""", " ", cell))
    if not isinstance(cell, list) or not all(isinstance(name, str) for name in cell):
        return None
    return tuple(filter(None, map(str.strip, cell)))


def parse_texts(value: object) -> list[str]:
    """Return the texts of a cell: a string, a list, a list's repr, or objects that each contain a text."""
    match value:
        case str() if value[-1:] == "]" and value.startswith(("['", '["', "[]")):
            return _parse_list_repr(value)
        case str():
            return [value]
        case list() | tuple():
            return [text for item in value for text in parse_texts(item)]
        case {"raw": inner} | {"caption": inner} | {"text": inner}:
            return parse_texts(inner)
        case None | {"error": _} | {"body": {"error": _}}:  # A batch API's failed request has no text.
            return []
        case float() if value != value:  # NaN, as pandas writes an empty cell.
            return []
    raise UserError(f"The text is {str(value)[:60]}, not words. Name the right column with --text_column.")


def _parse_list_repr(cell: str) -> list[str]:
    # NumPy writes its arrays without commas, and Python would concatenate those strings.
    literals = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
    if literals.sub("", cell).strip("[], \r\n"):
        return [cell]
    try:
        return [
            json.loads(text) if text[0] == '"' else ast.literal_eval(text) for text in literals.findall(cell)
        ]
    except (ValueError, SyntaxError) as error:
        raise UserError(f"The list of texts {cell[:60]} cannot be read. Give each text a row.") from error


def parse_image_name(value: object) -> str:
    """Normalize a path, URL or id: forward slashes, and no redundant dots."""
    match value:
        case str() if value.startswith(("['", '["')) and (names := _parse_list_repr(value)) != [value]:
            return parse_image_name(names)
        case str() if name := value.strip():
            return name if is_url(name) else _normalize_path(name)
        case int() | float() if value % 1 == 0:
            return str(int(value))
        case {"path": inner} | [inner]:
            return parse_image_name(inner)
        case [_, _, *_]:
            raise UserError(
                f"This row has {len(value)} images, and paracap describes one at a time. Give each a row."
            )
        case None | str() | []:
            raise UserError("No image is named. Every row needs one, also where an image has several rows.")
    raise UserError(
        f"The image is {str(value)[:60]}, not a file name. Name the right column with --image_column."
    )


@lru_cache(maxsize=1)  # An image's rows are usually adjacent.
def _normalize_path(name: str) -> str:
    if name.startswith("file://"):
        name = unquote(name.removeprefix("file://"))
    if ROUNDED_NUMBER.fullmatch(name):
        raise UserError(f"A spreadsheet has rounded an image's id to {name}. Save that column as text.")
    if name.removesuffix(".0").isdigit():
        return name.removesuffix(".0")
    return posixpath.normpath(name.replace("\\", "/"))


def get_embedded_image(cell: object) -> tuple[bytes, str]:
    """Return the image bytes and the file name in `cell`. Either may be empty."""
    if isinstance(cell, list) and cell:  # Chat-format data lists its images.
        return get_embedded_image(cell[0])
    if isinstance(cell, dict):
        return cell.get("bytes") or b"", cell.get("path") or ""
    return cell if isinstance(cell, bytes) else b"", ""


def decode_embedded_image(cell: object) -> bytes | None:
    """Return the image file in `cell`, or None if `cell` gives a name."""
    match cell:
        case str() if cell.startswith(BASE64_PREFIXES):
            try:
                return base64.b64decode(cell.rpartition(",")[2] + "==", altchars=b"-_")
            except ValueError as error:
                raise UserError(f"The image {cell[:40]}... is not valid base64: {error}.") from None
        case [inner]:
            return decode_embedded_image(inner)
        case {"bytes": bytes(data), **others} if not others.get("path"):
            return data
    return None


def cache_image(data: bytes) -> Path:
    """Return a cache file that contains `data`, because an index stores only paths."""
    return create_once(
        get_cache_directory("embedded") / xxh3_128_hexdigest(data), lambda path: path.write_bytes(data)
    )
