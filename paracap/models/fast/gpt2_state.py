"""GPT-2's decode state. Its KV cache is written in place, not copied at every step."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from paracap.models.fast.attention import compute_bag_attention, compute_bmm_attention, should_use_bmm
from paracap.models.fast.gpt2_layers import compute_attention, run_block, split_heads
from paracap.models.fast.kv_cache import pad_to_blocks


class _KVCache:
    """The active images always occupy the first rows of each buffer.

    An image's beams share one cache, with a slot for each beam at each position. `beam_mask` selects the
    slots of a beam's sequence, so beams are reordered without copying keys and values.
    """

    def __init__(
        self, lm: Any, image_embeds: Tensor, summary: Tensor | None, num_beams: int, max_new_tokens: int
    ):
        self.lm, self.summary, self.num_beams, self.past_length = lm, summary, num_beams, 0
        layers = [block.crossattention for block in lm.transformer.h]
        self.cross_cache: list[tuple[Tensor, Tensor]] = []  # For each layer, the images' keys and values.
        for layer in layers:
            keys, values = split_heads(layer, layer.c_attn(image_embeds))
            self.uses_bmm = should_use_bmm(keys.dtype, keys.device)
            self.cross_cache.append(((keys.mT if self.uses_bmm else keys).contiguous(), values.contiguous()))
        image_count, head_count, _, head_dim = values.shape
        slots = pad_to_blocks(max_new_tokens * num_beams)
        self.cache = values.new_zeros(len(layers), 2, image_count, head_count, 0, head_dim)
        self.beam_mask = self.cache.new_full((image_count, 1, num_beams, slots), -torch.inf)

    def select(self, rows: Tensor) -> None:
        beam_mask, used_slots = (
            self.beam_mask.view(-1, self.beam_mask.shape[3]),
            self.past_length * self.num_beams,
        )
        beam_mask[: rows.numel()] = beam_mask[rows.flatten()]
        sources = rows[:, 0] // self.num_beams
        moved = (sources != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        if len(moved):
            by_image = [self.cache[..., :used_slots, :].movedim(2, 0), *chain(*self.cross_cache)]
            for buffer in by_image if self.summary is None else [*by_image, self.summary]:
                buffer[moved] = buffer[sources[moved]]

    def _pad_cache(self, slots: int) -> None:
        """Grow the cache to `slots`. New slots are zeros, since NaN would propagate through a mask."""
        if (padding := slots - self.cache.shape[4]) > 0:
            self.cache = F.pad(self.cache, (0, 0, 0, padding))

    def _assign_slots(self) -> None:
        """Unmask each beam's slot at the next position."""
        slots = slice(self.past_length * self.num_beams, (self.past_length + 1) * self.num_beams)
        self.beam_mask[..., slots].diagonal(dim1=2, dim2=3).zero_()
        self.past_length += 1

    def _compute_logits(self, input_ids: Tensor, positions: slice | Tensor) -> Tensor:
        model = self.lm.transformer
        x = model.wte(input_ids) + model.wpe.weight[positions]  # (images, tokens per image, width)
        if self.summary is not None:
            x = x + self.summary[: len(x)]
        for block in model.h:
            x = run_block(block, x, self._compute_self_attention, self._compute_cross_attention)
        return self.lm.lm_head(model.ln_f(x)).flatten(0, 1)

    def _compute_self_attention(self, layer: Any, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _compute_cross_attention(self, layer: Any, x: Tensor) -> Tensor:
        queries, (keys, values) = (split_heads(layer, layer.q_attn(x))[0], self.cross_cache[layer.layer_idx])
        keys, values = keys[: len(x)], values[: len(x)]
        if not self.uses_bmm:
            return compute_attention(layer, queries, keys, values)
        return compute_bag_attention(queries, keys, values, layer.scaling).transpose(1, 2).flatten(2)


class EagerState(_KVCache):
    """Computes only the rows and positions that are in use."""

    mask: Tensor

    def step(self, input_ids: Tensor) -> Tensor:
        self._assign_slots()
        input_ids = input_ids.view(-1, self.num_beams)
        self.mask = self.beam_mask[: len(input_ids), :, :, : self._grow_cache()]
        return self._compute_logits(input_ids, slice(self.past_length - 1, self.past_length))

    def forward_from(self, position: int, input_ids: Tensor) -> Tensor:
        self.past_length = position + input_ids.shape[1]
        mask_shape = 1, 1, input_ids.shape[1], self._grow_cache()
        self.mask = self.cache.new_full(mask_shape, -torch.inf).triu(position + 1)
        return self._compute_logits(input_ids, slice(position, self.past_length))

    def _grow_cache(self) -> int:
        """Grow by whole blocks, and return the length. Attention reads all of it: a slice would be copied."""
        self._pad_cache(pad_to_blocks(self.past_length * self.num_beams))
        return self.cache.shape[4]

    def _compute_self_attention(self, layer: Any, x: Tensor) -> Tensor:
        projected, used_slots = split_heads(layer, layer.c_attn(x)), self.past_length * self.num_beams
        cache = self.cache[layer.layer_idx, :, : len(x)]
        cache[..., used_slots - x.shape[1] : used_slots, :] = projected[1:]
        if not self.uses_bmm:
            return compute_attention(layer, projected[0], cache[0], cache[1], self.mask)
        output = compute_bmm_attention(projected[0], cache[0], cache[1], self.mask, layer.scaling)
        return output.transpose(1, 2).flatten(2)


class GraphedState(_KVCache):
    """Every step has the same shapes and addresses, so that it can be replayed as a CUDA graph."""

    def __init__(
        self, lm: Any, image_embeds: Tensor, summary: Tensor | None, num_beams: int, max_new_tokens: int
    ):
        super().__init__(lm, image_embeds, summary, num_beams, max_new_tokens)
        self._pad_cache(self.beam_mask.shape[3])
        self.input_ids = image_embeds.new_zeros(len(image_embeds), num_beams, dtype=torch.long)
        self.position, self.offsets = (
            self.input_ids.new_zeros(1),
            torch.arange(num_beams, device=image_embeds.device),
        )
        self.beam_mask[..., :num_beams].diagonal(dim1=2, dim2=3).zero_()
        self.replay = capture_cuda_graph(lambda: self._compute_logits(self.input_ids, self.position))

    def step(self, input_ids: Tensor) -> Tensor:
        self.input_ids.view(-1)[: len(input_ids)], self.position[0] = input_ids, self.past_length
        self._assign_slots()
        return self.replay()[: len(input_ids)]

    def _compute_self_attention(self, layer: Any, x: Tensor) -> Tensor:
        projected, cache = split_heads(layer, layer.c_attn(x)), self.cache[layer.layer_idx]
        keys, values = cache.index_copy_(3, self.position * self.num_beams + self.offsets, projected[1:])
        return compute_attention(layer, projected[0], keys, values, self.beam_mask)


def capture_cuda_graph(function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Return a function that replays `function` as a CUDA graph, on its tensors' current values."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()  # Warm-up: lazy initialization cannot be captured.
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        output = function()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
