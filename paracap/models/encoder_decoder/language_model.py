"""Any causal language model as a decoder, with the image in cross-attention or as a prefix."""

from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from paracap.models.backend import DecodeState
from paracap.models.encoder_decoder.decoder import DecoderInputs, build_length_mask

# Model types that accept both a 4-D mask and `position_ids`. Each has a test of equal loss and gradients.
PACKABLE = ("gpt2", "bert", "roberta", "llama")
# Model types whose KV cache can always be cropped. Each has a test of equal tokens.
REWINDABLE = ("gpt2", "bert", "roberta", "llama")


def get_position_offset(config: PreTrainedConfig) -> int:
    """Return the first position id, which is `pad_token_id + 1` in RoBERTa and its derivatives."""
    has_offset = "roberta" in config.model_type or config.model_type in ("camembert", "data2vec-text", "xmod")
    return config.pad_token_id + 1 if has_offset else 0


@dataclass(frozen=True)
class LanguageModelDecoder:
    lm: Any
    has_prefix: bool
    has_summary: bool

    def compute_logits(self, image_embeds: Tensor, texts: DecoderInputs) -> Tensor:
        prefix_length = image_embeds.shape[1] if self.has_prefix else 0
        if len(texts.image_indices) > len(image_embeds) and self.lm.config.model_type in PACKABLE:
            inputs, token_mask = self._pack_inputs(image_embeds, texts, prefix_length)
        else:  # With right padding, the causal mask is enough.
            inputs = self.build_inputs(image_embeds[texts.image_indices], texts.input_ids, 0)
            token_mask = texts.attention_mask
        # The LM head is the most expensive layer, so it gets only the non-padding tokens.
        head = self.lm.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, args: args[0][:, prefix_length:][token_mask][None]):
            return self.lm(**inputs, use_cache=False).logits.squeeze(0)

    def prefill(self, image_embeds: Tensor, num_beams: int, max_new_tokens: int) -> DecodeState:
        state_class = _RewindableState if self.lm.config.model_type in REWINDABLE else _DecodeState
        return state_class(self, image_embeds, num_beams)

    def build_inputs(
        self, image_embeds: Tensor, input_ids: Tensor, past_length: int, position_ids: Tensor | None = None
    ) -> dict[str, Any]:
        """Return the model's arguments for `input_ids`, which follow `past_length` cached text tokens."""
        embed, length = self.lm.get_input_embeddings(), input_ids.shape[1]
        inputs: dict[str, Any] = {"input_ids": input_ids}
        if self.has_summary:
            inputs = {"inputs_embeds": embed(input_ids) + image_embeds[:, :1]}
            inputs["encoder_hidden_states"] = image_embeds[:, 1:].contiguous()
        elif not self.has_prefix:
            inputs["encoder_hidden_states"] = image_embeds
        elif past_length:
            past_length += image_embeds.shape[1]
        else:
            inputs = {"inputs_embeds": torch.cat([image_embeds, embed(input_ids)], dim=1)}
            length += image_embeds.shape[1]
        if position_ids is None:
            position_ids = past_length + torch.arange(length, device=input_ids.device).expand(
                len(input_ids), -1
            )
        if "position_ids" in signature(self.lm.forward).parameters:
            inputs["position_ids"] = position_ids + get_position_offset(self.lm.config)
        return inputs

    def _pack_inputs(
        self, image_embeds: Tensor, texts: DecoderInputs, prefix_length: int
    ) -> tuple[dict[str, Any], Tensor]:
        """Pack each image's texts into one row. Return the model's arguments and the non-padding mask.

        A token attends to the image prefix (segment -1) and to the earlier tokens of its own text.
        """
        text_indices, positions = texts.attention_mask.nonzero(as_tuple=True)
        token_mask = build_length_mask(
            texts.image_indices[text_indices].bincount(minlength=len(image_embeds))
        )

        def pack(values: Tensor, padding: int) -> Tensor:
            return values.new_full(token_mask.shape, padding).masked_scatter(token_mask, values)

        prefix_positions = torch.arange(prefix_length, device=token_mask.device).expand(len(token_mask), -1)
        segment_ids = torch.cat([torch.full_like(prefix_positions, -1), pack(text_indices, -2)], dim=1)
        visible = ((segment_ids[:, :, None] == segment_ids[:, None]) | (segment_ids[:, None] == -1)).tril()
        # Additive, because eager attention would add a boolean mask to its scores as 0 and 1.
        mask = torch.zeros_like(visible, dtype=image_embeds.dtype).masked_fill(~visible, -torch.inf)
        position_ids = torch.cat([prefix_positions, pack(positions + prefix_length, 0)], dim=1)
        inputs = self.build_inputs(
            image_embeds, pack(texts.input_ids[texts.attention_mask], 0), 0, position_ids
        )
        return inputs | {"attention_mask": mask[:, None]}, token_mask


@dataclass
class _DecodeState:
    decoder: LanguageModelDecoder
    image_embeds: Tensor  # (rows, vectors, width); one row per image until the first step
    num_beams: int
    cache: Any = None
    past_length: int = 0

    def step(self, input_ids: Tensor) -> Tensor:
        if self.past_length or self.num_beams == 1:
            return self._forward(input_ids[:, None])
        logits = self._forward(input_ids[:: self.num_beams, None])  # An image's beams start equal.
        rows = torch.arange(len(input_ids), device=input_ids.device) // self.num_beams
        self.select(rows)
        return logits[rows]

    def _forward(self, input_ids: Tensor) -> Tensor:
        inputs = self.decoder.build_inputs(self.image_embeds, input_ids, self.past_length)
        length = input_ids.shape[1]
        output = self.decoder.lm(**inputs, cache=self.cache, use_cache=True, logits_to_keep=length)
        self.cache, self.past_length = output.cache, self.past_length + length
        return output.logits[:, -length:].flatten(0, 1)

    def select(self, rows: Tensor) -> None:
        cache = self.cache
        if rows.numel() == len(self.image_embeds):  # Only beams moved: the cross-attention cache is valid.
            cache = getattr(cache, "self_attention_cache", cache)
        else:
            self.image_embeds = self.image_embeds[rows.flatten()]
        cache.reorder_cache(rows.flatten())


class _RewindableState(_DecodeState):
    def forward_from(self, position: int, input_ids: Tensor) -> Tensor:
        if position < self.past_length:
            self.cache.crop(position - self.past_length)
        self.past_length = position
        return self._forward(input_ids)
