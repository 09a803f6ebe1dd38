"""Mixed precision, chosen for the device."""

import logging

import torch

from paracap.common.errors import UserError
from paracap.models.fast import cpu

logger = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(precision: str, device: torch.device) -> str:
    if device.type == "cuda":
        native = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    elif precision == "fp16":
        raise UserError("'precision: fp16' needs a GPU. Use 'auto', 'bf16' or 'fp32'.")
    else:  # Without these instructions bf16 is emulated, and slower than fp32.
        native = "bf16" if cpu.has_bf16() else "fp32"
    if precision == "bf16" != native:
        logger.warning(
            f"This {device.type.upper()} only emulates bf16, slowly. --precision {native} would be faster."
        )
    return native if precision == "auto" else precision


def resolve_inference_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return bf16 or fp32, and never fp16, in which some models overflow."""
    if precision not in ("auto", "fp32", "bf16"):
        raise UserError(f"'precision' cannot be {precision!r}. Give auto, fp32 or bf16.")
    return torch.bfloat16 if choose_precision(precision, device) == "bf16" else torch.float32


def disable_cudnn_attention() -> None:
    """torch may select cuDNN attention in mixed precision, which recompiles for each sequence length."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def autocast(precision: str, device: torch.device) -> torch.autocast:
    dtype = None if precision == "fp32" else DTYPES[precision]
    return torch.autocast(device.type, dtype=dtype, enabled=dtype is not None)
