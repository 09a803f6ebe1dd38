"""A faster forward pass for GPT-2 with cross-attention, on its own layers.

Tokens are unpadded outside attention, so padding costs nothing there. An image's keys and values are
computed once, and all its texts or beams query them together.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from paracap.models.backend import DecodeState
from paracap.models.encoder_decoder.decoder import DecoderInputs, build_length_mask
from paracap.models.encoder_decoder.language_model import LanguageModelDecoder
from paracap.models.fast.gpt2_layers import compute_attention, run_block, run_dropout, split_heads
from paracap.models.fast.gpt2_state import EagerState, GraphedState


@dataclass(frozen=True)
class GPT2Decoder(LanguageModelDecoder):
    cuda_graphs: bool

    def compute_logits(self, image_embeds: Tensor, texts: DecoderInputs) -> Tensor:
        model, patches = self.lm.transformer, image_embeds[:, self.has_summary :].contiguous()
        text_indices, position_ids = texts.attention_mask.nonzero(as_tuple=True)
        image_indices = texts.image_indices[text_indices]
        by_text = _PaddedLayout(text_indices, len(texts.input_ids))
        by_image = _PaddedLayout(image_indices, len(image_embeds))

        def compute_self_attention(layer: Any, x: Tensor) -> Tensor:
            queries, keys, values = split_heads(layer, by_text.pad(layer.c_attn(x)))
            causal_mask = queries.new_full((by_text.shape[1],) * 2, -torch.inf).triu(1)
            return by_text.unpad(compute_attention(layer, queries, keys, values, causal_mask))

        def compute_cross_attention(layer: Any, x: Tensor) -> Tensor:
            [queries] = split_heads(layer, by_image.pad(layer.q_attn(x)))
            keys, values = split_heads(layer, layer.c_attn(patches))
            return by_image.unpad(compute_attention(layer, queries, keys, values))

        # Tied embeddings get a dense gradient from the LM head. A sparse one avoids allocating a second.
        sparse = patches.is_cpu and torch.is_grad_enabled() and self.lm.lm_head.weight is model.wte.weight
        input_ids = texts.input_ids[texts.attention_mask]
        x = F.embedding(input_ids, model.wte.weight, sparse=sparse) + model.wpe(position_ids)
        x = run_dropout(model.drop, x + image_embeds[image_indices, 0] if self.has_summary else x)
        for block in model.h:
            recompute = block.gradient_checkpointing and block.training
            run = partial(checkpoint, run_block, use_reentrant=False) if recompute else run_block
            x = run(block, x, compute_self_attention, compute_cross_attention)
        return self.lm.lm_head(model.ln_f(x))

    def prefill(self, image_embeds: Tensor, num_beams: int, max_new_tokens: int) -> DecodeState:
        summary = image_embeds[:, :1].clone() if self.has_summary else None
        patches = image_embeds[:, self.has_summary :].contiguous()
        state_class = GraphedState if self.cuda_graphs else EagerState
        return state_class(self.lm, patches, summary, num_beams, max_new_tokens)


class _PaddedLayout:
    """Converts between unpadded tokens, (tokens, width), and right-padded rows, (rows, length, width)."""

    def __init__(self, row_indices: Tensor, row_count: int):
        mask = build_length_mask(row_indices.bincount(minlength=row_count))
        self.indices, self.shape = mask.flatten().nonzero()[:, 0], mask.shape

    def pad(self, x: Tensor) -> Tensor:
        padded = x.new_zeros(self.shape.numel(), x.shape[1]).index_copy_(0, self.indices, x)
        return padded.unflatten(0, self.shape)

    def unpad(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.indices)
