"""Compositing a transparent image on a background that keeps its content visible."""

import numpy as np
from PIL import Image, ImageFilter

WHITE, BLACK, GREY = 255, 0, 128
MIN_CONTRAST = 48  # Luminance difference, of 255, below which a pixel blends into the background.
MAX_HIDDEN_OUTLINE = 0.05  # Fraction of the outline that may blend into the background.
HALO_WIDTH = 2  # Pixels.
ANALYSIS_SIDE = 512


def flatten_transparency(image: Image.Image) -> Image.Image:
    """Composite `image` on white or, if its outline would blend into white, on black or grey."""
    image = image.convert("RGBA")
    level = _choose_background(image)
    return Image.alpha_composite(Image.new("RGBA", image.size, (level, level, level)), image)


def _choose_background(image: Image.Image) -> int:
    """Return the grey level of the background for an RGBA image."""
    sample = image.reduce(max(image.size) // ANALYSIS_SIDE or 1)
    alpha_channel = sample.getchannel("A")
    alpha = np.asarray(alpha_channel, np.float32)
    # High where a visible pixel is translucent or adjacent to a transparent one.
    outline = alpha * (255 - np.asarray(alpha_channel.filter(ImageFilter.MinFilter(3)), np.float32))
    if not outline.any():
        return WHITE
    luminance = np.asarray(sample.convert("L"), np.float32)

    def compute_hidden_fraction(level: int) -> float:
        contrast = np.abs(luminance - level)
        # A halo from anti-aliasing may blend in, as long as the content next to it does not.
        visible = Image.fromarray((contrast * alpha / 255 >= MIN_CONTRAST).astype(np.uint8))
        is_near_visible = np.asarray(visible.filter(ImageFilter.MaxFilter(2 * HALO_WIDTH + 1)), bool)
        return float(np.average((contrast < MIN_CONTRAST) & ~is_near_visible, weights=outline))

    hidden_fractions = {}
    for level in (WHITE, BLACK, GREY):
        hidden_fractions[level] = compute_hidden_fraction(level)
        if hidden_fractions[level] <= MAX_HIDDEN_OUTLINE:
            return level
    return min(hidden_fractions, key=hidden_fractions.__getitem__)
