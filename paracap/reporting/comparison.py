"""Formatting a comparison: each system's scores, then a paired test of every pair."""

import re
from collections.abc import Iterator, Sequence
from itertools import combinations
from statistics import mean, stdev
from typing import Any, NamedTuple

from paracap.common.files import format_json
from paracap.common.markdown import escape_markdown, format_bullets, format_table
from paracap.common.plain_text import normalize_text
from paracap.data.table_writer import format_csv
from paracap.evaluation.comparison import Comparison, System
from paracap.metrics.bootstrap import SIGNIFICANCE, compute_interval
from paracap.metrics.labels import LABELS, SCORES, add_grounded, format_interval, format_score

RECORD_FIELDS = ("system", "versus", "metric", "value", "low", "high", "p")
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    labels: int
    """The count of leading non-numeric columns."""


def format_comparison(comparison: Comparison, output_format: str = "markdown") -> str:
    notes = list(_iter_notes(comparison))
    if output_format in ("json", "csv"):
        rows = [dict(zip(RECORD_FIELDS, record, strict=True)) for record in _iter_records(comparison)]
        document = {"images": comparison.images, "rows": rows, "notes": notes}
        return (format_json(document) if output_format == "json" else format_csv(rows)).rstrip("\n")
    if output_format == "latex":
        comments = "\n".join(f"% {_escape_latex(note)}" for note in notes)
        return "\n\n".join([*map(_format_latex_table, _iter_tables(comparison)), comments])
    tables = (format_table(header, rows, labels=labels) for header, rows, labels in _iter_tables(comparison))
    return "\n\n".join([*tables, format_bullets(map(escape_markdown, notes))])


def _get_metric_keys(comparison: Comparison) -> list[str]:
    return add_grounded(SCORES, (one.values for system in comparison.systems for one in system.scores))


def _iter_tables(comparison: Comparison) -> Iterator[Table]:
    systems, tested, keys = comparison.systems, comparison.tested, _get_metric_keys(comparison)
    rows = [
        [s.name, str(len(s.scores)), *(_format_cell(s, key, key in tested) for key in keys)] for s in systems
    ]
    yield Table(["System", "Seeds", *(LABELS[key] for key in keys)], rows, 1)
    if pairs := [_format_pair(a, b, tested) for a, b in combinations(systems, 2)]:
        tests = [title for key in tested for title in (f"{LABELS[key]}, A - B", "p")]
        yield Table(["A", "B", f"Verdict on {LABELS[tested[0]]}", *tests], pairs, 3)


def _iter_records(comparison: Comparison) -> Iterator[tuple[Any, ...]]:
    """Yield a record for each score, then one for each difference, with the other system in `versus`."""
    for system in comparison.systems:
        for key in _get_metric_keys(comparison):
            has_interval = key in system.scores[0].measures
            interval = compute_interval(system.get_measure(key)) if has_interval else (None, None)
            values = _get_values(system, key)
            yield system.name, None, key, mean(values) if values else None, *interval, None
    for a, b in combinations(comparison.systems, 2):
        for key in comparison.tested:
            test = a.compare_with(b, key)
            yield a.name, b.name, key, test.difference, *test.interval, test.p_value


def _get_values(system: System, key: str) -> list[float]:
    """Return the value of `key` for each prediction set, or none unless all have one."""
    values: list[Any] = [one.values.get(key) for one in system.scores]
    return [] if None in values else values


def _format_cell(system: System, key: str, is_tested: bool) -> str:
    if not (values := _get_values(system, key)):
        return format_score(None)
    spread = f" ± {format_score(stdev(values))}" if len(values) > 1 else ""
    interval = f" ({format_interval(compute_interval(system.get_measure(key)))})" if is_tested else ""
    return format_score(mean(values)) + spread + interval


def _format_pair(a: System, b: System, tested: Sequence[str]) -> list[str]:
    tests = [a.compare_with(b, key) for key in tested]
    scores_a, scores_b = a.get_signed_scores(tested[0]), b.get_signed_scores(tested[0])
    row = [a.name, b.name, _describe_difference(scores_a, scores_b, tests[0].p_value)]
    for test in tests:
        row += [format_score(test.difference, test.interval), f"{test.p_value:.3f}"]
    return row


def _describe_difference(scores_a: list[float], scores_b: list[float], p_value: float) -> str:
    if p_value >= SIGNIFICANCE:
        return "no clear difference"
    if min(scores_a) <= max(scores_b):
        return "the seeds overlap"
    return "A is better" if min(len(scores_a), len(scores_b)) > 1 else "A is better, on one seed"


def _format_latex_table(table: Table) -> str:
    """Format a LaTeX table for the booktabs package."""
    header, *rows = (" & ".join(map(_escape_latex, row)) + r" \\" for row in (table.header, *table.rows))
    columns = "l" * table.labels + "r" * (len(table.header) - table.labels)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}"])


def _escape_latex(text: str) -> str:
    return re.sub(".", lambda found: LATEX.get(found[0], found[0]), " ".join(normalize_text(text).split()))


def _iter_notes(comparison: Comparison) -> Iterator[str]:
    systems = comparison.systems
    images = f"{comparison.split} images" if comparison.split else "images"
    yield f"Scored on the same {comparison.images:,} {images}."
    yield "In brackets: 95% intervals over images."
    if any(len(system.scores) > 1 for system in systems):
        yield "With several seeds: their mean ± their standard deviation."
    if len(systems) > 1:
        yield "p is from a paired permutation test over images, and is not corrected for the number of pairs."
    systems_by_note: dict[str, dict[str, None]] = {}
    for system in systems:
        for prediction_set, scores in zip(system.prediction_sets, system.scores, strict=True):
            notes = scores.notes
            if result := prediction_set.run and prediction_set.run.scored.result:
                notes = [f"Decoded with {result.decoding.describe()}.", *result.notes.values()]
            for note in notes:
                systems_by_note.setdefault(note, {})[system.name] = None
    for note, names in systems_by_note.items():
        yield note if len(names) == len(systems) else f"For {', '.join(names)}: {note}"
