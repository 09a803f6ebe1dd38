"""The soft penalty on repeated word trigrams (Melas-Kyriazi et al. 2018), for any subword vocabulary."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from transformers import LogitsProcessor

from paracap.models.vocabulary import Vocabulary


class TrigramPenalty(LogitsProcessor):
    """Subtracts `penalty` from a word's logit for each earlier time that it followed the last two words.

    Case is ignored, and a punctuation mark counts as a word. Only a word's first token is penalized, since
    a penalty on a later one would cause misspellings.
    """

    def __init__(self, vocabulary: Vocabulary, penalty: float):
        self.pieces, self.token_ids_by_piece, self.penalty = (
            vocabulary.pieces,
            _index_pieces(vocabulary),
            penalty,
        )

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        penalties = [
            (row, token, count * self.penalty)
            for row, tokens in enumerate(input_ids[:, 1:].tolist())
            for first_piece, count in self._count_next_words(tokens).items()
            for token in self.token_ids_by_piece[first_piece]
        ]
        if not penalties:
            return scores
        rows, tokens, amounts = zip(*penalties, strict=True)
        indices = (torch.tensor(rows), torch.tensor(tokens))
        return scores.index_put(indices, -scores.new_tensor(amounts), accumulate=True)

    def _count_next_words(self, tokens: Sequence[int]) -> Counter[str]:
        """Count the words that have followed the last two words, by the text of their first token."""
        words: list[str] = []
        first_pieces: list[str] = []
        # A padded embedding table has ids beyond the tokenizer's, which decode to nothing.
        for piece in (self.pieces[token].lower() for token in tokens if token < len(self.pieces)):
            if words and piece[:1].isalnum() and words[-1][-1:].isalnum():
                words[-1] += piece
            else:
                words.append(piece.lstrip())
                first_pieces.append(piece)
        return Counter(first_pieces[i + 2] for i in range(len(words) - 2) if words[i : i + 2] == words[-2:])


@lru_cache(maxsize=4)
def _index_pieces(vocabulary: Vocabulary) -> dict[str, list[int]]:
    """Return the token ids of each lowercased piece."""
    token_ids_by_piece = defaultdict(list)
    for token, piece in enumerate(vocabulary.pieces):
        token_ids_by_piece[piece.lower()].append(token)
    return token_ids_by_piece
