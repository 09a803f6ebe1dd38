"""Image files in, text out: a pair's `Captioner` against `generate`, each at its faster precision."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Any

import torch

from benchmarks.materials import Materials
from benchmarks.row import Row, time_interleaved
from benchmarks.stock import Stock
from paracap.engine.protocol import Caption
from paracap.inference.captioner import Captioner

SIXTY_FOUR = {"min_new_tokens": 64, "max_new_tokens": 64, "num_beams": 1}
EXACT_PHOTOS = 4  # For each row's check in fp32.
Side = Callable[..., list[list[int]]]


def measure_captioning(materials: Materials, *, photos: int, repeats: int) -> Iterator[Row]:
    """Each row captions `photos` photos, but for the first, which starts afresh `repeats` times."""
    load = partial(_load_captioner, materials.model)
    captioner, exact = (load(), (Stock(materials.model).caption, wrap_captioner(load(precision="fp32"))))
    stock = Stock(materials.model, captioner.backend.model.dtype)
    graphs = {", CUDA graphs": wrap_captioner(load(cuda_graphs=True))} if torch.cuda.is_available() else {}
    int8 = {} if graphs else {", int8": wrap_captioner(load(int8=True))}

    def caption_without_drafts(*arguments: Any, **settings: Any) -> list[list[int]]:
        """With no earlier texts to draft from."""
        return wrap_captioner(Captioner(captioner.backend))(*arguments, **settings)

    def compare(work: str, ways: dict[str, Side], count: int, size: int, **settings: Any) -> Iterator[Row]:
        sides: list[Any] = [partial(caption, **settings) for caption in (stock.caption, *ways.values())]
        time_interleaved(sides, [materials.get_photos(1, skip=len(materials.held_out) - 1)])
        baseline, *others = time_interleaved(
            sides, batched(materials.get_photos(-(-count // size) * size), size, strict=False)
        )
        in_fp32 = format_agreement(
            *(caption(materials.get_photos(EXACT_PHOTOS), **settings) for caption in exact)
        )
        for way, measured in zip(ways, others, strict=True):
            lengths = (f"{compute_mean_length(one.outputs):.0f}" for one in (baseline, measured))
            evidence = f"{' and '.join(lengths)} tokens; in fp32, {in_fp32}"
            title = f"{work}{way}; stock {captioner.backend.precision}"
            yield Row(title, "an image", baseline.seconds / size, measured.seconds / size, evidence)

    one, ways = "One image, 64 tokens, greedy", {"": wrap_captioner(captioner)} | graphs
    yield from compare(one, {", a process's first": caption_without_drafts}, repeats, 1, **SIXTY_FOUR)
    yield from compare(one, ways | int8, photos, 1, **SIXTY_FOUR)
    yield from compare("Beam 3, batch 4", ways, photos, 4, num_beams=3)
    yield from compare("A folder, batch 16, greedy", ways, photos, 16, num_beams=1)


def wrap_captioner(captioner: Captioner) -> Side:
    """A model may end a text at once. To users that is an error; here it is an end token to compare."""
    end = captioner.backend.vocabulary.eos_token_id

    def caption(paths: Sequence[Path], **settings: Any) -> list[list[int]]:
        found = captioner.describe_each(paths, len(paths), **settings)
        return [one.tokens if isinstance(one, Caption) else [end] for one in found]

    return caption


def _load_captioner(model: Path, **options: Any) -> Captioner:
    """Without the trigram penalty, which `generate` does not have."""
    captioner = Captioner.from_pretrained(model, **options)
    captioner.backend.set_decoding(captioner.backend.resolve_decoding(trigram_penalty=0))
    return captioner


def format_agreement(baseline: list[list[int]], measured: list[list[int]]) -> str:
    return f"same tokens on {sum(a == b for a, b in zip(baseline, measured, strict=True))} of {len(measured)}"


def compute_mean_length(batches: list[list[list[int]]]) -> float:
    return sum(map(len, texts := list(chain(*batches)))) / len(texts)
