"""Scores against the number of training images, as a table and a plot."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import mean
from typing import Any, NamedTuple

from paracap.common.markdown import format_table
from paracap.metrics.labels import LABELS, format_score
from paracap.reporting.plots import COLORS, create_axes, to_svg
from paracap.runs.record import Results

METRIC_KEYS = ("bleu4", "meteor", "cider")


class Point(NamedTuple):
    """The mean of a recipe's runs at one training set size."""

    recipe: str
    image_count: int
    scored: str
    """The size and name of the scored split."""
    scores: dict[str, float | None]
    minutes: float | None


def compute_curve_points(results: Sequence[Results], *, untouched: bool) -> list[Point]:
    """Average `results` by recipe and size. `untouched` adds the starting model, if any, at size 0."""
    groups: dict[str, dict[int, list[Results]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        groups[result.recipe][result.training.images].append(result)
    points = []
    for recipe, by_size in groups.items():
        first = by_size[min(by_size)][0]
        scored = f"{first.own.images:,} {first.scored_split}"
        if untouched and (start := first.baselines.get("start")):
            points.append(Point(recipe, 0, scored, _average_scores([start.scores]), None))
        for image_count, seed_runs in sorted(by_size.items()):
            minutes = mean(run.training.seconds for run in seed_runs) / 60
            scores = _average_scores([run.own.scores for run in seed_runs])
            points.append(Point(recipe, image_count, scored, scores, minutes))
    return points


def _average_scores(scores: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
    found: dict[str, list[Any]] = {key: [one.get(key) for one in scores] for key in METRIC_KEYS}
    return {key: None if None in values else mean(values) for key, values in found.items()}


def format_curves_table(points: Sequence[Point]) -> str:
    rows = []
    for recipe, image_count, scored, scores, minutes in points:
        cells = [*map(format_score, scores.values()), format_score(minutes, missing="")]
        rows.append([recipe, scored, f"{image_count:,}", *cells])
    header = ["Recipe", "Scored on", "Photos", *(LABELS[key] for key in METRIC_KEYS), "Minutes"]
    return format_table(header, rows, labels=2)


def plot_curves(points: Sequence[Point]) -> str:
    axes = create_axes("Training photos", LABELS["cider"])
    sizes = sorted({point.image_count for point in points})
    for index, recipe in enumerate(dict.fromkeys(point.recipe for point in points)):
        curve = [(p.image_count, p.scores["cider"]) for p in points if p.recipe == recipe]
        label, color = recipe.replace("$", r"\$"), COLORS[index % len(COLORS)]
        axes.plot(*zip(*curve, strict=True), label=label, color=color, marker="o")
    axes.set_xscale("symlog", linthresh=min(filter(None, sizes)), linscale=0.5)
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.minorticks_off()
    axes.set_ylim(bottom=0)
    axes.figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return to_svg(axes)
