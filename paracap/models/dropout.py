"""Dropout of a decoder's inputs, which regularizes training on a small dataset."""

from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor
from torch.nn import functional as F


def apply_dropout(x: Tensor, probability: float) -> Tensor:
    """Equal to `F.dropout`, which on a CPU draws 64 random bits per value, one at a time. This draws 16."""
    if not (x.is_cpu and 0 < probability < 1):
        return F.dropout(x, probability)
    draws = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    keep_mask = draws[: x.numel()].view(x.shape) >= int(probability * 2**16) - 2**15
    return x * keep_mask.to(x.dtype).div_(1 - probability)


@dataclass(frozen=True)
class InputDropout:
    """The dropout rates of an image's patches, of the remaining patches' features, and of input tokens."""

    patch_dropout: float = 0.0
    feature_dropout: float = 0.0
    token_dropout: float = 0.0

    def drop_patches(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        """Return the remaining `patches`, (images, patches, width), and their original indices."""
        (image_count, patch_count, _), device = patches.shape, patches.device
        if not self.patch_dropout:
            return patches, torch.arange(patch_count, device=device)
        keep_count = ceil(patch_count * (1 - self.patch_dropout))
        indices = torch.rand(image_count, patch_count, device=device).topk(keep_count).indices
        return patches[torch.arange(image_count, device=device)[:, None], indices], indices

    def drop_features(self, x: Tensor) -> Tensor:
        return apply_dropout(x, self.feature_dropout)

    def mask_tokens(self, input_ids: Tensor, mask_token_id: int) -> Tensor:
        if not self.token_dropout:
            return input_ids
        is_masked = torch.rand(input_ids.shape, device=input_ids.device) < self.token_dropout
        return input_ids.masked_fill(is_masked, mask_token_id)


NO_DROPOUT = InputDropout()
