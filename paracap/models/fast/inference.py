"""Irreversible optimizations of a model for inference."""

import ctypes
import mmap
import sys
from collections import Counter
from functools import partial
from typing import Any

from torch import Tensor, nn

from paracap.common.errors import UserError
from paracap.models.fast import cpu
from paracap.models.fast.linear import (
    HalfLinear,
    Int8Linear,
    PackedLinear,
    PlainLinear,
    find_large_layers,
    fuse_linears,
)
from paracap.models.fast.llama import fuse_llama_layers
from paracap.models.fast.vision import optimize_vision_encoder


def apply_inference_kernels(
    model: nn.Module, vision: nn.Module, output_layer: nn.Module | None, *, int8: bool
) -> None:
    parameter = next(model.parameters())
    on_x86 = cpu.is_x86(parameter.device)
    if int8 and not on_x86:
        raise UserError("int8 needs an x86 CPU with AVX2 as the device. Leave it out.")
    if not (on_x86 and cpu.can_pack(parameter.dtype)):
        fuse_llama_layers(model, partial(fuse_linears, PlainLinear))
        return
    reference_counts = Counter(
        weight.data_ptr() for _, weight in model.named_parameters(remove_duplicate=False)
    )

    output_modules = set(output_layer.modules()) if output_layer else set()  # BLIP's is a nested module.

    def convert_layers(*layers: Any) -> nn.Module:
        """Fuse and pack `layers`. The LM head's inputs have large outliers, so it gets fp16 and not int8."""
        quantized_class = HalfLinear if layers[0] in output_modules else Int8Linear
        fused = fuse_linears(quantized_class if int8 else PackedLinear, *layers)
        for layer in layers:
            if reference_counts[layer.weight.data_ptr()] == 1:
                _release_pages(layer.weight)
        return fused

    # Convert the largest layer first, so that its two copies exist while the others are not yet resident.
    for parent, name, layer in find_large_layers(model):
        if layer in output_modules:
            setattr(parent, name, convert_layers(layer))
    fuse_llama_layers(model, convert_layers)
    for parent, name, layer in find_large_layers(model):
        setattr(parent, name, convert_layers(layer))
    optimize_vision_encoder(vision, next(vision.parameters()).dtype)


def _release_pages(weight: Tensor) -> None:
    """Release the pages of `weight`. A memory-mapped checkpoint stays resident while any tensor uses it.

    torch owns the mapping, so `mmap.madvise` cannot reach it. docs/performance.md has the saving.
    """
    start = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and weight.is_contiguous() and size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
