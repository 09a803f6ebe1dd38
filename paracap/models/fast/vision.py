"""CPU optimizations of a vision transformer."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from paracap.models.fast.attention import compute_bmm_attention, should_use_bmm
from paracap.models.fast.linear import PackedLinear

BMM_ATTENTION = "paracap_by_head"
GELUS = {"GELUActivation": "none", "GELUTanh": "tanh"}  # transformers' class, and oneDNN's approximation.


def optimize_vision_encoder(vision: nn.Module, dtype: torch.dtype) -> None:
    """Optimize `vision` for computing in `dtype`, without changing weights. Pack its linear layers first."""
    module: Any
    for module in list(vision.modules()):
        activation = type(getattr(module, "activation_fn", None)).__name__
        if activation in GELUS and isinstance(getattr(module, "fc1", None), PackedLinear):
            module.fc1.post_op, module.activation_fn = ("gelu", [], GELUS[activation]), nn.Identity()
        if hasattr(module, "patch_embedding"):  # Its transposed output would be copied by every layer.
            module.register_forward_hook(lambda _, __, patches: patches.contiguous())
        if isinstance(module, PreTrainedModel) and _has_slow_attention(module, dtype):
            module.set_attn_implementation({"": BMM_ATTENTION})


def _has_slow_attention(model: PreTrainedModel, dtype: torch.dtype) -> bool:
    fused = model.config._attn_implementation == "sdpa" and model._can_set_attn_implementation()
    return fused and should_use_bmm(dtype, model.device)


def _forward_bmm_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or options.get("position_bias") is not None or options.get("dropout"):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    output = compute_bmm_attention(query, key, value, None, options.get("scaling") or query.shape[-1] ** -0.5)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(BMM_ATTENTION, _forward_bmm_attention)
AttentionMaskInterface.register(BMM_ATTENTION, sdpa_mask)
