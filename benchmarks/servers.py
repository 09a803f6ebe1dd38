"""Servers that answer OpenAI's chat requests, started on loopback for the time of a benchmark."""

import base64
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2

from paracap.common.errors import UserError


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    client: httpx2.Client

    def send_request(self, photo: Path, prompt: str, tokens: int) -> dict[str, Any]:
        """Exactly so many tokens, greedily. Each server ignores the other's key for that."""
        url = f"data:image/jpeg;base64,{base64.b64encode(photo.read_bytes()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": prompt}]
        length = {"max_tokens": tokens, "min_new_tokens": tokens, "ignore_eos": True}
        request = {"messages": [{"role": "user", "content": content}], "temperature": 0} | length
        start_time, reply = time.perf_counter(), self.client.post("/v1/chat/completions", json=request)
        return reply.raise_for_status().json() | {"seconds": time.perf_counter() - start_time}

    def send_requests(
        self, photos: Sequence[Path], prompts: Sequence[str], tokens: int, clients: int
    ) -> list[Any]:
        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(self.send_request, photos, prompts, [tokens] * len(photos)))

    @property
    def peak(self) -> str:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return f"{int(status.partition('VmHWM:')[2].split()[0]) * 1024 / 1e9:.1f}"


@contextmanager
def serving(command: Sequence[str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    whole, quiet = [*command, "--host", "127.0.0.1", "--port", str(port)], subprocess.DEVNULL
    client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)
    with client, subprocess.Popen(whole, stdout=quiet, stderr=quiet) as process:
        try:
            while not _is_ready(client):
                if process.poll() is not None:
                    raise UserError(f"This did not start: {' '.join(whole)}")
                time.sleep(0.2)
            yield Server(process, client)
        finally:
            process.kill()


def _is_ready(client: httpx2.Client) -> bool:
    with suppress(httpx2.TransportError):
        return client.get("/health").is_success
    return False
