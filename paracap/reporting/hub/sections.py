"""Sections of a model card or a report that are rendered again, while the rest of the file is kept.

A section lies between two HTML comments. The second has a checksum, which shows whether it was edited.
"""

import logging
from collections.abc import Mapping
from pathlib import Path

from xxhash import xxh32_hexdigest

from paracap.common.files import write_text
from paracap.common.migrations import migrate_page

logger = logging.getLogger(__name__)


def mark_section(name: str, content: str) -> str:
    content = content.strip()
    return f"<!-- paracap:{name} -->\n{content}\n<!-- /paracap:{name} {xxh32_hexdigest(content.encode())} -->"


def replace_sections(path: Path, contents: Mapping[str, str]) -> None:
    """Replace the sections of `path` that `contents` names. Back up the file if one may have been edited."""
    original = path.read_text(encoding="utf-8")
    text, needs_backup = migrate_page(original, path.suffix), False
    for name, content in contents.items():
        before, _, rest = text.partition(f"<!-- paracap:{name} -->")
        old_content, end_marker, rest = rest.partition(f"<!-- /paracap:{name} ")
        if end_marker:
            checksum, _, after = rest.partition("-->")
            needs_backup |= checksum.strip() != xxh32_hexdigest(old_content.strip().encode())
            text = before + mark_section(name, content) + after
    if needs_backup:
        backup = path.with_stem(f"{path.stem}-{xxh32_hexdigest(original.encode())}")
        write_text(backup, original)
        logger.warning(f"Sections of {path} that may contain edits were replaced. The old file is {backup}.")
    write_text(path, text)
