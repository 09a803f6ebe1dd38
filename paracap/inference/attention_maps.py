"""The decoder's attention over the image, for each word of a text."""

import re
from dataclasses import dataclass

import torch
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor

from paracap.common.errors import UserError
from paracap.data.images import ImageLike, read_image
from paracap.models.backend import Backend, Box

WORD = re.compile(r"\w+(?:['-]\w+)*")
OVERLAY_SIDE = 640  # Pixels, on the longest side.
MIN_BRIGHTNESS = 0.2


@dataclass(frozen=True)
class AttentionMap:
    word: str
    weights: Tensor
    """(rows, columns), summing to 1."""
    box: Box
    """The part of the image that the grid covers: less than all, if the encoder crops."""

    def draw(self, image: ImageLike) -> Image.Image:
        """Return `image` at full brightness where the weight is highest, and dark where it is zero."""
        photo = ImageOps.contain(read_image(image, size=OVERLAY_SIDE), (OVERLAY_SIDE, OVERLAY_SIDE))
        sides = zip(self.box, photo.size * 2, strict=True)
        left, top, right, bottom = (round(fraction * side) for fraction, side in sides)
        grid = Image.fromarray((255 * self.weights / self.weights.max()).byte().numpy())
        grid = grid.resize((max(right - left, 1), max(bottom - top, 1)), Image.Resampling.BICUBIC)
        mask = Image.new("L", photo.size)
        mask.paste(grid, (left, top))
        return Image.composite(photo, ImageEnhance.Brightness(photo).enhance(MIN_BRIGHTNESS), mask)


@torch.no_grad()
def compute_attention_maps(backend: Backend, image: Image.Image, text: str) -> list[AttentionMap]:
    """Return a map for each word of `text`: the mean over its tokens."""
    if reason := backend.get_attention_error():
        raise UserError(reason)
    encoded = backend.vocabulary.tokenizer(
        text, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True, verbose=False
    )
    grids, box = backend.compute_attention_maps(image, encoded["input_ids"][: backend.max_output_tokens])
    spans, maps = encoded["offset_mapping"][: backend.max_output_tokens], []
    for word in WORD.finditer(text):
        if own := [i for i, (start, end) in enumerate(spans) if start < word.end() and end > word.start()]:
            grid = grids[own].mean(0)
            maps.append(AttentionMap(word[0], grid / grid.sum(), box))
    return maps
