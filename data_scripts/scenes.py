"""Generated pictures of shapes, each with a true description. A demonstration, not a benchmark."""

import json
import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from random import Random
from typing import NamedTuple

from PIL import Image, ImageDraw
from xxhash import xxh3_64_hexdigest

from paracap.common.locations import get_cache_directory
from paracap.data.fetch import create_once
from paracap.data.sources.builder import CaptionBuilder
from paracap.data.sources.index import Entry
from paracap.data.sources.source_directory import SourceDirectory
from paracap.data.sources.tables import Table

COUNTS = {"train": 6000, "validation": 200, "test": 300}
SIDE, JITTER, SMOOTHING = 64, 1.0, 4  # Pixels, pixels, and how many times larger a picture is drawn.
BACKGROUND = (240, 240, 240)
COLORS = {
    "red": (220, 30, 30),
    "green": (30, 160, 50),
    "blue": (30, 70, 220),
    "yellow": (240, 200, 0),
    "purple": (160, 40, 190),
    "black": (20, 20, 20),
}
ARM = 0.3
SHAPES: dict[str, list[tuple[float, float]]] = {  # Outlines, from -1 to 1.
    "circle": [(math.cos(step * math.pi / 16), math.sin(step * math.pi / 16)) for step in range(32)],
    "square": [(-1, -1), (1, -1), (1, 1), (-1, 1)],
    "triangle": [(0, -1), (1, 1), (-1, 1)],
    "cross": [
        *[(-ARM, -1), (ARM, -1), (ARM, -ARM), (1, -ARM), (1, ARM), (ARM, ARM)],
        *[(ARM, 1), (-ARM, 1), (-ARM, ARM), (-1, ARM), (-1, -ARM), (-ARM, -ARM)],
    ],
}
SIZES = {"small": 5.5, "large": 9.0}  # Half the width, in pixels.
POSITIONS = (
    *("top left", "top middle", "top right"),
    *("middle left", "center", "middle right"),
    *("bottom left", "bottom middle", "bottom right"),
)
OPENINGS = {1: "There is one shape.", 2: "There are two shapes.", 3: "There are three shapes."}


class SceneObject(NamedTuple):
    cell: int
    size: str
    color: str
    shape: str


class Scenes(CaptionBuilder):
    TITLE = "the built-in scenes"
    LICENSE = "Apache-2.0"
    FILES = ("paracap-scenes.jsonl",)

    def read(self, file: Path, directory: SourceDirectory) -> Iterator[Entry]:
        return Table(file).iter_entries()

    def download(self) -> SourceDirectory:
        """Draw the pictures, once for each version of this file."""
        version = xxh3_64_hexdigest(Path(__file__).read_bytes())
        return SourceDirectory.from_path(create_once(get_cache_directory("scenes") / version, write_scenes))


def write_scenes(directory: Path) -> None:
    directory.mkdir()
    random = Random(0)
    with (directory / "paracap-scenes.jsonl").open("w", encoding="utf-8") as table:
        for split, scenes in choose_scenes(random).items():
            for number, scene in enumerate(scenes):
                name = f"{split}-{number:04}.png"
                draw_scene(scene, random).save(directory / name, compress_level=1)
                print(json.dumps({"image": name, "text": describe(scene), "split": split}), file=table)


def choose_scenes(random: Random) -> dict[str, list[tuple[SceneObject, ...]]]:
    """No scene occurs twice, so none of those held out is seen in training."""
    distinct: dict[tuple[SceneObject, ...], None] = {}
    while len(distinct) < sum(COUNTS.values()):
        cells = sorted(random.sample(range(len(POSITIONS)), random.choice(list(OPENINGS))))
        looks = ([random.choice(list(choices)) for choices in (SIZES, COLORS, SHAPES)] for _ in cells)
        distinct[tuple(SceneObject(cell, *look) for cell, look in zip(cells, looks, strict=True))] = None
    scenes = iter(random.sample(list(distinct), len(distinct)))  # Scenes of one shape run out early on.
    return {split: list(islice(scenes, count)) for split, count in COUNTS.items()}


def describe(scene: tuple[SceneObject, ...]) -> str:
    sentences = (
        f"A {size} {color} {shape} is in the {POSITIONS[cell]}." for cell, size, color, shape in scene
    )
    return " ".join([OPENINGS[len(scene)], *sentences])


def draw_scene(scene: tuple[SceneObject, ...], random: Random) -> Image.Image:
    picture = Image.new("RGB", (SIDE * SMOOTHING, SIDE * SMOOTHING), BACKGROUND)
    for cell, size, color, shape in scene:
        y, x = ((step + 0.5) * SIDE / 3 + random.uniform(-JITTER, JITTER) for step in divmod(cell, 3))
        outline = [
            ((x + SIZES[size] * u) * SMOOTHING, (y + SIZES[size] * v) * SMOOTHING) for u, v in SHAPES[shape]
        ]
        ImageDraw.Draw(picture).polygon(outline, fill=COLORS[color])
    return picture.reduce(SMOOTHING)
