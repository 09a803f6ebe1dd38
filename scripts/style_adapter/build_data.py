"""Build the datasets that train a one-pass paragraph model. docs/vision-language.md describes them."""

import json
import os
import random
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import batched
from pathlib import Path
from typing import Any

from paracap import Captioner
from paracap.common.errors import UserError
from paracap.config.loading import load_recipe
from paracap.models.vision_language.chat import ChatFamily
from scripts.graphics import generate_graphic

SOURCE_DIRECTORY = Path(__file__).parent
GRAPHIC_COUNT, REPLAY_COUNT = 480, 1200
CPU_PHOTO_COUNT, CPU_GRAPHIC_COUNT, CPU_REPLAY_COUNT = 768, 96, 160
VALIDATION_INTERVAL = 32

type Row = dict[str, Any]


def find_photo(coco_directory: Path, image_id: int) -> Path:
    [path] = coco_directory.glob(f"*2017/{image_id:012d}.jpg")
    return path


def iterate_labelled_images(coco_directory: Path, output_directory: Path) -> Iterator[tuple[Path, str, str]]:
    """Yield each image with its paragraph and its alt text. Graphics are drawn into `output_directory`."""
    for row in map(json.loads, (SOURCE_DIRECTORY / "paragraphs.jsonl").read_text().splitlines()):
        yield find_photo(coco_directory, row["coco_id"]), row["paragraph"], row["alt_text"]
    (output_directory / "graphics").mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor() as pool:
        for seed, graphic in enumerate(pool.map(generate_graphic, range(GRAPHIC_COUNT))):
            graphic.image.save(path := output_directory / "graphics" / f"{seed}.png")
            yield path, graphic.paragraph, graphic.alt_text


def build_style_rows(images: Iterable[tuple[Path, str, str]]) -> Iterator[Row]:
    for index, (path, paragraph, alt_text) in enumerate(images):
        split = "train" if index % VALIDATION_INTERVAL else "validation"
        for style, text in ("paragraph", paragraph), ("alt-text", alt_text):
            yield {"image": path, "prompt": ChatFamily.PROMPTS[style], "answer": text, "split": split}


def build_replay_rows(paths: list[Path]) -> Iterator[Row]:
    """Yield the base model's own answers to other prompts, so that tuning does not change those."""
    recipe, generator = load_recipe("smolvlm-styles"), random.Random(0)
    paths = generator.sample(paths, REPLAY_COUNT)
    prompts = generator.choices(
        (SOURCE_DIRECTORY / "replay_prompts.txt").read_text().splitlines(), k=len(paths)
    )
    captioner = Captioner.from_pretrained(str(recipe.start_from), max_image_tiles=recipe.max_image_tiles)
    # An unfinished answer is longer than `max_target_length`, so training gives it no end token.
    answers = captioner.describe_each(
        paths, 128, prompts=prompts, max_new_tokens=recipe.max_target_length + 8
    )
    for path, prompt, answer in zip(paths, prompts, answers, strict=True):
        if isinstance(answer, UserError):
            raise answer
        yield {"image": path, "prompt": prompt, "answer": answer.text, "split": "train"}


def select_cpu_rows(style_rows: list[Row], replay_rows: list[Row]) -> list[Row]:
    """Return the subset that one CPU core trains on in about an hour."""
    paths = [row["image"] for row in style_rows[::2]]
    photos, graphics = set(paths[:CPU_PHOTO_COUNT]), set(paths[-GRAPHIC_COUNT:][:CPU_GRAPHIC_COUNT])
    rows = []
    for index, (paragraph, alt_text) in enumerate(batched(style_rows, 2, strict=True)):
        is_photo, is_graphic = paragraph["image"] in photos, paragraph["image"] in graphics
        if is_photo or (is_graphic and index % 2 == 0):
            rows.append(paragraph)
        if is_graphic or (is_photo and index % 6 == 0):
            rows.append(alt_text)
    return rows + [row for row in replay_rows if row["image"] in photos | graphics][:CPU_REPLAY_COUNT]


def build_object_rows(coco_directory: Path) -> Iterator[Row]:
    instances, captions = (
        json.loads((coco_directory / "annotations" / f"{kind}_train2017.json").read_bytes())
        for kind in ("instances", "captions")
    )
    names = {category["id"]: category["name"] for category in instances["categories"]}
    objects, texts = defaultdict(set), defaultdict(list)
    for annotation in instances["annotations"]:
        objects[annotation["image_id"]].add(names[annotation["category_id"]])
    for annotation in captions["annotations"]:
        texts[annotation["image_id"]].append(annotation["caption"])
    for index, image_id in enumerate(
        map(int, (SOURCE_DIRECTORY / "reward_image_ids.txt").read_text().split())
    ):
        yield {
            "image": find_photo(coco_directory, image_id),
            "captions": texts[image_id],
            "objects": sorted(objects[image_id]),
            "split": "train" if index % VALIDATION_INTERVAL else "validation",
        }


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    rows = (row | {"image": os.path.relpath(row["image"], path.parent)} for row in rows)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("coco_directory", type=Path, help="holds train2017/, val2017/ and annotations/")
    parser.add_argument("output_directory", type=Path)
    args = parser.parse_args()
    rows = list(build_style_rows(iterate_labelled_images(args.coco_directory, args.output_directory)))
    replay_rows = list(build_replay_rows(sorted({row["image"] for row in rows if row["split"] == "train"})))
    write_rows(args.output_directory / "styles.jsonl", rows + replay_rows)
    write_rows(args.output_directory / "styles-cpu.jsonl", select_cpu_rows(rows, replay_rows))
    write_rows(args.output_directory / "objects.jsonl", build_object_rows(args.coco_directory))


if __name__ == "__main__":
    main()
