"""A decoding sweep as a table, and as a plot of score against repetition."""

from itertools import cycle
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib import colormaps

from paracap.common.markdown import format_table
from paracap.config.decoding import Decoding
from paracap.config.sweep import PENALTIES
from paracap.evaluation.sweep import Trial
from paracap.metrics.labels import LABELS, format_score
from paracap.reporting.plots import COLORS, DECIMALS, create_axes, to_svg

MARKERS = "os^Dvp<>hX"
COLUMNS = {key: LABELS[key] for key in ("bleu1", "bleu4", "rouge_l", "cider")}
COLUMNS |= {"repeated_trigrams": "Repeats %", "mean_length": "Words", "cut_off": "Cut off %"}


def format_sweep_table(trials: list[Trial], chosen: Trial | None) -> str:
    rows = []
    for trial in sorted(trials, key=lambda trial: trial.decoding.num_beams):
        roles = [role for role, one in (("present", trials[0]), ("chosen", chosen)) if one is trial]
        scores = [format_score(trial.scores[key]) for key in COLUMNS]
        setting = [_format_strategy(trial.decoding), _format_penalties(trial.decoding)]
        rows.append([*setting, ", ".join(roles), *scores, format_score(trial.seconds)])
    return format_table(["Beams", "Penalty", "", *COLUMNS.values(), "Seconds"], rows, labels=3)


def plot_sweep(trials: list[Trial], chosen: Trial | None, metric: str) -> str:
    """Plot a hollow marker for each trial: its colour shows the penalty, and its shape `num_beams`."""
    penalties = list(dict.fromkeys(_format_penalties(trial.decoding) for trial in trials))
    strategies = list(dict.fromkeys(_format_strategy(trial.decoding) for trial in trials))
    palette = (
        COLORS if len(penalties) <= len(COLORS) else colormaps["turbo"](np.linspace(0, 1, len(penalties)))
    )
    colors, shapes = dict(zip(penalties, palette, strict=False)), dict(zip(strategies, cycle(MARKERS)))
    height = max(3.6, 0.25 * (len(colors) + len(shapes) + 2))
    axes = create_axes(LABELS["repeated_trigrams"], LABELS[metric], (8, height))
    hollow: dict[str, Any] = {"linestyle": "", "fillstyle": "none", "markeredgewidth": 1.5}
    for trial in sorted(trials, key=lambda trial: trial is chosen):
        point = trial.scores["repeated_trigrams"], round(trial.scores[metric], DECIMALS)
        penalty, shape = _format_penalties(trial.decoding), shapes[_format_strategy(trial.decoding)]
        size = 7 + 8 * penalties.index(penalty) / len(penalties)
        element_id = f"trial-{len(axes.lines)}"
        axes.plot(*point, marker=shape, color=colors[penalty], markersize=size, gid=element_id, **hollow)
        if trial is chosen:
            name = f"chosen: beams {_format_strategy(trial.decoding)}, penalty {penalty}"
            axes.plot(*point, "*", color="black", markersize=9, gid="chosen", label=fill(name, 34))
    for penalty, color in colors.items():
        axes.plot([], [], linewidth=4, color=color, label=fill(penalty, 34))
    for strategy, shape in shapes.items():
        axes.plot([], [], marker=shape, color="#333333", label=f"beams {strategy}", **hollow)
    axes.margins(0.08)
    axes.figure.legend(loc="outside right upper", frameon=False)
    return to_svg(axes)


def _format_strategy(decoding: Decoding) -> str:
    return "sampled" if decoding.do_sample else str(decoding.num_beams)


def _format_penalties(decoding: Decoding) -> str:
    changed = decoding.get_non_default_values(Decoding)
    penalties = [f"{name} {changed[key]:g}" for key, name in PENALTIES.items() if key in changed]
    return ", ".join(penalties) or "none"
