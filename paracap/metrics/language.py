"""Whether references are in English, which METEOR and rouge-score assume."""

from collections import Counter
from collections.abc import Iterable

ENGLISH_WORDS = ("the", "a", "an", "of", "is", "are", "and", "with", "on", "in", "at", "to")
# The commonest words of languages that use few accents, or none.
FOREIGN_WORDS = """un une le la les des du et dans sur avec el los las una en y con del della di che uno il
um uma com em ein eine einem einer der das und auf mit im een het op met yang dan sedang sebuah seorang
dengan ett och og som bir ve ang ng mga sa na wa ya kwa"""
MIN_FOREIGN_SHARE = 0.1


def is_english(tokenized: Iterable[str]) -> bool:
    """Return True unless non-English words exceed `MIN_FOREIGN_SHARE` and outnumber English stop words."""
    words = Counter(word for text in tokenized for word in text.split())
    foreign = sum(words[word] for word in FOREIGN_WORDS.split())
    foreign += sum(
        count for word, count in words.items() if not word.isascii() and any(map(str.isalpha, word))
    )
    return foreign <= max(sum(words[word] for word in ENGLISH_WORDS), MIN_FOREIGN_SHARE * words.total())
