"""Signs and notices: a vertical stack of a heading, an optional symbol and lines of text."""

from .canvas import Canvas
from .description import expand_template

ROW_WEIGHTS = {"heading": 2.0, "symbol": 1.8, "main": 2.0, "line1": 1, "line2": 1, "line3": 1, "footer": 1}


def draw_sign(canvas: Canvas, variant: str) -> None:
    rng, facts = canvas.rng, canvas.facts
    margin = rng.uniform(0.07, 0.14)
    decoration = rng.choice(["border", "banner", "plain"])
    facts["sign_colors"] = expand_template(f"<{decoration}_colors>", facts, rng)
    if decoration == "border":
        canvas.draw_box((0.025, 0.025, 0.975, 0.975), canvas.accent, rng.choice([0, 50]), rng.randint(6, 18))
    weights = {row: weight * rng.uniform(0.85, 1.15) for row, weight in ROW_WEIGHTS.items() if row in facts}
    align = "center" if "symbol" in facts or variant == "menu" else rng.choice(["center", "center", "left"])
    top = margin
    for row, weight in weights.items():
        bottom = top + (1 - 2 * margin) * weight / sum(weights.values())
        box = (margin, top + 0.015, 1 - margin, bottom - 0.015)
        if row == "symbol":
            canvas.draw_shape(facts[row], box, canvas.accent)
        elif row == "heading" and decoration == "banner":
            canvas.draw_box((0, 0, 1, bottom - 0.005), canvas.accent)
            box = (margin, 0.04, 1 - margin, bottom - 0.04)
            canvas.draw_text(facts[row], box, canvas.background, rng.uniform(2.2, 4.5), align)
        elif row == "heading":
            canvas.draw_text(facts[row], box, canvas.accent, rng.uniform(2.2, 4.5), align)
        elif price := facts.get(f"{row}_price"):
            canvas.draw_text(facts[row], (margin, box[1], 0.68, box[3]), align="left")
            canvas.draw_text(price, (0.7, *box[1:]), align="right")
        else:
            canvas.draw_text(facts[row], box, scale=rng.uniform(1.6, 2.8) * (row == "main"), align=align)
        top = bottom
