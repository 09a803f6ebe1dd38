"""Greedy search, multinomial sampling and beam search. They match transformers' `generate`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paracap.config.decoding import Decoding

type LogitsProcessor = Callable[[Any, Tensor], Tensor]


@dataclass
class Sampler(ABC):
    """An image's rows, which are beams or samples, leave the batch together."""

    image_count: int
    rows_per_image: int
    decoding: Decoding
    eos_token_ids: tuple[int, ...]
    logits_processor: LogitsProcessor
    generator: torch.Generator | None = None

    def __post_init__(self) -> None:
        self.active = list(range(self.image_count))
        self.aborted: set[int] = set()
        self.sequences: list[list[list[int]]] = [[] for _ in self.active]
        """The generated tokens, by image and sample."""

    @abstractmethod
    def sample(self, tokens: Tensor, logits: Tensor) -> tuple[list[list[int]], list[int]]:
        """Return each remaining image's rows of `tokens`, and the next token of each of those rows."""

    def _filter_active(self, is_unfinished: Iterable[Any]) -> list[int]:
        """Keep the unfinished images that are not aborted, and return their previous indices in `active`."""
        indices = [i for i, keep in enumerate(is_unfinished) if keep and self.active[i] not in self.aborted]
        self.active = [self.active[index] for index in indices]
        return indices


class IndependentSampler(Sampler):
    """Extends each row independently, greedily or by sampling."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.sequences = [[[] for _ in range(self.rows_per_image)] for _ in self.active]

    def sample(self, tokens: Tensor, logits: Tensor) -> tuple[list[list[int]], list[int]]:
        scores, width = self.logits_processor(tokens, logits), self.rows_per_image
        next_tokens = (
            _sample_tokens(scores, self.generator) if self.decoding.do_sample else scores.argmax(1)
        ).tolist()
        images = [self.sequences[image] for image in self.active]
        for sequence, token in zip((one for image in images for one in image), next_tokens, strict=True):
            if not self._has_ended(sequence):
                sequence.append(token)
        indices = self._filter_active(not all(map(self._has_ended, image)) for image in images)
        rows = [list(range(index * width, (index + 1) * width)) for index in indices]
        return rows, [next_tokens[row] for image in rows for row in image]

    def _has_ended(self, tokens: list[int]) -> bool:
        return bool(tokens) and (
            tokens[-1] in self.eos_token_ids or len(tokens) == self.decoding.max_new_tokens
        )


def _sample_tokens(scores: Tensor, generator: torch.Generator | None) -> Tensor:
    """Sample a token for each row. `torch.multinomial` would draw a random number for every token id."""
    cumulative = scores.softmax(1).cumsum(1)
    thresholds = (1 - torch.rand(len(scores), 1, generator=generator, device=scores.device)) * cumulative[
        :, -1:
    ]
    return torch.searchsorted(cumulative, thresholds)[:, 0]


class BeamSearchSampler(Sampler):
    def __post_init__(self) -> None:
        super().__post_init__()
        # An image's beams start equal, so only the first is expanded.
        self.beam_scores = ([0.0] + [-1e9] * (self.rows_per_image - 1)) * self.image_count
        self.hypotheses: list[list[tuple[float, list[int]]]] = [[] for _ in self.active]

    def sample(self, tokens: Tensor, logits: Tensor) -> tuple[list[list[int]], list[int]]:
        length, vocab_size, num_beams = tokens.shape[1], logits.shape[1], self.rows_per_image
        log_probs = self.logits_processor(tokens, logits.log_softmax(1))
        totals = log_probs + logits.new_tensor(self.beam_scores)[:, None]
        best = totals.view(len(self.active), -1).topk((1 + len(self.eos_token_ids)) * num_beams)
        best_scores, best_indices = best.values.tolist(), best.indices.tolist()
        candidates, cpu_tokens = [], tokens.cpu()  # Copied once, since each read synchronizes with a GPU.
        for slot, image in enumerate(self.active):
            beams = []
            for rank, (score, index) in enumerate(zip(best_scores[slot], best_indices[slot], strict=True)):
                row, token = divmod(slot * num_beams * vocab_size + index, vocab_size)
                if token not in self.eos_token_ids and length != self.decoding.max_new_tokens:
                    beams.append((score, row, token))
                elif rank < num_beams:
                    self._add_hypothesis(image, score, [*cpu_tokens[row, 1:].tolist(), token])
            candidates.append(beams if beams and self._can_improve(image, beams[0][0], length) else [])
        kept = [candidates[slot][:num_beams] for slot in self._filter_active(candidates)]
        self.beam_scores = [score for beams in kept for score, _, _ in beams]
        rows = [[row for _, row, _ in beams] for beams in kept]
        return rows, [token for beams in kept for *_, token in beams]

    def _add_hypothesis(self, image: int, score: float, tokens: list[int]) -> None:
        ranked = [*self.hypotheses[image], (score / len(tokens) ** self.decoding.length_penalty, tokens)]
        self.hypotheses[image] = sorted(ranked, key=lambda entry: -entry[0])[: self.rows_per_image]
        self.sequences[image] = [self.hypotheses[image][0][1]]

    def _can_improve(self, image: int, best_score: float, length: int) -> bool:
        hypotheses, decoding = self.hypotheses[image], self.decoding
        if len(hypotheses) < self.rows_per_image:
            return True
        if decoding.early_stopping is True:
            return False
        if decoding.early_stopping == "never" and decoding.length_penalty > 0:
            length = decoding.max_new_tokens or length
        return best_score / length**decoding.length_penalty > hypotheses[-1][0]
