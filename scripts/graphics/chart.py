"""Charts: a title drawn with Pillow above a plot drawn with matplotlib."""

from itertools import combinations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from .canvas import COLORS, Canvas, compute_contrast
from .description import WORDS, ConstraintError, expand_template


def plot_categories(canvas: Canvas, axes: Axes, variant: str, has_labels: bool) -> str:
    """Plot bars or slices, and return the rule that describes them."""
    rng, facts = canvas.rng, canvas.facts
    names = rng.sample(WORDS["categories"][facts["dimension"].lower()], rng.randint(3, 5))
    scale = rng.choice([1, 1, 4, 9])
    values = [rng.randint(12 * scale, 70 * scale) for _ in names]
    values[rng.randrange(len(names))] = rng.randint(55 * scale, 110 * scale)
    if variant == "pie":
        values = [round(100 * value / sum(values)) for value in values]
        values[-1] += 100 - sum(values)
    labels = [f"{value}%" if variant == "pie" else str(value) for value in values]
    if variant == "pie":
        palette = [
            color for color in WORDS["slice_colors"] if compute_contrast(color, canvas.background) > 1.3
        ]
        colors = rng.sample(palette, len(names))
        facts["slice_colors"] = f"{', '.join(colors[:-1])}, and {colors[-1]}"
        captions = (
            [f"{name}\n{label}" for name, label in zip(names, labels, strict=True)] if has_labels else names
        )
        wedge_style = {"width": rng.choice([1, 1, 0.5]), "edgecolor": COLORS[canvas.background]}
        facts["chart"] = "pie chart" if wedge_style["width"] == 1 else "donut chart"
        fills = [COLORS[color] for color in colors]
        axes.pie(
            values,
            labels=captions,
            colors=fills,
            startangle=90,
            counterclock=False,
            wedgeprops=wedge_style,
        )
    else:
        bars = (axes.bar if variant == "bar" else axes.barh)(names, values, color=COLORS[canvas.accent])
        axes.bar_label(bars, labels if has_labels else [""] * len(names), padding=3)
        axes.yaxis.set_inverted(variant == "horizontal_bar")
    (second_value, _), (value, index) = sorted(zip(values, range(len(names)), strict=True))[-2:]
    facts.update(largest=names[index], value=labels[index], names=f"{', '.join(names[:-1])}, and {names[-1]}")
    if value < second_value * (1.4 if variant == "pie" else 1.15):
        return "category_list"
    return "largest_with_value" if has_labels else "largest_category"


def plot_series(canvas: Canvas, axes: Axes, variant: str, has_labels: bool) -> str:
    """Plot a line or a point cloud, and return the rule that describes it."""
    rng, facts, color = canvas.rng, canvas.facts, COLORS[canvas.accent]
    trend = rng.choice(
        ["rising", "falling", "peak", "dip"] if variant == "line" else ["rising", "falling", "none"]
    )
    point_count = rng.choice([5, 7]) if variant == "line" else rng.randint(45, 100)
    positions = np.linspace(0, 1, point_count)
    distances = abs(2 * positions - 1)
    curves = {"rising": positions, "falling": 1 - positions, "peak": 1 - distances, "dip": distances}
    scale, curve = rng.uniform(30, 700), curves.get(trend, [rng.random() for _ in positions])
    values = [round(scale * (0.3 + level + rng.uniform(-0.13, 0.13))) for level in curve]
    if variant == "scatter":
        x_values = (positions + [rng.gauss(0, 0.03) for _ in positions] + 0.2) * rng.uniform(10, 80)
        axes.scatter(x_values, values, color=color, s=rng.randint(10, 35))
        axes.set(xlabel=facts["x_label"], ylabel=facts["y_label"])
        return f"scatter_{trend}"
    first_year = rng.randint(1985, 2022)
    years = [str(first_year + index) for index in range(point_count)]
    axes.plot(years, values, color=color, marker=rng.choice(["o", "s", ""]), linewidth=rng.uniform(1.5, 3))
    facts.update(start=years[0], middle=years[point_count // 2], end=years[-1])
    facts.update(start_value=str(values[0]), end_value=str(values[-1]))
    if not has_labels:
        return f"line_{trend}"
    label_style = {"facecolor": COLORS[canvas.background], "edgecolor": "none", "pad": 1}
    for index, value in enumerate(values):
        axes.text(index, value + 0.07 * scale, str(value), ha="center", bbox=label_style)
    return f"line_{trend}_with_values"


def draw_chart(canvas: Canvas, variant: str) -> None:
    rng, facts = canvas.rng, canvas.facts
    background, foreground = COLORS[canvas.background], COLORS[canvas.foreground]
    align = rng.choice(["left", "center"])
    canvas.draw_text(facts["key"], (0.05, 0.02, 0.95, 0.14), scale=rng.uniform(1.3, 2), align=align)
    # At this dpi, matplotlib's default 10-point font is at least `min_font_size` pixels.
    dpi = canvas.min_font_size * rng.uniform(7.2, 8.5)
    figure = Figure((canvas.width / dpi, 0.84 * canvas.height / dpi), dpi, facecolor=background)
    figure.set_layout_engine("constrained", w_pad=0.12, h_pad=0.12)
    backend, axes = FigureCanvasAgg(figure), figure.add_subplot(facecolor=background)
    plot_data = plot_series if variant in ("line", "scatter") else plot_categories
    rule = plot_data(canvas, axes, variant, rng.random() < 0.5)
    facts["finding"] = expand_template(WORDS["rules"][rule], facts, rng)
    axes.margins(*{"bar": (0.04, 0.15), "horizontal_bar": (0.15, 0.04)}.get(variant, (0.08, 0.18)))
    axes.tick_params(colors=foreground)
    axes.spines[:].set_color(foreground)
    axes.spines[["top", "right"]].set_visible(rng.random() < 0.4)
    axes.set_axisbelow(True)
    if rng.random() < 0.5:
        axes.grid(axis="x" if variant == "horizontal_bar" else "y", color=foreground, alpha=0.15)
    for text in figure.findobj(Text):
        text.set(color=foreground)
    backend.draw()
    for texts in (axes.texts, axes.get_xticklabels(), axes.get_yticklabels()):
        boxes = [text.get_window_extent().padded(4) for text in texts if text.get_text()]
        if any(first.overlaps(second) for first, second in combinations(boxes, 2)):
            raise ConstraintError(f"labels overlap in variant {variant!r}")
    if not all(
        figure.bbox.contains(*corner) for text in axes.texts for corner in text.get_window_extent().corners()
    ):
        raise ConstraintError(f"a label is clipped in variant {variant!r}")
    canvas.image.paste(Image.fromarray(np.asarray(backend.buffer_rgba())), (0, round(0.15 * canvas.height)))
