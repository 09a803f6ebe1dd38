"""Split names and their aliases, and held-out splits for data that has none."""

import heapq
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import PurePath

from xxhash import xxh3_64_intdigest

from paracap.common.errors import UserError

ALIASES = {
    **dict.fromkeys(("train", "training", "restval"), "train"),  # Papers train on Karpathy's `restval`.
    **dict.fromkeys(("validation", "val", "valid", "validate", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
HELD_OUT_FRACTION = 0.1
MAX_HELD_OUT = 5000


def parse_split(value: object) -> str:
    if split := ALIASES.get(str(value).strip().lower()):
        return split
    problem = "The split is empty" if value in (None, "") else f"'{value}' is not a split"
    raise UserError(f"{problem}; use train, validation or test.")


def get_directory_split(path: PurePath) -> str | None:
    """Return the split of a file under a directory such as `train` or `val2017`."""
    names = (
        re.sub(r"[\W_]*(\d+|set|data|images)$", "", name.lower()) for name in reversed(path.parent.parts)
    )
    return next((ALIASES[name] for name in names if name in ALIASES), None)


def get_file_split(path: PurePath) -> str | None:
    """Return the split of a file such as `captions_val.csv`, `train-00001.parquet` or `test/metadata.csv`."""
    named = {ALIASES[word] for word in re.findall("[a-z]+", path.stem.lower()) if word in ALIASES}
    return named.pop() if len(named) == 1 else get_directory_split(path)


def find_missing_splits(given: Collection[str]) -> tuple[str, ...]:
    """Return the splits to hold out: validation if it is missing, and test if there is only train."""
    if "train" not in given or "validation" in given:
        return ()
    return ("validation",) if "test" in given else ("validation", "test")


def hash_to_unit_interval(key: str, seed: int) -> float:
    """Hash `key` and `seed` to a number in [0, 1)."""
    return xxh3_64_intdigest(f"{seed}/{key}".encode()) / 2**64


def create_splitter(
    get_values: Callable[[], Iterable[float]], count: int, splits: Collection[str]
) -> Callable[[float], str]:
    """Return a function from an image's hash value to its split: test if lowest, validation if highest.

    Each value depends on one image, so adding images moves none, unless `MAX_HELD_OUT` applies.
    """
    max_count = min(MAX_HELD_OUT, (count - 1) // max(len(splits), 1))
    lowest = heapq.nsmallest(max_count, get_values()) if "test" in splits else []
    highest = heapq.nlargest(max_count, get_values()) if "validation" in splits else []
    test = [value for value in lowest if value < HELD_OUT_FRACTION] or lowest[:1]
    validation = [value for value in highest if value > 1 - HELD_OUT_FRACTION] or highest[:1]
    max_test, min_validation = max(test, default=-1), min(validation, default=2)
    return lambda value: "test" if value <= max_test else "validation" if value >= min_validation else "train"
