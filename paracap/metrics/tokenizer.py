"""The COCO caption protocol's text preparation: Treebank tokens, in lower case, without punctuation.

Scripts that are written without spaces are split into characters.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

import regex

from paracap.metrics.treebank import RULES

# Brackets are missing because the protocol keeps them, as "-lrb-" and the like.
PUNCTUATION = frozenset({"", "'", "''", "`", "``", ".", "?", "!", ",", ":", ";", "-", "--", "..."})

# A space that no rule looks across. Some do look, in "3 1/2", "No. 5" and "plan B. The".
_PLAIN_SPACE = re.compile(r" (?<![^A-Za-z][A-Za-z]\. )(?<!^[A-Za-z]\. )(?!(?<=[\d.)] )\d)")

# The Treebank rules would keep a Chinese sentence whole, and drop the vowel signs of Thai and Tamil.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_INDIC = r"\u0900-\u0dff"
_OTHER_SCRIPTS = regex.compile(
    rf"[[\u3001-\u303f\uff01-\uff65{_UNSPACED}{_INDIC}・،؛؟¡¿]&&\p{{P}}]"  # Their punctuation is dropped.
    rf"|((?=[{_UNSPACED}])\X|[{_INDIC}][[{_INDIC}\u200c\u200d]--\p{{P}}]*)",
    regex.VERSION1,
)


def tokenize(text: str) -> str:
    """Return the tokens of `text`, joined by spaces. A token such as "3 1/2" holds a no-break space."""
    line = " ".join(unicodedata.normalize("NFC", text).split())
    pieces = [line] if "<" in line else _PLAIN_SPACE.split(line)  # A tag may hold any number of spaces.
    return " ".join(filter(None, map(_tokenize_piece, pieces)))


@lru_cache(maxsize=1 << 16)
def _tokenize_piece(piece: str) -> str:
    parts = _OTHER_SCRIPTS.split(piece)  # Every second one is a token already, or None.
    return " ".join(
        filter(None, (part if index % 2 else _tokenize_treebank(part) for index, part in enumerate(parts)))
    )


def _tokenize_treebank(piece: str) -> str:
    tokens = (token.lower().replace(" ", "\N{NO-BREAK SPACE}") for token in _scan(piece + " "))
    return " ".join(token for token in tokens if token not in PUNCTUATION)


def _scan(text: str) -> Iterator[str]:
    """Yield tokens. At each position the longest match wins, and the earliest rule wins a tie."""
    position = 0
    while position < len(text) - 1:
        matches = [(match, rule) for rule in RULES if (match := rule.pattern.match(text, position))]
        match, rule = max(matches, key=lambda found: found[0].end())
        yield rule.normalize(match["token"])
        position = match.end("token")
