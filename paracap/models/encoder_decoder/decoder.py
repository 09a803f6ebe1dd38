"""The interface of an encoder-decoder model's decoder, for any architecture."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from paracap.models.backend import DecodeState


class DecoderInputs(NamedTuple):
    """Right-padded texts for teacher forcing. The rows of one image are adjacent."""

    input_ids: Tensor  # (texts, length), starting with `decoder_start_token_id`
    attention_mask: Tensor  # (texts, length), False at padding
    image_indices: Tensor  # (texts,), ascending


class Decoder(Protocol):
    """`image_embeds` is the bridge's output, (images, vectors, width)."""

    def compute_logits(self, image_embeds: Tensor, texts: DecoderInputs) -> Tensor:
        """Return the logits at the non-padding tokens, in row-major order: (tokens, vocabulary)."""

    def prefill(self, image_embeds: Tensor, num_beams: int, max_new_tokens: int) -> DecodeState:
        """Return the state for generating `num_beams` sequences per image."""


def build_length_mask(lengths: Tensor) -> Tensor:
    """Return the attention mask of right-padded rows with these `lengths`."""
    return torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]
