"""Device selection. An unusable GPU is an error, and never a silent fallback to the CPU."""

import torch

from paracap.common.errors import UserError


def has_gpu() -> bool:
    if torch.cuda.is_available():
        return True
    if torch.cuda.device_count():  # NVML counts GPUs even if the driver is too old for this torch build.
        raise UserError(
            f"There is an NVIDIA GPU, but torch {torch.__version__}, built for CUDA {torch.version.cuda}, "
            "cannot use it. The driver is probably too old. Update the driver, or install the torch build "
            "for the CUDA version that `nvidia-smi` shows. To use the CPU, set the environment variable "
            'CUDA_VISIBLE_DEVICES="".'
        )
    return False


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if has_gpu() else "cpu"))
    except RuntimeError:
        raise UserError(f"'{name}' is not a device. Use cpu, cuda or cuda:INDEX.") from None
    if device.type == "cuda" and not (has_gpu() and (device.index or 0) < torch.cuda.device_count()):
        raise UserError(f"torch {torch.__version__} finds no device '{name}' on this machine.")
    return device
