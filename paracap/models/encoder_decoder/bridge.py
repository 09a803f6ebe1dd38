"""The projection from the encoder's hidden states to the decoder's width."""

from math import isqrt
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from paracap.models.dropout import NO_DROPOUT, InputDropout
from paracap.models.encoder_decoder.encoders import is_detector


def pool_grid(hidden_states: Tensor, size: int) -> Tensor:
    """Average-pool the square patch grid to `size` x `size`. The class tokens before it are kept."""
    grid_size = isqrt(hidden_states.shape[1])
    if size >= grid_size:
        return hidden_states
    class_tokens, grid = hidden_states.tensor_split([-(grid_size**2)], dim=1)
    grid = grid.mT.unflatten(2, (grid_size, grid_size))  # (images, width, rows, columns)
    return torch.cat([class_tokens, F.adaptive_avg_pool2d(grid, size).flatten(2).mT], dim=1)


class Bridge(nn.Module):
    """Normalizes and projects, and adds position embeddings if the encoder is convolutional."""

    def __init__(self, config: Any, out_width: int):
        """`config` is a `CaptionConfig`."""
        super().__init__()
        self.summary_scale, width = config.summary_scale, config.feature_width
        self.norm = nn.LayerNorm(width)
        self.projection = nn.Sequential(nn.Linear(width, out_width))
        if config.prefix:  # An MLP, since the decoder then has no new cross-attention layers to train.
            self.projection.extend([nn.GELU(), nn.Linear(out_width, out_width)])
        is_convolutional = not (is_detector(config.encoder) or hasattr(config.encoder, "num_attention_heads"))
        patch_count = config.feature_count - config.summary
        # The position embeddings. Checkpoints store them under this name.
        self.places = nn.Embedding(patch_count, out_width) if is_convolutional else None
        self.summary = (
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, out_width)) if config.summary else None
        )

    def forward(self, features: Tensor, dropout: InputDropout = NO_DROPOUT) -> Tensor:
        patches, position_ids = dropout.drop_patches(features[:, 1:] if self.summary else features)
        patches = self.projection(dropout.drop_features(self.norm(patches)))
        if self.places:
            patches = patches + self.places(position_ids)
        if not self.summary:
            return patches
        norm, projection = self.summary
        summary = projection(dropout.drop_features(norm(features[:, :1])))
        return torch.cat([summary * self.summary_scale, patches], dim=1)
