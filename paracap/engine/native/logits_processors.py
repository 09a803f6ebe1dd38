"""Logits processors and classifier-free guidance."""

from dataclasses import dataclass
from math import log

import torch
import transformers as hf
from torch import Tensor

from paracap.config.decoding import Decoding
from paracap.engine.native.plain_text import LiteralExemption
from paracap.engine.native.trigram_penalty import TrigramPenalty
from paracap.engine.protocol import SamplingParams
from paracap.models.backend import Backend

# Unconstrained guidance picks tokens that are unlikely either way (Li et al. 2023, contrastive decoding).
PLAUSIBILITY_THRESHOLD = 0.1  # A fraction of the likeliest token's probability.


def apply_guidance(conditional: Tensor, unconditional: Tensor, scale: float) -> Tensor:
    """Combine the logits with the image and those without it, each (rows, vocabulary)."""
    conditional, unconditional = conditional.log_softmax(1), unconditional.log_softmax(1)
    implausible = conditional < conditional.amax(1, keepdim=True) + log(PLAUSIBILITY_THRESHOLD)
    # Not minus infinity: a penalty may ban every plausible token, and the next best must then be known.
    return torch.where(implausible, conditional - 1e3, torch.lerp(unconditional, conditional, scale))


def build_logits_processors(
    backend: Backend, decoding: Decoding, sampling: SamplingParams
) -> hf.LogitsProcessorList:
    """Return the processors that the settings need, in the order that transformers applies them."""
    generation_config, eos_token_ids, device = (
        backend.generation_config,
        list(backend.vocabulary.eos_token_ids),
        backend.device,
    )
    processors = hf.LogitsProcessorList()
    if sampling.presence_penalty or sampling.frequency_penalty:
        processors.append(OpenAIPenalties(sampling.presence_penalty, sampling.frequency_penalty))
    if decoding.repetition_penalty != 1:
        processors.append(hf.RepetitionPenaltyLogitsProcessor(decoding.repetition_penalty))
    if decoding.no_repeat_ngram_size:
        ngram_ban = hf.NoRepeatNGramLogitsProcessor(decoding.no_repeat_ngram_size)
        processors.append(
            LiteralExemption(backend.vocabulary, ngram_ban) if backend.prompting.style else ngram_ban
        )
    if generation_config.bad_words_ids:
        processors.append(hf.NoBadWordsLogitsProcessor(generation_config.bad_words_ids, eos_token_ids))
    if decoding.min_new_tokens:
        processors.append(
            MinNewTokensProcessor(decoding.min_new_tokens, torch.tensor(eos_token_ids, device=device))
        )
    if generation_config.forced_bos_token_id is not None:
        processors.append(hf.ForcedBOSTokenLogitsProcessor(generation_config.forced_bos_token_id))
    if generation_config.forced_eos_token_id is not None:
        length = 1 + (decoding.max_new_tokens or 0)
        processors.append(
            hf.ForcedEOSTokenLogitsProcessor(
                length, generation_config.forced_eos_token_id, device=str(device)
            )
        )
    if generation_config.suppress_tokens:
        processors.append(
            hf.SuppressTokensLogitsProcessor(generation_config.suppress_tokens, device=str(device))
        )
    if decoding.trigram_penalty:
        processors.append(TrigramPenalty(backend.vocabulary, decoding.trigram_penalty))
    if decoding.do_sample and decoding.temperature != 1:
        processors.append(hf.TemperatureLogitsWarper(decoding.temperature))
    if decoding.do_sample and decoding.top_k:
        processors.append(hf.TopKLogitsWarper(decoding.top_k))
    if decoding.do_sample and decoding.top_p < 1:
        processors.append(hf.TopPLogitsWarper(decoding.top_p))
    if decoding.do_sample and sampling.min_p:
        processors.append(hf.MinPLogitsWarper(sampling.min_p))
    return processors


@dataclass(frozen=True)
class MinNewTokensProcessor:
    """transformers' own searches the whole vocabulary for the EOS tokens, at every step."""

    min_new_tokens: int
    eos_token_ids: Tensor

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        is_too_short = tokens.shape[1] <= self.min_new_tokens
        return scores.index_fill(1, self.eos_token_ids, -torch.inf) if is_too_short else scores


@dataclass(frozen=True)
class OpenAIPenalties:
    """Subtracts `presence + frequency * count` from the logit of each token generated `count` > 0 times."""

    presence: float
    frequency: float

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        generated = tokens[:, 1:]
        counts = torch.zeros_like(scores).scatter_add_(1, generated, scores.new_ones(generated.shape))
        return scores - self.frequency * counts - self.presence * counts.clamp(max=1)
