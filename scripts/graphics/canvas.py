"""Drawing primitives. Boxes are (x0, y0, x1, y1) in fractions of the image size."""

import math
import textwrap
from pathlib import Path
from random import Random

import matplotlib
from PIL import Image, ImageColor, ImageDraw, ImageFont

from .description import WORDS, ConstraintError, expand_template

type Box = tuple[float, float, float, float]

FONT_DIRECTORY = Path(matplotlib.get_data_path(), "fonts", "ttf")
COLORS: dict[str, str] = WORDS["colors"]
SUPERSAMPLING = 2
MIN_FONT_FRACTION = 14 / 512  # Of the longer side: 14 pixels after a resize to 512x512.


def compute_contrast(*colors: str) -> float:
    """Approximate the WCAG contrast ratio of two named colors."""
    channels = [[(value / 255) ** 2.2 for value in ImageColor.getrgb(COLORS[color])] for color in colors]
    luminances = [0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05 for red, green, blue in channels]
    return max(luminances) / min(luminances)


class Canvas:
    """An image with a random size, palette and fonts, and the `facts` that its templates refer to."""

    def __init__(self, rng: Random, kind: str, fact_templates: dict[str, str | list[str]]) -> None:
        style = WORDS["styles"][kind]
        self.rng = rng
        width = rng.randint(400, 1000)
        height = min(1000, max(400, round(width / rng.uniform(*style["aspect_ratio"]))))
        self.width, self.height = width * SUPERSAMPLING, height * SUPERSAMPLING
        self.min_font_size = math.ceil(MIN_FONT_FRACTION * max(self.width, self.height))
        self.background = rng.choice(style["backgrounds"])
        legible_colors = [color for color in COLORS if compute_contrast(color, self.background) >= 4]
        self.foreground = rng.choice([color for color in style["foregrounds"] if color in legible_colors])
        self.accent = rng.choice([color for color in legible_colors if color != self.foreground])
        self.font, self.heading_font = rng.choice(style["fonts"])
        self.facts = {"background": self.background, "foreground": self.foreground, "accent": self.accent}
        for name, template in fact_templates.items():
            self.facts[name] = expand_template(template, self.facts, rng)
        self.image = Image.new("RGB", (self.width, self.height), COLORS[self.background])
        self.draw = ImageDraw.Draw(self.image)

    def export_image(self) -> Image.Image:
        return self.image.reduce(SUPERSAMPLING)

    def scale_box(self, box: Box) -> Box:
        return box[0] * self.width, box[1] * self.height, box[2] * self.width, box[3] * self.height

    def draw_box(self, box: Box, color: str, radius: int = 0, stroke: int = 0) -> None:
        """Fill `box`, or outline it if `stroke` is positive."""
        fill = None if stroke else COLORS[color]
        self.draw.rounded_rectangle(self.scale_box(box), radius, fill, COLORS[color], stroke)

    def draw_shape(self, shape: str, box: Box, color: str) -> Box:
        """Draw `shape` in the largest square centered in `box`, and return the box for a monogram."""
        x0, y0, x1, y1 = self.scale_box(box)
        x, y, radius = (x0 + x1) / 2, (y0 + y1) / 2, min(x1 - x0, y1 - y0) / 2
        if shape in ("circle", "ring", "crescent"):
            self.draw.circle((x, y), radius, COLORS[color])
            if shape != "circle":
                offset = radius * 0.42 * (shape == "crescent")
                self.draw.circle((x + offset, y - offset / 2), radius * 0.76, COLORS[self.background])
        else:
            vertices = [(x + dx * radius, y + dy * radius) for dx, dy in WORDS["polygons"][shape]]
            self.draw.polygon(vertices, COLORS[color])
        dx, dy = 0.52 * radius / self.width, 0.45 * radius / self.height
        return x / self.width - dx, y / self.height - dy, x / self.width + dx, y / self.height + dy

    def draw_text(
        self, text: str, box: Box, color: str = "", scale: float = 0, align: str = "center"
    ) -> None:
        """Wrap and shrink `text` to fit `box`. A `scale` selects the heading font at that relative size."""
        x0, y0, x1, y1 = self.scale_box(box)
        path = FONT_DIRECTORY / f"{self.heading_font if scale else self.font}.ttf"
        size = round(self.min_font_size * (scale or 1.35))
        while size >= self.min_font_size:
            font = ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)
            column_count = max(1, int(len(text) * (x1 - x0) / font.getlength(text)))
            wrapped = textwrap.fill(text, column_count, break_long_words=False, break_on_hyphens=False)
            left, top, right, bottom = self.draw.textbbox(
                (0, 0), wrapped, font, spacing=size / 4, align=align
            )
            if right - left <= x1 - x0 and bottom - top <= y1 - y0:
                x = {"left": x0 - left, "center": (x0 + x1 - left - right) / 2, "right": x1 - right}[align]
                fill = COLORS[color or self.foreground]
                self.draw.text(
                    (x, (y0 + y1 - top - bottom) / 2), wrapped, fill, font, spacing=size / 4, align=align
                )
                return
            size = int(size * 0.93)
        raise ConstraintError(f"text {text!r} does not fit box {box} at font size {self.min_font_size}")

    def draw_label(self, text: str, box: Box, color: str) -> None:
        """Draw a button or a message bubble."""
        self.draw_box(box, color, self.min_font_size // 2)
        self.draw_text(text, (box[0] + 0.02, box[1] + 0.01, box[2] - 0.02, box[3] - 0.01), self.background)
