"""A fused Llama-style decoder layer for inference, with a third of the operations.

With few rows, dispatch overhead dominates a step. So projections of the same input are one matmul, and
rotary embeddings are applied to queries and keys together.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from paracap.models.fast.attention import compute_bmm_attention, should_use_bmm

# Their layers are identical except for biases and Qwen3's norms of queries and keys. Each has a test.
MODEL_CLASSES = ("LlamaModel", "Qwen2Model", "Qwen2VLTextModel", "Qwen2_5_VLTextModel", "Qwen3VLTextModel")
MAX_DRAFT_PASS_LENGTH = 6  # Tokens in a forward pass of speculative decoding.
FuseLinears = Callable[..., nn.Module]
"""Returns one layer whose output is the concatenation of the given linear layers' outputs."""


def fuse_llama_layers(model: nn.Module, fuse: FuseLinears) -> None:
    decoder: Any
    for decoder in [module for module in model.modules() if type(module).__name__ in MODEL_CLASSES]:
        if decoder.config.hidden_act == "silu":
            decoder.rotary_emb.register_forward_hook(_fold_rotation_sign)
            for layer_idx in range(len(decoder.layers)):  # One at a time, so that each frees its memory.
                decoder.layers[layer_idx] = FusedLlamaLayer(decoder.layers[layer_idx], fuse)


def _fold_rotation_sign(_: nn.Module, __: Any, angles: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Negate half of `sin`, so that `rotate_half` is a roll. Return two of (rows, 1, length, head_dim)."""
    cos, sin = angles
    first, second = sin.chunk(2, dim=-1)
    return cos[:, None], torch.cat([-first, second], dim=-1)[:, None]


class FusedLlamaLayer(nn.Module):
    def __init__(self, layer: Any, fuse: FuseLinears):
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.layer_idx, self.head_dim, self.scale = attention.layer_idx, attention.head_dim, attention.scaling
        self.heads = attention.q_proj.out_features // self.head_dim
        self.key_heads = attention.k_proj.out_features // self.head_dim
        weight = attention.q_proj.weight
        # Qwen2's biases make scores too large for bf16's precision.
        self.uses_bmm = should_use_bmm(weight.dtype, weight.device) and attention.q_proj.bias is None
        self.qkv = fuse(attention.q_proj, attention.k_proj, attention.v_proj)
        self.out = fuse(attention.o_proj)
        self.gate_up, self.down = fuse(mlp.gate_proj, mlp.up_proj), fuse(mlp.down_proj)
        self.norms = nn.ModuleList([layer.input_layernorm, layer.post_attention_layernorm])
        self.head_norms = nn.ModuleList(
            getattr(attention, n) for n in ("q_norm", "k_norm") if hasattr(attention, n)
        )
        # Looked up once: finding a module's attribute takes as long as a small operation.
        self.operations = (
            *map(_build_rms_norm, self.norms),
            *(linear.forward for linear in (self.qkv, self.out, self.gate_up, self.down)),
        )
        self.has_head_norms = bool(self.head_norms)

    def forward(
        self, x: Tensor, attention_mask: Tensor | None, position_embeddings: Any, cache: Any = None, **_: Any
    ) -> Tensor:
        first_norm, second_norm, qkv, out, gate_up, down = self.operations
        cos, sin = position_embeddings
        x = out(self._compute_attention(qkv(first_norm(x)), attention_mask, cos, sin, cache)).add_(x)
        gate, up = gate_up(second_norm(x)).chunk(2, dim=-1)
        return down(F.silu(gate).mul_(up)).add_(x)

    def _compute_attention(
        self, projected: Tensor, mask: Tensor | None, cos: Tensor, sin: Tensor, cache: Any
    ) -> Tensor:
        (rows, length, _), head_dim, counts = projected.shape, self.head_dim, [self.heads, self.key_heads]
        by_head = projected.view(rows, length, -1, head_dim).transpose(1, 2)
        queries_keys, values = by_head.split_with_sizes([sum(counts), self.key_heads], 1)
        if self.has_head_norms:
            queries_keys = torch.cat(
                [norm(x) for norm, x in zip(self.head_norms, queries_keys.split(counts, 1), strict=True)], 1
            )
        queries, keys = torch.addcmul(
            queries_keys * cos, queries_keys.roll(head_dim // 2, -1), sin
        ).split_with_sizes(counts, 1)
        if cache is not None:
            keys, values = cache.update(keys, values, self.layer_idx)
        if length == 1 or (rows == 1 and length <= MAX_DRAFT_PASS_LENGTH and mask is not None):
            # Each token is a row, so that a drafted token's logits equal those of a normal step. The query
            # heads of one key head are stacked, so that the cache is read once.
            if length > 1 and mask is not None:
                queries, mask = queries.transpose(0, 2), mask.transpose(0, 2)
                keys, values = keys.expand(length, -1, -1, -1), values.expand(length, -1, -1, -1)
            queries = queries.reshape(rows * length, self.key_heads, -1, head_dim)
            output = F.scaled_dot_product_attention(queries, keys, values, mask, scale=self.scale)
            return output.reshape(rows, length, -1)
        if self.uses_bmm and mask is not None and mask.is_floating_point():
            output = compute_bmm_attention(queries, keys, values, mask, self.scale)
        else:
            output = F.scaled_dot_product_attention(
                queries, keys, values, mask, is_causal=mask is None, scale=self.scale, enable_gqa=True
            )
        return output.transpose(1, 2).flatten(2)


def _build_rms_norm(norm: Any) -> Callable[[Tensor], Tensor]:
    weight, epsilon = norm.weight.detach(), norm.variance_epsilon
    if not weight.is_cpu:
        return lambda x: torch.rms_norm(x, weight.shape, weight, epsilon)
    # On a CPU, rms_norm is seven operations and layer_norm one. They are equal on [x, -x], whose mean is 0.
    size, tiled = len(weight), weight.repeat(2)
    return lambda x: torch.layer_norm(torch.cat([x, -x], -1), tiled.shape, tiled, None, epsilon)[..., :size]
