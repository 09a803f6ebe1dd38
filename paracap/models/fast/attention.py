"""Alternatives to torch's fused attention, where that is slow on a CPU."""

from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from paracap.models.fast import cpu

MAX_SCORES_PER_CHUNK = 1 << 20  # More would overflow the CPU cache.


def should_use_bmm(dtype: torch.dtype, device: torch.device) -> bool:
    """Return whether `bmm` is faster: without AMX, the fused kernel runs bf16 at under half its speed."""
    return dtype == torch.bfloat16 and cpu.is_x86(device) and not cpu.has_amx()


def compute_bmm_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """Compute grouped-query attention on (rows, heads, length, head_dim) tensors. `mask` is additive."""
    (rows, key_heads, key_length, head_dim), length = keys.shape, queries.shape[2]
    scaled_queries = (queries * scale).contiguous().view(rows * key_heads, -1, head_dim)
    keys, values = (x.contiguous().view(-1, key_length, head_dim) for x in (keys, values))
    output = torch.empty_like(scaled_queries)
    # A chunk is a number of whole rows, or one head if a row is too large.
    size = MAX_SCORES_PER_CHUNK // (scaled_queries.shape[1] * key_length * key_heads) * key_heads or 1
    for start in range(0, len(scaled_queries), size):
        chunk = slice(start, start + size)
        scores = torch.bmm(scaled_queries[chunk], keys[chunk].mT)
        if mask is not None:
            chunk_mask = mask[start // key_heads : -(-(start + size) // key_heads)]
            scores.view(len(chunk_mask), -1, length, key_length).add_(chunk_mask)
        output[chunk] = torch.bmm(scores.softmax(-1), values[chunk])
    return output.reshape(queries.shape)


def compute_bag_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Compute attention for few queries per head, where `bmm` spends most of its time repacking inputs.

    As `compute_bmm_attention`, but `keys` are transposed, and they and `values` are contiguous.
    """
    return _sum_weighted_rows(_sum_weighted_rows(queries * scale, keys).softmax(-1), values)


def _sum_weighted_rows(weights: Tensor, rows: Tensor) -> Tensor:
    """Return `weights @ rows`, with a kernel that does not repack `rows`."""
    bag_indices = _build_bag_indices(rows.shape[0] * rows.shape[1], *weights.shape[2:])
    table, weights = rows.view(-1, rows.shape[3]), weights.reshape(bag_indices.shape)
    outputs = F.embedding_bag(bag_indices, table, mode="sum", per_sample_weights=weights)
    return outputs.view(*rows.shape[:2], -1, rows.shape[3])


@lru_cache(8)
def _build_bag_indices(matrix_count: int, query_count: int, row_count: int) -> Tensor:
    """Return the table's row indices for each bag."""
    indices = torch.arange(matrix_count * row_count, dtype=torch.int32).view(-1, row_count)
    return indices.repeat_interleave(query_count, 0)


def register_sequence_major_hooks(encoder: nn.Module) -> None:
    """Avoid one matmul per patch in SigLIP's frozen pooling head, which takes a quarter of its time."""
    for module in encoder.modules():
        if isinstance(module, nn.MultiheadAttention) and module.batch_first:
            module.register_forward_pre_hook(_to_sequence_major)


def _to_sequence_major(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    converted = {id(x): x.transpose(0, 1).contiguous().transpose(0, 1) for x in inputs[:3]}
    return tuple(converted.get(id(x), x) for x in inputs)
