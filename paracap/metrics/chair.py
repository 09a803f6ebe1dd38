"""CHAIR (Rohrbach et al. 2018): how often texts name one of COCO's 80 objects that is not in their image."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paracap.metrics.bootstrap import Measure

WORD = re.compile(r"\w+(?:-\w+)*|[^\w\s]")
ANIMALS = (
    *("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe"),
    *("animal", "cub"),
)
# Bigrams with a word that would otherwise count as a separate object, and their replacements.
BIGRAM_REPLACEMENTS = {
    **{f"{age} {animal}": animal for age, animal in product(("baby", "adult"), ANIMALS)},
    **{"passenger jet": "jet", "passenger train": "train", "toilet seat": "toilet"},
    **{"home plate": "", "train track": ""},
}
PLURAL_SUFFIXES = {"men": "man", "mice": "mouse", "geese": "goose", "ves": "f", "ies": "y", "es": "", "s": ""}


class Mention(NamedTuple):
    object: str
    """One of COCO's 80 class names."""
    start: int
    end: int


@dataclass(frozen=True)
class Findings:
    """The objects that one text mentions, and those that are present in its image."""

    mentions: list[Mention]
    present: frozenset[str]

    @property
    def hallucinated(self) -> list[Mention]:
        return [mention for mention in self.mentions if mention.object not in self.present]

    @property
    def named(self) -> frozenset[str]:
        return self.present & {mention.object for mention in self.mentions}


def match_objects(text: str, labels: Collection[str], references: Iterable[str] = ()) -> Findings:
    """Find the objects that `text` mentions. One is present if `labels` or `references` include it."""
    described = (mention.object for reference in references for mention in find_mentions(reference))
    return Findings(find_mentions(text), frozenset(filter(None, [*map(get_coco_name, labels), *described])))


@cache
def get_coco_name(label: str) -> str | None:
    """Return the COCO class that `label` means, as for `Sofas` or `dining_table`, or None."""
    names = [name for name, *_ in _iter_phrases(label.replace("_", " "))]
    return _load_synonyms().get(" ".join(names)) or _load_synonyms().get("".join(names[-1:]))


def compute_chair(findings: Sequence[Findings | None]) -> dict[str, Measure]:
    """Return the three ratios. None stands for an image without labels, which adds to neither term."""

    def build_ratio(count: Callable[[Findings], tuple[int, int]]) -> Measure:
        rows = np.array([count(one) if one else (0, 0) for one in findings], float)
        return Measure(rows, lambda totals: totals[0] / np.maximum(totals[1], 1))

    return {
        "chair_s": build_ratio(lambda one: (bool(one.hallucinated), 1)),
        "chair_i": build_ratio(lambda one: (len(one.hallucinated), len(one.mentions))),
        "object_recall": build_ratio(lambda one: (len(one.named), len(one.present))),
    }


def find_mentions(text: str) -> list[Mention]:
    found = [(name, start, end) for name, start, end in _iter_phrases(text) if name in _load_synonyms()]
    if any(name == "toilet" for name, *_ in found):  # "seat" then does not mean "chair".
        found = [mention for mention in found if mention[0] != "seat"]
    return [Mention(_load_synonyms()[name], start, end) for name, start, end in found]


def _iter_phrases(text: str) -> Iterator[tuple[str, int, int]]:
    """Yield each singularized word or two-word object name, with its start and end offsets."""
    words = [(_singularize(word[0].lower()), *word.span()) for word in WORD.finditer(text)][::-1]
    while words:
        name, start, end = words.pop()
        if words and ((pair := f"{name} {words[-1][0]}") in BIGRAM_REPLACEMENTS or pair in _load_synonyms()):
            name, end = BIGRAM_REPLACEMENTS.get(pair, pair), words.pop()[2]
        yield name, start, end


@lru_cache(maxsize=1 << 16)
def _singularize(word: str) -> str:
    """Return the singular of `word` if that is in CHAIR's vocabulary, or else `word`."""
    forms = (
        word.removesuffix(plural) + end for plural, end in PLURAL_SUFFIXES.items() if word.endswith(plural)
    )
    return next((form for form in (word, *forms) if form in _load_vocabulary()), word)


@cache
def _load_synonyms() -> dict[str, str]:
    lines = Path(__file__).with_name("chair_words.txt").read_text(encoding="utf-8").splitlines()
    groups = (line.lower().split(", ") for line in lines if not line.startswith("#"))
    return {word: group[0] for group in groups for word in group}


@cache
def _load_vocabulary() -> frozenset[str]:
    return frozenset(word for name in (*_load_synonyms(), *BIGRAM_REPLACEMENTS) for word in name.split())
