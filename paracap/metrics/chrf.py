"""chrF (Popović 2015), from sacrebleu. It compares characters, so it needs no tokenizer for any language."""

import unicodedata
from collections.abc import Sequence
from itertools import zip_longest

lazy from sacrebleu.metrics import CHRF

# Typographic quotes and dashes count as their ASCII forms, as they do in the other metrics.
ASCII_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")


def compute_chrf(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Return the corpus score of raw texts, x100, with sacrebleu's defaults."""
    streams = list(zip_longest(*map(_normalize_texts, references)))  # sacrebleu skips None.
    return CHRF().corpus_score(_normalize_texts(predictions), streams).score


def _normalize_texts(texts: Sequence[str]) -> list[str]:
    return [unicodedata.normalize("NFC", text).translate(ASCII_PUNCTUATION) for text in texts]
