"""Embedded prompts and texts of any length, padded into a decoder's batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from paracap.models.fast.kv_cache import RowCache

# Reserved segment ids. A text's segment id is its index, from 0.
PADDING, PROMPT, IMAGE = -3, -2, -1


class Segment(NamedTuple):
    """Consecutive tokens of a row."""

    embeds: Tensor  # (length, width)
    position_ids: Tensor  # (length, axes); Qwen-VL has three axes, and the others one
    segment_ids: Tensor  # (length,)


def concatenate_segments(*segments: Segment) -> Segment:
    return Segment(*map(torch.cat, zip(*segments, strict=True)))


@dataclass(frozen=True)
class EmbeddedPrompt:
    """The decoder's input before the answer: an image and a prompt."""

    segment: Segment
    encoder_hidden_states: Tensor | None = None
    """The input of cross-attention, (vectors, width), if the decoder has it."""
    deepstack_features: Tensor | None = None
    """What Qwen3-VL adds to the image tokens in its first layers, (layers, vectors, width)."""
    shared_prefix_length: int = 0
    """The number of leading tokens that are equal in every prompt about this image."""

    @property
    def length(self) -> int:
        return len(self.segment.embeds)

    @property
    def next_position(self) -> Tensor:
        return self.segment.position_ids[-1] + 1

    def get_shared_prefix(self) -> EmbeddedPrompt:
        return replace(self, segment=Segment(*(x[: self.shared_prefix_length] for x in self.segment)))

    def remove_shared_prefix(self) -> EmbeddedPrompt:
        return EmbeddedPrompt(Segment(*(x[self.shared_prefix_length :] for x in self.segment)))


def create_prompt_segment(
    embeds: Tensor, *, is_image: Tensor | None = None, position_ids: Tensor | None = None
) -> Segment:
    indices = torch.arange(len(embeds), device=embeds.device)
    segment_ids = (
        torch.full_like(indices, PROMPT) if is_image is None else torch.where(is_image, IMAGE, PROMPT)
    )
    return Segment(embeds, indices[:, None] if position_ids is None else position_ids, segment_ids)


@dataclass(frozen=True)
class DecoderBatch:
    """The right-padded input of one forward pass."""

    embeds: Tensor  # (rows, length, width)
    position_ids: Tensor  # (rows, length, axes)
    segment_ids: Tensor  # (rows, length)
    encoder_hidden_states: Tensor | None = None  # (rows, vectors, width)
    encoder_attention_mask: Tensor | None = None  # (rows, vectors)
    deepstack_features: list[Tensor] = field(default_factory=list)
    cache: RowCache | None = None
    """The KV cache of earlier tokens. With it, each row has one text, at the cache's `cache_positions`."""

    @classmethod
    def collate(cls, prompts: Sequence[EmbeddedPrompt], texts: Sequence[Sequence[Segment]] = ()) -> Self:
        """Return a batch with a row for each prompt, followed by its `texts`."""
        pairs = zip(prompts, texts or [()] * len(prompts), strict=True)
        rows = [concatenate_segments(prompt.segment, *segments) for prompt, segments in pairs]
        embeds = pad_sequence([row.embeds for row in rows], True)
        position_ids = pad_sequence([row.position_ids for row in rows], True)
        segment_ids = pad_sequence([row.segment_ids for row in rows], True, PADDING)
        states = [one.encoder_hidden_states for one in prompts if one.encoder_hidden_states is not None]
        if not states:
            deepstack = [one.deepstack_features for one in prompts if one.deepstack_features is not None]
            return cls(embeds, position_ids, segment_ids, deepstack_features=deepstack)
        masks = [state.new_ones(len(state), dtype=torch.long) for state in states]
        return cls(embeds, position_ids, segment_ids, pad_sequence(states, True), pad_sequence(masks, True))

    def build_attention_mask(self, *, bidirectional_image: bool = False, window: int | None = None) -> Tensor:
        """Return (rows, 1, queries, keys). A token attends to its row's prompt, and causally to its text."""
        query_ids, key_ids = self.segment_ids[:, :, None], self.segment_ids[:, None, :]
        # Only boolean tensors are quadratic in the length. Distances in int64 would be 8 times as large.
        if self.cache is None:
            visible = ((key_ids == query_ids) | (key_ids == PROMPT) | (key_ids == IMAGE)).tril()
            query_positions, key_positions = self.position_ids[:, :, :1], self.position_ids[:, None, :, 0]
        else:
            query_positions = self.cache.cache_positions[..., None]
            key_positions = torch.arange(self.cache.key_length, device=key_ids.device)
            visible = query_positions >= key_positions
        if bidirectional_image:  # An image is always in the first pass.
            visible[..., : key_ids.shape[2]] |= (query_ids == IMAGE) & (key_ids == IMAGE)
        if window:
            visible &= query_positions - window < key_positions
        # Additive, because eager attention would add a boolean mask to its scores as 0 and 1.
        return torch.zeros_like(visible, dtype=self.embeds.dtype).masked_fill_(~visible, -torch.inf)[:, None]
