"""Starting a command once for each GPU."""

import os
import socket
import sys

lazy import torch

from paracap.common.locations import get_bundled_path
lazy from paracap.common.devices import has_gpu


def is_launched() -> bool:
    """Return whether this is one of the processes of torchrun or `accelerate launch`."""
    return "RANK" in os.environ


def use_every_gpu(command: list[str], *, max_processes: int | None = None) -> None:
    """With several GPUs, replace this process by a launcher of a script, or of `-m` and a module."""
    gpu_count = torch.cuda.device_count() if has_gpu() else 0
    if (count := min(gpu_count, max_processes or gpu_count)) > 1 and not is_launched():
        os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")  # Time to save after a signal.
        os.execv(sys.executable, [*build_launcher_command(count), *command])


def build_launcher_command(gpu_count: int) -> list[str]:
    """Return `accelerate launch` with the bundled config, so that a user's saved config has no effect."""
    options = [
        f"--config_file={get_bundled_path('launchers') / 'one-node.yaml'}",
        f"--num_processes={gpu_count}",
        f"--main_process_port={_find_free_port()}",
    ]
    return [sys.executable, "-m", "accelerate.commands.launch", *options]


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
