"""Speculative decoding with n-gram drafts, for a batch of one row.

With one row, a step is bound by memory bandwidth, so a few more tokens cost little. Each forward pass
therefore includes a draft. While the sampler picks the drafted tokens, their logits are already computed.
"""

from collections import Counter, deque
from collections.abc import Sequence

from torch import Tensor

from paracap.models.backend import Rewindable

MAX_CONTEXT_LENGTH, MAX_DRAFT_LENGTH, MAX_CONTEXTS = 3, 5, 200_000
# The first drafted token is free. A later one costs more than it saves below this probability of acceptance.
MIN_ACCEPTANCE = 0.2


class DraftTable:
    """Counts the tokens that followed each context of up to three tokens, in the texts generated so far."""

    def __init__(self) -> None:
        self._counts: dict[tuple[int, ...], Counter[int]] = {}

    def record_last_token(self, tokens: Sequence[int]) -> None:
        for context in _list_contexts(tokens[:-1]):
            if context in self._counts or len(self._counts) < MAX_CONTEXTS:
                self._counts.setdefault(context, Counter())[tokens[-1]] += 1

    def predict_draft(self, tokens: Sequence[int], max_length: int) -> list[int]:
        draft: list[int] = []
        acceptance = 1.0
        while len(draft) < max_length:
            matches = (self._counts.get(context) for context in _list_contexts([*tokens, *draft]))
            if not (counts := next(filter(None, matches), None)):
                break
            ((token, count),) = counts.most_common(1)
            acceptance *= count / (counts.total() + 1)
            if draft and acceptance < MIN_ACCEPTANCE:
                break
            draft.append(token)
        return draft


def _list_contexts(tokens: Sequence[int]) -> list[tuple[int, ...]]:
    """Return the suffixes of `tokens`, longest first."""
    return [tuple(tokens[-size:]) for size in range(min(MAX_CONTEXT_LENGTH, len(tokens)), 0, -1)]


class SpeculativeState:
    """A `DecodeState` of one row, which keeps the logits of its drafted tokens."""

    def __init__(self, state: Rewindable, draft_table: DraftTable, max_new_tokens: int):
        self.state, self.draft_table, self.max_new_tokens = state, draft_table, max_new_tokens
        self.tokens: list[int] = []
        self.drafted: deque[tuple[int, Tensor]] = deque()

    def step(self, tokens: Tensor) -> Tensor:
        self.tokens.append(token := int(tokens))
        self.draft_table.record_last_token(self.tokens)
        if not self.drafted or self.drafted[0][0] != token:
            max_length = min(MAX_DRAFT_LENGTH, self.max_new_tokens - len(self.tokens))
            input_ids = [token, *self.draft_table.predict_draft(self.tokens, max_length)]
            logits = self.state.forward_from(len(self.tokens) - 1, tokens.new_tensor([input_ids]))
            self.drafted = deque(zip(input_ids, logits.split(1), strict=True))
        return self.drafted.popleft()[1]

    def select(self, rows: Tensor) -> None:
        """A single row is never reordered."""
