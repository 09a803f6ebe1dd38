"""Line and scatter plots as SVG, for a page or a standalone file."""

import io
import math
from collections.abc import Mapping, Sequence
from html import escape

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#8a6d00", "#555555")  # Colour-blind safe.
MAX_MARKERS = 40  # A line with more points has no markers.
DECIMALS = 3  # Smaller differences are rounding errors, which would fill the axis.


def create_axes(x_label: str, y_label: str, size: tuple[float, float] = (4.6, 2.9)) -> Axes:
    axes = Figure(size, layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.ticklabel_format(style="plain", useOffset=False)
    axes.grid(color="#e6e6e6")
    axes.spines[:].set_visible(False)
    return axes


def to_svg(axes: Axes) -> str:
    """Render `axes` as deterministic SVG, with text as text elements."""
    if axes.dataLim.y0 == axes.dataLim.y1 == 0:
        axes.set_ylim(-0.05, 1)
    empty_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "paracap"}):
        axes.figure.savefig(file := io.StringIO(), format="svg", metadata=empty_metadata)  # type: ignore[union-attr]
    label = escape(f"{axes.get_ylabel()} against {axes.get_xlabel()}")
    return f'<svg role="img" aria-label="{label}"{file.getvalue().partition("<svg")[2]}'


def plot_lines(series: Mapping[str, Sequence[tuple[float, float]]], *, x_label: str, y_label: str) -> str:
    """Return a line plot as SVG. Non-finite points and empty series are omitted."""
    axes = create_axes(x_label, y_label)
    for index, name in enumerate(filter(series.get, series)):
        points = [(x, round(y, DECIMALS)) for x, y in series[name] if math.isfinite(y)]
        axes.plot(
            *zip(*points, strict=True) if points else ([], []),
            label=name,
            color=COLORS[index % len(COLORS)],
            linestyle="--" if index else "-",  # Dashes keep an overlapped line visible.
            marker="." if len(points) <= MAX_MARKERS else "",
        )
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return to_svg(axes)
