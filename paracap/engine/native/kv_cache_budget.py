"""Limiting a batch by the memory of its KV cache."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from paracap.common.errors import UserError
from paracap.models.backend import Backend

CPU_CACHE_BYTES = 1 << 30
GPU_CACHE_FRACTION = 1 / 6  # Of device memory. The cache is over-allocated by half, and copied as it grows.


class CacheShape(NamedTuple):
    """The KV cache that one image needs."""

    row_count: int
    token_count: int
    """Per row: the image, the prompt and the generated tokens."""


class RequestLimits(NamedTuple):
    """Limits on a single request, which would otherwise run alone whatever its size."""

    max_prompt_tokens: int
    max_cache_budgets: int
    """A multiple of a batch's KV cache budget."""

    def check(self, backend: Backend, prompt_token_count: int, shape: CacheShape) -> None:
        if prompt_token_count > self.max_prompt_tokens:
            raise UserError(
                f"The image and the messages take {prompt_token_count:,} tokens. "
                f"The limit is {self.max_prompt_tokens:,}."
            )
        cache_bytes = shape.row_count * shape.token_count * backend.cache_bytes_per_token
        if cache_bytes > (max_bytes := self.max_cache_budgets * get_cache_budget(backend)):
            raise UserError(
                f"The request needs {cache_bytes >> 20:,} MiB of KV cache; the limit is {max_bytes >> 20:,}. "
                "Shorten the messages, or lower num_beams or max_tokens."
            )


def get_cache_budget(backend: Backend) -> int:
    """Return the bytes of KV cache that one batch may use."""
    if backend.device.type == "cuda":
        return int(torch.cuda.get_device_properties(backend.device).total_memory * GPU_CACHE_FRACTION)
    return CPU_CACHE_BYTES


def count_fitting_images(backend: Backend, shapes: Iterable[CacheShape]) -> int:
    """Return how many of the leading `shapes` fit in the cache budget. The first always fits."""
    budget, bytes_per_token = get_cache_budget(backend), backend.cache_bytes_per_token
    image_count = row_count = token_count = 0
    for shape in shapes:
        row_count += shape.row_count
        token_count = max(token_count, shape.token_count)  # Every row is as long as the longest.
        if image_count and row_count * token_count * bytes_per_token > budget:
            break
        image_count += 1
    return image_count
