"""Logos: a shape, a monogram or both with a name, and icons without text."""

from .canvas import Box, Canvas


def draw_logo(canvas: Canvas, variant: str) -> None:
    rng, facts = canvas.rng, canvas.facts
    margin = rng.uniform(0.08, 0.2)
    shape_box: Box = (margin, margin, 1 - margin, 1 - margin)
    if "name" in facts:
        is_horizontal = "shape" in facts and canvas.width > 1.25 * canvas.height
        x0, y0, y1 = (0.38, 0.32, 0.58) if is_horizontal else (0.08, 0.56, 0.76)
        if "shape" not in facts:
            y0, y1 = 0.25, 0.6
        align = "left" if is_horizontal else "center"
        shape_box = (0.06, 0.2, 0.33, 0.8) if is_horizontal else (0.2, margin, 0.8, 0.53)
        facts["position"] = "beside" if is_horizontal else "above"
        canvas.draw_text(facts["name"], (x0, y0, 0.92, y1), scale=rng.uniform(2.5, 5), align=align)
        if "tagline" in facts:
            canvas.draw_text(facts["tagline"], (x0, y1 + 0.02, 0.92, y1 + 0.13), align=align)
    if "shape" in facts:
        inner_box = canvas.draw_shape(facts["shape"], shape_box, canvas.accent)
        if "initials" in facts:
            canvas.draw_text(facts["initials"], inner_box, canvas.background, scale=12)
        elif variant == "nested_icon":
            canvas.draw_shape(facts["inner_shape"], inner_box, canvas.background)
