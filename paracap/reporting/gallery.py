"""A split's best, worst and random outputs, each with its image and references."""

import base64
import io
import random
from dataclasses import dataclass
from itertools import pairwise

from PIL import Image

from paracap.common.errors import UserError
from paracap.data.images import read_image
from paracap.data.records import Split
from paracap.evaluation.outputs import Assessor, create_outputs
from paracap.metrics.chair import Mention

OUTPUTS_PER_GROUP = 6
THUMBNAIL_SIDE = 360


@dataclass(frozen=True)
class GalleryItem:
    id: str
    caption: str
    references: tuple[str, ...]
    cider: float
    pieces: list[tuple[str, bool]]
    """The caption's spans, each with whether it names an object that is not in the image."""


def score_outputs(split: Split, captions: dict[str, str], assessor: Assessor) -> list[GalleryItem]:
    assessed = assessor(outputs := create_outputs(split, captions), full=False)
    hallucinated = [one.hallucinated if one else [] for one in assessed.findings] or [[]] * len(outputs)
    return [
        GalleryItem(one.id, one.text, one.references, cider, _split_at_mentions(one.text, mentions))
        for one, cider, mentions in zip(outputs, assessed.scores.per_image_cider, hallucinated, strict=True)
    ]


def _split_at_mentions(text: str, mentions: list[Mention]) -> list[tuple[str, bool]]:
    edges = [0, *(edge for mention in mentions for edge in (mention.start, mention.end)), len(text)]
    return [(text[start:end], index % 2 == 1) for index, (start, end) in enumerate(pairwise(edges))]


def select_outputs(outputs: list[GalleryItem]) -> dict[str, list[GalleryItem]]:
    """Select the best, the worst and a random sample. The sample is drawn from all `outputs`."""
    ranked = sorted(outputs, key=lambda output: -output.cider)
    count = min(OUTPUTS_PER_GROUP, len(ranked) // 2)
    sample = random.Random(0).sample(outputs, min(OUTPUTS_PER_GROUP, len(outputs)))
    return {"Best": ranked[:count], "Worst": ranked[::-1][:count], "Random": sample}


def create_thumbnails(split: Split, ids: set[str]) -> dict[str, str | None]:
    """Return the image of each of `ids` as a data URL, or None if it is unreadable."""
    return {record.id: create_thumbnail(record.image, THUMBNAIL_SIDE) for record in split if record.id in ids}


def create_thumbnail(source: str | bytes, side: int) -> str | None:
    try:
        image = read_image(source, size=side)
    except UserError:
        return None
    image.thumbnail((side, side))
    return to_data_url(image)


def to_data_url(image: Image.Image) -> str:
    image.save(jpeg := io.BytesIO(), "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
