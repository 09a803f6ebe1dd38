"""Any transformers vision model as an encoder of patches, feature map cells or detected regions."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForObjectDetection, PreTrainedConfig

# Their poolers are trained contrastively. Other poolers are often untrained, so the mean replaces them.
_TEXT_ALIGNED = ("clip_vision_model", "siglip_vision_model")


def is_detector(config: PreTrainedConfig) -> bool:
    return hasattr(config, "num_queries")


def get_encoder_class(config: PreTrainedConfig) -> Any:
    return AutoModelForObjectDetection if is_detector(config) else AutoModel


def run_encoder(encoder: nn.Module, pixel_values: Tensor, *, regions: int) -> tuple[Tensor, Tensor]:
    """Return the last hidden state, (images, vectors, width), and the pooled output, (images, width)."""
    config: Any = encoder.config
    if is_detector(config) and pixel_values.is_cpu:  # Spares oneDNN two reorders for each convolution.
        pixel_values = pixel_values.contiguous(memory_format=torch.channels_last)
    output = encoder(pixel_values=pixel_values)
    hidden_states = output.last_hidden_state
    if is_detector(config):
        background = output.logits.float().softmax(-1)[..., -1]  # (images, queries)
        top_indices = background.argsort(dim=1, stable=True)[:, :regions]
        hidden_states = torch.take_along_dim(hidden_states, top_indices[..., None], dim=1)
    elif hidden_states.ndim == 4:
        channels_last = hidden_states.shape[1] == hidden_states.shape[2] != hidden_states.shape[3]
        hidden_states = hidden_states.flatten(1, 2) if channels_last else hidden_states.flatten(2).mT
    pooled_output = output.pooler_output if config.model_type in _TEXT_ALIGNED else hidden_states.mean(1)
    return hidden_states, pooled_output


def get_position_parameters(encoder: nn.Module) -> list[nn.Parameter]:
    names = ("position_embedding", "pos_embed", "relative_position_bias_table")
    return [weight for name, weight in encoder.named_parameters() if any(part in name for part in names)]
