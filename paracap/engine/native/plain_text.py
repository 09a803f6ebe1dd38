"""Logits processors for styles: no Markdown, no lists, and an end on a whole sentence.

Numbers and quotations are literals, copied from the image. No processor here alters one.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from paracap.engine.native.sampler import LogitsProcessor
from paracap.engine.sentences import (
    has_new_content,
    has_sentence_end,
    is_ambiguous_end,
    is_in_literal,
    split_sentences,
)
from paracap.models.vocabulary import Vocabulary

# These match token pieces. Byte-level vocabularies have their own letters for a line break and a tab.
LINE_BREAK = re.compile("[\n\r\u010a\u010d]|<0x0A>")
MARKUP = re.compile("\\*\\*|##|__|~~|[`\t\u0109]|^ ?<.+>$|^ ?\\[.+\\]$")  # And control tokens.
# Outside a literal, a colon introduces a list and an asterisk opens emphasis.
MARKUP_OUTSIDE_LITERAL = re.compile(r":(?!/)|\*")
# A bullet, heading, table or tag can only open a sentence: elsewhere these spell `9 - 5`, `#1` or `<5`.
MARKUP_AT_SENTENCE_START = re.compile(r"^ ?[-#|<>\[{]")
CHARACTERS_PER_TOKEN = 4.5
# In the last `PERIOD_BIAS_TOKENS` of the target length, the period's logit grows by `PERIOD_BIAS` per token,
# so that the sentence ends where its grammar allows.
PERIOD_BIAS_TOKENS, PERIOD_BIAS = 9, 1.5


@dataclass(frozen=True)
class PlainTextLogitsProcessor:
    vocabulary: Vocabulary
    single_sentence: bool = False
    target_characters: int | None = None
    """Near this length, or near `target_tokens`, the period grows likelier."""
    target_tokens: int | None = None
    min_tokens: int = 0

    def __call__(self, tokens: Tensor, logits: Tensor) -> Tensor:
        masks = _build_masks(self.vocabulary, logits.shape[1], logits.device)
        scores = logits.clone()
        for row, generated in enumerate(tokens[:, 1:].tolist()):
            text = self.vocabulary.decode(generated)
            in_literal, at_end = is_in_literal(text), has_sentence_end(text)
            if not text or (at_end and not is_ambiguous_end(text)):
                scores[row] += masks.bans_at_sentence_start
            else:
                scores[row] += masks.bans_in_literal if in_literal else masks.bans
            if not text or len(generated) < self.min_tokens:
                scores[row, list(self.vocabulary.eos_token_ids)] = -torch.inf
            elif at_end:
                # The tokens that would begin something new vote for EOS. `3.` can still become `3.5`.
                stopping = masks.breaks
                if self._is_complete(text):
                    stopping = stopping | (masks.capitals if is_ambiguous_end(text) else masks.word_starts)
                scores[row].masked_fill_(stopping, -torch.inf)
                scores[row, self.vocabulary.eos_token_id] = logits[row][stopping].logsumexp(0)
                continue
            if not in_literal and (bias := self._compute_period_bias(text, len(generated))):
                scores[row, masks.period_ids] += bias
        return scores

    def _compute_period_bias(self, text: str, token_count: int) -> float:
        remaining = [PERIOD_BIAS_TOKENS]
        if self.target_tokens:
            remaining.append(self.target_tokens - token_count)
        if self.target_characters:
            remaining.append(int((self.target_characters - len(text)) / CHARACTERS_PER_TOKEN))
        return PERIOD_BIAS * (PERIOD_BIAS_TOKENS - min(remaining))

    def _is_complete(self, text: str) -> bool:
        """A sentence that only repeats earlier ones is the start of a loop."""
        *earlier, last = split_sentences(text)[0] or [text]
        return self.single_sentence or not has_new_content(last, earlier)


@dataclass(frozen=True)
class LiteralExemption:
    """Applies a repetition ban except to literals: `$10.00 or $20.00` repeats a 4-gram of tokens."""

    vocabulary: Vocabulary
    processor: LogitsProcessor

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        digits = _build_masks(self.vocabulary, scores.shape[1], scores.device).digits
        in_literal = [is_in_literal(self.vocabulary.decode(row)) for row in tokens[:, 1:].tolist()]
        exempt = digits | digits.new_tensor(in_literal)[:, None]
        return torch.where(exempt, scores, self.processor(tokens, scores))


@dataclass(frozen=True)
class _TokenMasks:
    """Each tensor is (vocabulary,). The bans are additive, and the others boolean."""

    bans: Tensor
    bans_in_literal: Tensor
    bans_at_sentence_start: Tensor
    breaks: Tensor
    word_starts: Tensor
    capitals: Tensor
    digits: Tensor
    period_ids: list[int]


@lru_cache(maxsize=4)
def _build_masks(vocabulary: Vocabulary, size: int, device: torch.device) -> _TokenMasks:
    pieces = (vocabulary.pieces + ["<unused>"] * size)[:size]  # The embedding table may be padded.

    def match_pieces(pattern: re.Pattern[str] | str) -> Tensor:
        return torch.tensor(list(map(bool, map(re.compile(pattern).search, pieces))), device=device)

    def to_additive(banned: Tensor) -> Tensor:
        bans = torch.zeros(size, device=device).masked_fill_(banned, -torch.inf)
        bans[[*vocabulary.eos_token_ids, *vocabulary.prefix_token_ids]] = 0
        return bans

    breaks = match_pieces(LINE_BREAK)
    always_banned = match_pieces(MARKUP) | breaks
    banned = always_banned | match_pieces(MARKUP_OUTSIDE_LITERAL)
    breaks[list(vocabulary.eos_token_ids)] = True
    return _TokenMasks(
        bans=to_additive(banned),
        bans_in_literal=to_additive(always_banned),
        bans_at_sentence_start=to_additive(banned | match_pieces(MARKUP_AT_SENTENCE_START)),
        breaks=breaks,
        word_starts=match_pieces("^ "),
        capitals=match_pieces("^ [A-Z]"),
        digits=match_pieces(r"^ ?[0-9]"),
        period_ids=[token for token, piece in enumerate(pieces) if piece.strip() == "."],
    )
