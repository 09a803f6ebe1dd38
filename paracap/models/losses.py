"""Cross-entropy losses for any backend."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from paracap.models.backend import Backend, Features, Targets
from paracap.models.dropout import NO_DROPOUT, InputDropout

CHUNK_ELEMENTS, GPU_CHUNK_ELEMENTS = 1 << 18, 1 << 27

type TokenLosses = Callable[[Tensor, slice], Tensor]
"""Maps a chunk of logits and its row indices to one loss per row, which depends on that row alone."""


def compute_text_losses(
    backend: Backend,
    features: Sequence[Features],
    targets: Targets,
    *,
    label_smoothing: float = 0.0,
    dropout: InputDropout = NO_DROPOUT,
) -> Tensor:
    """Return each text's summed token losses, (texts,)."""
    logits = backend.compute_logits(features, targets, dropout)
    token_ids, mask = targets.pad(logits.device)
    labels = token_ids[mask]

    def compute_token_losses(chunk: Tensor, rows: slice) -> Tensor:
        return F.cross_entropy(chunk, labels[rows], reduction="none", label_smoothing=label_smoothing)

    losses = map_logit_chunks(compute_token_losses, logits)
    return losses.new_zeros(token_ids.shape).masked_scatter(mask, losses).sum(1)


def map_logit_chunks(function: TokenLosses, logits: Tensor) -> Tensor:
    """Return `function`'s loss for each row of `logits`, (tokens, vocabulary), computed in fp32.

    It runs on chunks, whose gradients are taken at once. That avoids several fp32 tensors of the logits'
    size: passes over main memory on a CPU, and most of a self-critical step's memory on a GPU.
    """
    chunk_elements = CHUNK_ELEMENTS if logits.is_cpu else GPU_CHUNK_ELEMENTS
    # fp16 gradients would be stored before loss scaling, and underflow.
    if logits.numel() <= chunk_elements or logits.dtype == torch.float16:
        return function(logits.float(), slice(None))
    return _ChunkedLosses.apply(logits, function, max(chunk_elements // logits.shape[1], 1))


class _ChunkedLosses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, function: TokenLosses, row_count: int) -> Tensor:
        needs_gradient = context.needs_input_grad[0]
        losses, gradients = logits.new_empty(len(logits), dtype=torch.float32), torch.empty_like(logits)
        for start in range(0, len(logits), row_count):
            rows = slice(start, start + row_count)
            with torch.set_grad_enabled(needs_gradient):
                chunk = logits[rows].detach().float().requires_grad_(needs_gradient)
                chunk_losses = function(chunk, rows)
                if needs_gradient:
                    [gradients[rows]] = torch.autograd.grad(chunk_losses.sum(), chunk)
            losses[rows] = chunk_losses
        context.save_for_backward(gradients)
        return losses

    @staticmethod
    def backward(context: Any, loss_gradients: Tensor) -> tuple[Tensor, None, None]:
        [gradients] = context.saved_tensors
        return gradients.mul_(loss_gradients[:, None]), None, None
