"""A paragraph from the answers to several short questions about one photo.

Asked for a whole paragraph, a small model soon writes from habit and not from the photo. Each answer here
begins afresh from the photo, and ends before that happens. What an earlier one has said is left out, and
so is a thing that the model denies when it is asked outright.
"""

import re
from collections.abc import Sequence, Set
from itertools import chain
from typing import Literal, NamedTuple

from paracap.engine.native.noun_phrases import find_noun_phrases
from paracap.engine.sentences import (
    extract_content_words,
    finalize_sentence,
    has_new_content,
    split_sentences,
    strip_trailing_function_words,
)

MAX_WORDS = 120
MAX_LIST_WORDS = 23  # Words. A list so long was closed by its limit, perhaps in the middle of its last item.
LIST_ITEM = re.compile(r",? (?:and|as well as|along with) (?=an? |the |some |\S+$)|[,;] (?:and )?")
ARTICLE = re.compile(r"\b(?:an?|some|two|three|several) $")
META_TEXT = re.compile(r"\b(?:image|description|Here|Let's)\b")
IMAGE_REFERENCE = re.compile(r",? (?:in|of) th(?:e|is) (?:image|picture|photo)\b")


class Part(NamedTuple):
    """A `sentence`; the `details` that follow a first sentence; or a `list`, whose new items end the text."""

    question: str
    answer_prefix: str
    form: Literal["sentence", "details", "list"] = "sentence"


PARTS = (
    Part("Describe this image in one short sentence.", "A"),
    Part("Describe what the people or things in this image look like.", "The", "details"),
    Part("Describe the foreground of the image in detail.", "In the foreground,"),
    Part("What is in the middle of the image?", "In the middle,"),
    Part("Describe the left side of the image in detail.", "On the left,"),
    Part("Describe the right side of the image in detail.", "On the right,"),
    Part("What can you see in the background?", "In the background, I can see"),
    Part("What objects can you see in this image?", "The objects I can see include", "list"),
    Part("Name all the things that are visible in this image.", "The visible things include", "list"),
)
TOKEN_LIMITS = {"sentence": (0, 36), "details": (32, 62), "list": (0, 40)}  # The fewest and the most.


def find_doubtful_names(answers: Sequence[str]) -> list[str]:
    """The things that only one answer names. Most of what is invented is among them."""
    sentences, items = _parse_answers(answers)
    sources = [*sentences, items]
    names = (
        phrase.name
        for source in sources[1:]
        for text in source
        for phrase in find_noun_phrases(text, is_item=source is items)
        if not any(
            phrase.head_words <= extract_content_words(other) for other in sources if other is not source
        )
    )
    return list(dict.fromkeys(names))


def compose_sentences(answers: Sequence[str], denied: Set[str] = frozenset()) -> list[str]:
    """The sentences, without those that name something `denied`. The first stands whatever follows it."""
    (first, *others), candidate_items = _parse_answers(answers)
    sentences, items = list(first), list[str]()
    for sentence in chain.from_iterable(others):
        is_supported = not any(phrase.name in denied for phrase in find_noun_phrases(sentence))
        if (
            is_supported
            and has_new_content(sentence, sentences)
            and _count_words([*sentences, sentence]) <= MAX_WORDS
        ):
            sentences.append(sentence)
    for item in candidate_items:
        if not any(phrase.name in denied for phrase in find_noun_phrases(item, is_item=True)):
            items += _select_new_item(item, sentences + items)
    while items and _count_words([*sentences, _format_list(items)]) > MAX_WORDS:
        items.pop()
    return [*sentences, _format_list(items)] if items else sentences


def _parse_answers(answers: Sequence[str]) -> tuple[list[list[str]], list[str]]:
    """The sentences of each answer that has some, and the items of all the lists."""
    sentences, items = [], []
    for (_, answer_prefix, form), answer in zip(PARTS, answers, strict=False):
        complete_sentences, remainder = split_sentences(f"{answer_prefix} {answer}".strip())
        if form == "list":
            answer_items = LIST_ITEM.split(strip_trailing_function_words(answer))
            items += answer_items[:-1] if len(answer.split()) >= MAX_LIST_WORDS else answer_items
        elif form == "details":
            sentences.append(
                [sentence for sentence in complete_sentences[1:] if not META_TEXT.search(sentence)]
            )
        else:
            sentence = IMAGE_REFERENCE.sub("", [*complete_sentences, remainder][0]).replace(
                " I can see ", " you can see ", 1
            )
            sentences.append([finalize_sentence(_remove_repeats(sentence))])
    return sentences, items


def _select_new_item(item: str, previous_texts: Sequence[str]) -> list[str]:
    """The item, if what it names is new. Of `a girl holding a spoon`, the spoon may still be."""
    for phrase in find_noun_phrases(item, is_item=True):
        article = ARTICLE.search(item, 0, phrase.start)
        if (article or not phrase.start) and phrase.head_words - extract_content_words(previous_texts):
            return [item[article.start() if article else 0 :]]
    return []


def _remove_repeats(sentence: str) -> str:
    """A list within it names each thing once."""
    first, *others = re.split(r"(?=, )", strip_trailing_function_words(sentence))
    kept = [first]
    for part in others:
        words = extract_content_words([part])
        if not words or words - extract_content_words(kept):
            kept.append(part)
    return sentence if len(kept) > len(others) else "".join(kept)


def _format_list(items: Sequence[str]) -> str:
    *first, last = (IMAGE_REFERENCE.sub("", item) for item in items)
    return finalize_sentence(f"The scene also includes {', '.join(first)}{' and ' * bool(first)}{last}")


def _count_words(texts: Sequence[str]) -> int:
    return sum(len(text.split()) for text in texts)
