"""Markdown formatting, with escaping of untrusted text."""

import html
import re
from collections.abc import Iterable, Sequence

from paracap.common.plain_text import normalize_text

_MARKUP = re.compile(
    r"""[`*\[\]{}|~#@]
    | (?<![^\W_])_ | _(?![^\W_])     # An underscore inside a word is not markup.
    | :(?=\S) | (?<=www)\.           # Bare links, and emoji codes.
    | ^[-+=](?![\d.])                # List markers.
    """,
    re.IGNORECASE | re.VERBOSE,
)
# The Hub parses LaTeX before Markdown, so a backslash does not escape these.
_LATEX_ENTITIES = str.maketrans({"$": "&dollar;", "\\": "&bsol;"})
_LIST_NUMBER = re.compile(r"^\d+(?=[.)](\s|$))")


def escape_markdown(text: object) -> str:
    """Return `text` as one line, with HTML, links, LaTeX and table delimiters escaped."""
    line = html.escape(" ".join(normalize_text(str(text)).split()), quote=False).translate(_LATEX_ENTITIES)
    return _LIST_NUMBER.sub(r"\g<0>\\", _MARKUP.sub(r"\\\g<0>", line))


def format_bullets(items: Iterable[str]) -> str:
    """Format `items` as a list. They are not escaped: pass plain text through `escape_markdown`."""
    return "\n".join(f"- {item}" for item in items)


def format_code_block(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.strip()}\n{fence}"


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, labels: int = 1) -> str:
    """Format plain-text cells as a padded table. Columns after the first `labels` are right-aligned."""
    columns = []
    for index, column in enumerate(zip(header, *rows, strict=True)):
        title, *cells = map(escape_markdown, column)
        width = max(3, *map(len, [title, *cells]))
        rule, pad = ("-" * width, str.ljust) if index < labels else (":".rjust(width, "-"), str.rjust)
        columns.append([pad(cell, width) for cell in (title, rule, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
