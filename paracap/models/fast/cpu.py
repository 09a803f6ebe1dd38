"""CPU feature detection."""

import torch


def has_bf16() -> bool:
    return torch.cpu.get_capabilities().get("avx512_bf16", False)


def has_amx() -> bool:
    return torch.cpu.get_capabilities().get("amx_tile", False)


def has_vnni() -> bool:
    return torch.cpu.get_capabilities().get("avx512_vnni", False)


def can_pack(dtype: torch.dtype) -> bool:
    """Return whether oneDNN can prepack weights of `dtype`. With only AVX2, it cannot prepack bf16."""
    return dtype != torch.bfloat16 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def is_x86(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
