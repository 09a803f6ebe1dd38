"""A vision-language model on one tile, for 80 tokens: against `generate`, and against llama-server."""

import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import batched, cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.captioning import EXACT_PHOTOS, format_agreement, wrap_captioner
from benchmarks.materials import Materials
from benchmarks.row import Row, time_interleaved
from benchmarks.servers import Server, serving
from benchmarks.stock import StockChat
from paracap.inference.captioner import Captioner
from paracap.models.storage.snapshots import locate_model

TOKENS, CLIENTS, BATCH = 80, 8, 16
LENGTH = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
# Several, so that neither side gains from having read a prompt, or its answers, before.
PROMPTS = (
    *("Describe this image in detail.", "What is going on here?", "Write a paragraph about this photo."),
    *("Tell a blind person what this shows.", "What stands out in this picture, and why?"),
    *("Describe the setting and the light.", "Explain this scene to a child.", "Write a story about this."),
)
Requests = Sequence[tuple[Path, str]]


def measure_vision_language(
    materials: Materials, model: str, *, photos: int, llamas: Sequence[str]
) -> Iterator[Row]:
    """`llamas` are commands that start llama-server on the same model. No photo is shown twice to a side."""
    directory, count = locate_model(model), -(-photos // BATCH) * BATCH
    requests = iter(zip(materials.get_photos(len(materials.held_out)), cycle(PROMPTS)))
    few = list(islice(requests, EXACT_PHOTOS))
    exact = (
        StockChat(directory, torch.float32).caption,
        wrap_captioner(_load_captioner(directory, precision="fp32")),
    )
    in_fp32 = f"one tile each; in fp32, {format_agreement(*(_caption(one, few) for one in exact))}"
    del exact
    captioner = _load_captioner(directory)
    stock = StockChat(directory, captioner.backend.model.dtype)
    with ExitStack() as held:
        peers = {
            _format_server_name(one): held.enter_context(
                serving([*shlex.split(one), "--parallel", str(CLIENTS)])
            )
            for one in llamas
        }
        sides: list[Any] = [partial(_caption, one) for one in (stock.caption, wrap_captioner(captioner))]
        sides += [partial(_send_requests, server) for server in peers.values()]
        time_interleaved(sides, [list(islice(requests, 1))])
        for work, size, groups in (
            ("one photo", 1, len(PROMPTS)),
            (f"a folder, batch {BATCH}", BATCH, count // BATCH),
        ):
            baseline, measured, *others = time_interleaved(
                sides, islice(batched(requests, size, strict=False), groups)
            )
            row = partial(Row, unit="a photo", paracap_seconds=measured.seconds / size)
            yield row(
                f"VLM, {work}; stock {captioner.backend.precision}",
                baseline_seconds=baseline.seconds / size,
                evidence=in_fp32,
            )
            for name, timed in zip(peers, others, strict=True):
                read = f"it read {timed.outputs[0][0]['usage']['prompt_tokens']} tokens, 64 a tile"
                yield row(f"VLM, {work}; {name}", baseline_seconds=timed.seconds / size, evidence=read)
        if peers:
            own = [sys.executable, "-m", "paracap", "serve", str(directory), "--max_image_tiles", "1"]
            yield from _measure_servers(
                held.enter_context(serving(own)), peers, list(islice(requests, count + 1))
            )


def _measure_servers(server: Server, peers: dict[str, Server], requests: Requests) -> Iterator[Row]:
    _send_requests(server, requests[:1])
    measured, *others = time_interleaved(
        [partial(_send_requests, one) for one in (server, *peers.values())], [requests[1:]]
    )
    for (name, peer), baseline in zip(peers.items(), others, strict=True):
        waits = (
            np.percentile([r["seconds"] for r in one.outputs[0]], [50, 95]) for one in (baseline, measured)
        )
        latency = " and ".join("{:.1f} / {:.1f} s".format(*wait) for wait in waits)
        evidence = f"latency, median / 95%: {latency}; peak {peer.peak} and {server.peak} GB"
        times = (one.seconds / len(requests[1:]) for one in (baseline, measured))
        yield Row(f"Serving {CLIENTS} clients; {name}", "a photo", next(times), next(times), evidence)


def _load_captioner(directory: Path, **options: Any) -> Captioner:
    return Captioner.from_pretrained(directory, max_image_tiles=1, **options)


def _caption(caption: Any, requests: Requests) -> list[list[int]]:
    photos, prompts = zip(*requests, strict=True)
    return caption(photos, prompts=prompts, **LENGTH)


def _send_requests(server: Server, requests: Requests) -> list[Any]:
    photos, prompts = zip(*requests, strict=True)
    return server.send_requests(photos, prompts, TOKENS, CLIENTS)


def _format_server_name(command: str) -> str:
    return " ".join(["llama-server", *(Path(w).stem for w in shlex.split(command) if w.endswith(".gguf"))])
