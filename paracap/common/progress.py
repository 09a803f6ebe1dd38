"""Progress bars, on standard error."""

import logging
import sys
from typing import Any

from tqdm import tqdm


class _LineWriter:
    """A file object for tqdm that writes each update as a separate line."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)


def create_progress_bar(description: str, *, total: int, unit: str, initial: int = 0) -> tqdm:
    """Create a bar that is shown at log level INFO. Without a TTY, it prints a line every 30 seconds."""
    options: dict[str, Any] = {"delay": 0.5, "dynamic_ncols": True}
    if not sys.stderr.isatty():
        options = {"delay": 30, "mininterval": 30, "maxinterval": 60}
        options |= {"file": _LineWriter(), "ncols": 0, "position": 0}
    quiet = not logging.getLogger("paracap").isEnabledFor(logging.INFO)
    return tqdm(
        desc=description, total=total, initial=initial, unit=unit, leave=False, disable=quiet, **options
    )
