"""Hashes of table cells that survive a round trip through CSV and a spreadsheet."""

import json

from xxhash import xxh3_64_hexdigest


def format_cell(value: object) -> str:
    """Return `value` as the text of a CSV cell. None and NaN are empty."""
    if isinstance(value, str):
        return value
    if value is None or value != value:
        return ""
    is_json = isinstance(value, bool | list | tuple | dict)
    return json.dumps(value, ensure_ascii=False, default=str) if is_json else str(value)


def hash_values(*values: object) -> str:
    """Hash `values`, ignoring what a spreadsheet may change: line endings and surrounding whitespace."""
    texts = [(value if isinstance(value, str) else format_cell(value)).strip() for value in values]
    return hash_text("\0".join(texts))


def hash_cell(name: str, value: object) -> str:
    text = format_cell(value).strip()
    return text and hash_text(f"{name}\0{text}")[:6]


def hash_text(text: str) -> str:
    return xxh3_64_hexdigest(text.replace("\r\n", "\n").encode(errors="backslashreplace"))[:12]
