"""A key-value cache that is written in place, and whose rows may have any lengths."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache

# Attention reads whole blocks of positions, masked past each row's end. Its summation order is then
# independent of the other rows, so a sequence's logits do not depend on its batch.
BLOCK_SIZE = 32


def pad_to_blocks(length: int) -> int:
    return -(-length // BLOCK_SIZE) * BLOCK_SIZE


class RowCache(Cache):
    """Each row starts at position 0. Removing or adding a row does not move the others."""

    def __init__(self) -> None:
        super().__init__(layers=[])
        self.buffers: list[Tensor] = []  # For each layer: (rows, key and value heads, length, head_dim).
        self.lengths: list[int] = []
        self.key_length = 0

    def allocate_slots(self, lengths: list[int], query_length: int, device: torch.device) -> None:
        """Keep `lengths` tokens of each row, and set `cache_positions`, (rows, query_length), after them."""
        self.lengths, self.key_length = lengths, pad_to_blocks(max(lengths) + query_length)
        self._allocate(len(lengths), self.key_length)
        offsets = torch.arange(query_length, device=device)
        self.cache_positions = torch.tensor(lengths, device=device)[:, None] + offsets
        self._slots: Tensor | None = None

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        keys_values = torch.cat([keys, values], dim=1)
        rows, heads, _length, head_dim = keys_values.shape
        if layer_idx == len(self.buffers):  # Zeros, since NaN would propagate through a mask.
            self.buffers.append(keys_values.new_zeros(rows, heads, self.key_length + BLOCK_SIZE, head_dim))
        buffer = self.buffers[layer_idx]
        if self._slots is None:  # The same for every layer. `scatter_` would copy one element at a time.
            starts = (
                torch.arange(rows * heads, device=keys_values.device).view(rows, heads, 1) * buffer.shape[2]
            )
            self._slots = (starts + self.cache_positions[:, None]).flatten()
        buffer.view(-1, head_dim).index_copy_(0, self._slots, keys_values.reshape(-1, head_dim))
        return buffer[:rows, :, : self.key_length].chunk(2, dim=1)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Return the length of every row, for decoders that take no `position_ids`."""
        return self.lengths[0]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Only the rows that move are copied."""
        moved = (beam_idx != torch.arange(len(beam_idx), device=beam_idx.device)).nonzero()[:, 0]
        self._allocate(len(beam_idx), self.key_length)
        for buffer in self.buffers if len(moved) else ():
            used = buffer[:, :, : self.key_length]
            used.index_copy_(0, moved, used.index_select(0, beam_idx[moved]))

    def append(self, other: RowCache, *, start: int, rows: int) -> None:
        """Copy the first `rows` rows of `other` into this cache, from row `start` on."""
        self.key_length = max(self.key_length, other.key_length)
        self._allocate(start + rows, self.key_length)
        for buffer, other_buffer in zip(self.buffers, other.buffers, strict=True):
            buffer[start : start + rows, :, : other.key_length] = other_buffer[:rows, :, : other.key_length]

    def _allocate(self, rows: int, length: int) -> None:
        for layer, old in enumerate(self.buffers):
            old_row_count, heads, old_length, head_dim = old.shape
            if rows <= old_row_count and length <= old_length:
                return
            capacity = length + max(BLOCK_SIZE, length // 2)
            if length <= old_length:  # New rows need not be as long as a removed one.
                capacity = min(capacity, old_length)
            self.buffers[layer] = old.new_zeros(max(rows, old_row_count), heads, capacity, head_dim)
            self.buffers[layer][:old_row_count, :, :old_length] = old[:, :, :capacity]
