"""Synthetic signs, charts, screenshots and logos, with descriptions built from what was drawn."""

from contextlib import suppress
from random import Random

from . import chart, logo, screenshot, sign
from .canvas import Canvas
from .description import WORDS, ConstraintError, Graphic, describe_image

__all__ = ["Graphic", "generate_graphic"]

RENDERERS = {
    "sign": sign.draw_sign,
    "chart": chart.draw_chart,
    "screenshot": screenshot.draw_screenshot,
    "logo": logo.draw_logo,
}
MAX_ATTEMPTS = 100


def generate_graphic(seed: int) -> Graphic:
    """Return the graphic that `seed` determines."""
    rng = Random(seed)
    # Selected before the retry loop, so that rejection sampling does not bias their distribution.
    kind = rng.choice(list(RENDERERS))
    variant = rng.choice(list(WORDS[kind]))
    for _ in range(MAX_ATTEMPTS):
        with suppress(ConstraintError):
            canvas = Canvas(rng, kind, WORDS[kind][variant]["facts"])
            RENDERERS[kind](canvas, variant)
            return describe_image(canvas.export_image(), kind, variant, canvas.facts, rng)
    raise RuntimeError(f"seed {seed} produced no valid {kind} ({variant}) in {MAX_ATTEMPTS} attempts")
