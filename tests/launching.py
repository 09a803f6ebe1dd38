"""Running paracap in other processes."""

import os
import socket
import subprocess
import sys

ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launch_processes(processes, *command):
    options = [
        f"--nproc_per_node={processes}",
        "--master_addr=127.0.0.1",
        f"--master_port={find_free_port()}",
    ]
    return subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *options, *map(str, command)],
        env=os.environ | ON_CPU,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out
