"""Screenshots: a window with the widgets that words.yaml lists for each variant."""

from .canvas import Canvas
from .description import WORDS


def draw_screenshot(canvas: Canvas, variant: str) -> None:
    rng, facts = canvas.rng, canvas.facts
    inset = rng.choice([0, rng.uniform(0.03, 0.1)])
    if inset:
        desktop_color = rng.choice([color for color in WORDS["desktop_colors"] if color != canvas.background])
        canvas.draw_box((0, 0, 1, 1), desktop_color)
        canvas.draw_box((inset, inset, 1 - inset, 1 - inset), canvas.background)
    bar_color = rng.choice(["gray", canvas.accent])
    canvas.draw_box((inset, inset, 1 - inset, inset + 0.09), bar_color)
    title_color = "white" if bar_color == "gray" else canvas.background
    canvas.draw_text(facts["title"], (0.2, inset + 0.015, 0.8, inset + 0.075), title_color)
    dot_x = rng.choice([inset + 0.015, 0.91 - inset])
    for x in (dot_x, dot_x + 0.027, dot_x + 0.054):
        canvas.draw_shape("circle", (x, inset, x + 0.017, inset + 0.09), title_color)
    if variant == "terminal":
        canvas.font = rng.choice(["DejaVuSansMono", "DejaVuSansMono-Bold"])
    widgets = WORDS["screenshot"][variant]["widgets"]
    x0 = inset + rng.uniform(0.03, 0.09)
    x1, align = 1 - x0, "left" if variant == "terminal" else rng.choice(["left", "center"])
    row_height = min(0.1 if variant == "terminal" else 1, (0.83 - 2 * inset) / len(widgets))
    for index, (name, widget) in enumerate(widgets.items()):
        text, y = facts[name], inset + 0.13 + (index + 0.5) * row_height
        half_height = 0.45 * row_height if widget in ("heading", "text") else min(0.06, 0.42 * row_height)
        y0, y1 = y - half_height, y + half_height
        match widget:
            case "heading" | "text":
                scale = rng.uniform(1.6, 2.5) * (widget == "heading")
                canvas.draw_text(text, (x0, y0, x1, y1), scale=scale, align=align)
            case "field":
                canvas.draw_box((x0, y0, x1, y1), "gray", 10, stroke=3)
                canvas.draw_text(text, (x0 + 0.02, y0 + 0.01, x1, y1 - 0.01), align="left")
            case "toggle":
                is_enabled = facts[f"{name}_state"] == "on"
                canvas.draw_text(text, (x0, y0, x1 - 0.13, y1), align="left")
                canvas.draw_box(
                    (x1 - 0.11, y - 0.03, x1, y + 0.03), canvas.accent if is_enabled else "gray", 99
                )
                x = x1 - (0.05 if is_enabled else 0.1)
                canvas.draw_shape("circle", (x, y - 0.022, x + 0.04, y + 0.022), canvas.background)
            case "incoming":
                canvas.draw_label(text, (x0, y0, x1 - rng.uniform(0.12, 0.25), y1), canvas.foreground)
            case "outgoing":
                canvas.draw_label(text, (x0 + rng.uniform(0.12, 0.25), y0, x1, y1), canvas.accent)
            case "button":
                x = 0.52 if "cancel" in facts else x0 if align == "left" else 0.35
                canvas.draw_label(text, (x, y0, x + 0.29, y1), canvas.accent)
                if "cancel" in facts:
                    canvas.draw_box((0.19, y0, 0.48, y1), "gray", canvas.min_font_size // 2, stroke=3)
                    canvas.draw_text(facts["cancel"], (0.21, y0, 0.46, y1))
