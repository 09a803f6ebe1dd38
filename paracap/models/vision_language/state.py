"""The `DecodeState` of a vision-language model."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from paracap.models.fast.kv_cache import RowCache
from paracap.models.vision_language.decoder_batch import DecoderBatch, EmbeddedPrompt
from paracap.models.vision_language.family import Family


class VisionLanguageState:
    """The start token is not a model input: its step returns the logits of the prefill."""

    def __init__(self, family: Family, rows: Sequence[tuple[EmbeddedPrompt, Hashable]], num_beams: int):
        """Each row is a prompt and the key of its shared prefix. A repeated prompt is prefilled once."""
        self.family, self.kv_cache, self.past_length = family, RowCache(), 0
        self.lengths: list[int] = []  # The number of cached tokens of each row.
        self.cache: Any = self.kv_cache
        if rows[0][0].encoder_hidden_states is not None:
            self.cache = EncoderDecoderCache(self.kv_cache, DynamicCache())
        unique_rows = {id(prompt): (prompt, key) for prompt, key in rows}
        prompts = self._prefill_shared_prefixes(list(unique_rows.values()))
        batch = DecoderBatch.collate(prompts)
        encoder_outputs = batch.encoder_hidden_states, batch.encoder_attention_mask
        self.encoder_outputs = [x for x in encoder_outputs if x is not None]
        last_states = self._forward(batch)[range(len(prompts)), [prompt.length - 1 for prompt in prompts]]
        self.lengths = [length + prompt.length for length, prompt in zip(self.lengths, prompts, strict=True)]
        self.position_ids = torch.stack([prompt.next_position for prompt in prompts])  # (rows, axes)
        index_by_id = {prompt_id: index for index, prompt_id in enumerate(unique_rows)}
        indices = self.position_ids.new_tensor([index_by_id[id(prompt)] for prompt, _ in rows])
        beam_indices = indices.repeat_interleave(num_beams)
        self.prefill_logits = family.output_layer(last_states)[beam_indices]
        self.select(beam_indices)

    def _prefill_shared_prefixes(self, rows: list[tuple[EmbeddedPrompt, Hashable]]) -> list[EmbeddedPrompt]:
        """If any prompts share a prefix, prefill each prefix once. Return the remainder of each prompt."""
        prefixes = {key: prompt.get_shared_prefix() for prompt, key in rows if prompt.shared_prefix_length}
        if len(prefixes) == sum(bool(prompt.shared_prefix_length) for prompt, _ in rows):
            self.lengths = [0] * len(rows)
            return [prompt for prompt, _ in rows]
        self.lengths = [0] * len(prefixes)
        self._forward(DecoderBatch.collate(list(prefixes.values())))
        index_by_key = {key: index for index, key in enumerate(prefixes)}
        # A prompt without a prefix copies row 0, and has length 0.
        indices = [index_by_key.get(key, 0) for _, key in rows]
        self.kv_cache.reorder_cache(torch.tensor(indices, device=self.family.device))
        self.lengths = [prompt.shared_prefix_length for prompt, _ in rows]
        return [prompt.remove_shared_prefix() for prompt, _ in rows]

    def step(self, input_ids: Tensor) -> Tensor:
        return self.forward_from(self.past_length, input_ids[:, None])

    def forward_from(self, position: int, input_ids: Tensor) -> Tensor:
        self.rewind(position)
        self.past_length = position + input_ids.shape[1]
        if position:
            return self._compute_logits(input_ids)
        draft_logits = [self._compute_logits(input_ids[:, 1:])] if self.past_length > 1 else []
        return torch.cat([self.prefill_logits, *draft_logits])

    def rewind(self, position: int) -> None:
        if discarded_count := max(self.past_length, 1) - max(position, 1):
            self._shift_positions(-discarded_count)
        self.past_length = position

    def _compute_logits(self, input_ids: Tensor) -> Tensor:
        offsets = torch.arange(input_ids.shape[1], device=input_ids.device)
        position_ids = self.position_ids[:, None] + offsets[:, None]
        embeds = self.family.embed(input_ids, position_ids[..., 0])
        batch = DecoderBatch(embeds, position_ids, torch.zeros_like(input_ids), *self.encoder_outputs)  # type: ignore[arg-type]
        hidden_states = self._forward(batch)
        self._shift_positions(input_ids.shape[1])
        return self.family.output_layer(hidden_states).flatten(0, 1)

    def _forward(self, batch: DecoderBatch) -> Tensor:
        self.kv_cache.allocate_slots(self.lengths, batch.embeds.shape[1], batch.embeds.device)
        return self.family.compute_hidden_states(replace(batch, cache=self.kv_cache), self.cache)

    def _shift_positions(self, offset: int) -> None:
        self.lengths = [length + offset for length in self.lengths]
        self.position_ids = self.position_ids + offset

    def select(self, rows: Tensor) -> None:
        rows = rows.flatten()
        self.lengths, self.position_ids = [self.lengths[i] for i in rows.tolist()], self.position_ids[rows]
        self.encoder_outputs = [x[rows] for x in self.encoder_outputs]
        self.cache.reorder_cache(rows)


class JoinableState(VisionLanguageState):
    """The state of a decoder without cross-attention, which supports continuous batching."""

    def join(self, other: JoinableState) -> None:
        self.kv_cache.append(other.kv_cache, start=len(self.lengths), rows=len(other.lengths))
        self.lengths = self.lengths + other.lengths
        self.position_ids = torch.cat([self.position_ids, other.position_ids])
