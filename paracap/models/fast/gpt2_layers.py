"""GPT-2's block, with caller-supplied attention functions. Training and decoding both run it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from paracap.models.dropout import apply_dropout

Attention = Callable[[Any, Tensor], Tensor]


def run_block(block: Any, x: Tensor, self_attention: Attention, cross_attention: Attention) -> Tensor:
    attn, cross, mlp = block.attn, block.crossattention, block.mlp
    x = x + run_dropout(attn.resid_dropout, attn.c_proj(self_attention(attn, block.ln_1(x))))
    x = x + run_dropout(cross.resid_dropout, cross.c_proj(cross_attention(cross, block.ln_cross_attn(x))))
    return x + run_dropout(mlp.dropout, mlp.c_proj(mlp.act(mlp.c_fc(block.ln_2(x)))))


def run_dropout(layer: nn.Dropout, x: Tensor) -> Tensor:
    return apply_dropout(x, layer.p) if layer.training else x


def split_heads(layer: Any, x: Tensor) -> Tensor:
    """Reshape (rows, length, projections * width) to (projections, rows, heads, length, head_dim)."""
    return x.unflatten(2, (-1, layer.num_heads, layer.head_dim)).permute(2, 0, 3, 1, 4)


def compute_attention(
    layer: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Return (rows, length, width). `mask` is added to the scores."""
    dropout_p = layer.attn_dropout.p * layer.training
    unfused = queries.is_cpu and dropout_p  # The CPU's fused kernel has no dropout.
    if torch.is_grad_enabled() and (unfused or layer.config._attn_implementation == "eager"):
        scores = (queries * layer.scaling) @ keys.mT
        output = (
            run_dropout(layer.attn_dropout, (scores if mask is None else scores + mask).softmax(-1)) @ values
        )
    else:
        output = F.scaled_dot_product_attention(queries, keys, values, mask, dropout_p, scale=layer.scaling)
    return output.transpose(1, 2).flatten(2)
