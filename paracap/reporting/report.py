"""report.html: a finished run as a self-contained page."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import batched
from pathlib import Path
from typing import Any

from paracap import runs
from paracap.common.files import write_text
from paracap.config.evaluation import GroundingSettings
from paracap.evaluation.outputs import Assessor
from paracap.metrics.labels import LABELS, SCORES, add_grounded
from paracap.metrics.tokenizer import tokenize
from paracap.reporting import gallery
from paracap.reporting.hub.sections import mark_section, replace_sections
from paracap.reporting.pages import render_page
from paracap.reporting.plots import plot_lines
from paracap.reporting.published import get_published_results
from paracap.runs.record import BASELINES, Run
from paracap.training.plan import Plan

MAX_POINTS = 400
LENGTH_BINS = 30


def write_report(plan: Plan) -> Path:
    """Write report.html. Call it on one rank, after results.json is written."""
    directory, split = plan.output_directory, plan.scorings[0].records
    run = Run.read(directory)
    assessor = Assessor(GroundingSettings(objects=plan.recipe.objects), plan.corpus.instance_files)
    outputs = gallery.score_outputs(split, run.captions, assessor)
    chosen = gallery.select_outputs(outputs)
    page = render_page(
        "report",
        GROUNDED=add_grounded((), [run.results.own.scores]),
        recipe=plan.recipe,
        results=run.results,
        result=run.results.own,
        environment=run.environment,
        scores=mark_section("scores", _render_scores(run)),
        curves=list(_plot_curves(run.history)),
        lengths=_plot_lengths(outputs),
        gallery=chosen,
        photos=gallery.create_thumbnails(split, {output.id for group in chosen.values() for output in group}),
    )
    write_text(directory / runs.REPORT, page)
    return directory / runs.REPORT


def update_report(run: Run) -> None:
    """Render the report's scores again. The rest of the page is kept, because it needs the run's images."""
    if (report := run.directory / runs.REPORT).exists():
        replace_sections(report, {"scores": _render_scores(run)})


def _render_scores(run: Run) -> str:
    scorings = []
    for index, scored in enumerate(run.results.scored):
        result = scored.result
        dataset = (result.dataset or result.public_dataset) if index else run.results.data.dataset
        others = get_published_results(dataset) if result.official_split else []
        scorings.append(scored._asdict() | {"others": others})
    return render_page("scores", SCORES=SCORES, BASELINES=BASELINES, results=run.results, scorings=scorings)


def _plot_curves(log: list[dict[str, Any]]) -> Iterator[str]:
    charts = {
        "Loss": {"loss": "Training", "eval_loss": "Validation"},
        LABELS["cider"]: {"eval_cider": "Validation"},
        "Reward of sampled texts": {"reward": "Weighted sum"}
        | {key: key.removeprefix("rewards/") for entry in log for key in entry if key.startswith("rewards/")},
        "Validation score": {f"eval_{key}": LABELS[key] for key in ("bleu1", "bleu4", "rouge_l")},
    }
    for title, names in charts.items():
        series = {name: _downsample_curve(log, key) for key, name in names.items()}
        if any(series.values()):
            yield plot_lines(series, x_label="Step", y_label=title)


def _downsample_curve(log: list[dict[str, Any]], key: str) -> list[tuple[float, float]]:
    """Return at most `MAX_POINTS` pairs of a step and a value of `key`, by averaging consecutive entries."""
    points = [(entry["step"], entry[key]) for entry in log if key in entry]
    groups = batched(points, len(points) // MAX_POINTS + 1, strict=False)
    return [(group[-1][0], sum(value for _, value in group) / len(group)) for group in groups]


def _plot_lengths(outputs: list[gallery.GalleryItem]) -> str:
    lengths = {
        "Outputs": _count_words(output.caption for output in outputs),
        "References": _count_words(text for output in outputs for text in output.references),
    }
    longest = max(map(max, lengths.values()))
    width = longest // LENGTH_BINS + 1
    series = {}
    for name, counts in lengths.items():
        bins = Counter(count // width for count in counts)
        shares = [((n + 0.5) * width - 0.5, 100 * bins[n] / len(counts)) for n in range(longest // width + 2)]
        series[name] = shares
    x_label = "Words" if width == 1 else f"Words, in bins of {width}"
    return plot_lines(series, x_label=x_label, y_label="Texts (%)")


def _count_words(texts: Iterable[str]) -> list[int]:
    return [len(tokenize(text).split()) for text in texts]
