"""The things that a text names, found by its grammar alone, and whether the model stands by them."""

import re
from collections.abc import Iterator, Sequence
from math import log
from typing import NamedTuple

import torch

from paracap.engine.sentences import FUNCTION_WORDS, extract_content_words
from paracap.models.backend import Backend, Features

VERIFICATION_PROMPT = "Can you clearly see any {} in this image? Answer yes or no."
MIN_ODDS = 0.37  # Of yes against no. Small models say no to much that is there, so only a firm no counts.

_PHRASE_BOUNDARY = re.compile(r"(?:\b(?:an?|some|two|three|several|are|and|see)|,) (?=\w)")
# A noun phrase, and its last word. It ends where a verb or a preposition begins to say more about it.
_PHRASE = re.compile(
    r"(?!which|that|one of|the other|with |on |in |\w+ing \w)(?:[\w'-]+ )*?([\w-]+)"
    r"(?=[.,;]|$| (?:\w+ing|\w+ed) "
    r"| (?:parked|and|or|with|without|on|in|at|near|next|above|under|behind|that|which|is|are)\b)"
)
GENERIC_NOUNS = {"etc", "item", "thing", "object", "follow", "following", "more", "equipment"}


class NounPhrase(NamedTuple):
    start: int
    name: str
    """Its last words, such as `coffee cup`."""
    head_words: frozenset[str]
    """Its very last, as `extract_content_words` gives it."""


def find_noun_phrases(text: str, *, is_item: bool = False) -> Iterator[NounPhrase]:
    """An item of a list begins with one, too."""
    for start in [0] * is_item + [boundary.end() for boundary in _PHRASE_BOUNDARY.finditer(text)]:
        if (phrase := _PHRASE.match(text, start)) and (
            head_words := extract_content_words([phrase[1]]) - GENERIC_NOUNS
        ):
            words = [word for word in phrase[0].split()[-2:] if word not in FUNCTION_WORDS]
            yield NounPhrase(start, " ".join(words), frozenset(head_words))


@torch.inference_mode()
def find_denied_names(backend: Backend, features: Features, names: Sequence[str]) -> set[str]:
    """Those that the model, asked outright, says are not in the photo."""
    if not names:
        return set()
    vocabulary, questions = backend.vocabulary, [VERIFICATION_PROMPT.format(name) for name in names]
    state = backend.prefill([features] * len(names), 1, 1, questions)
    logits = state.step(
        torch.full((len(names),), vocabulary.decoder_start_token_id, device=backend.device)
    ).float()
    yes, no = (logits[:, tokens[0]] for tokens in vocabulary.encode(["Yes", "No"]))
    return {name for name, odds in zip(names, (yes - no).tolist(), strict=True) if odds < log(MIN_ODDS)}
