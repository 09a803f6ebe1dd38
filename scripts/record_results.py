"""`make results`: copy finished runs' small files to results/, and remake the manual's tables."""

import re
import shutil
from argparse import ArgumentParser
from pathlib import Path

import yaml

from paracap import runs
from paracap.cli.shell import parse_arguments, report_to_terminal
from paracap.common.errors import UserError
from paracap.common.files import write_text
from paracap.common.locations import get_bundled_path
from paracap.common.markdown import format_table
from paracap.reporting.hub.redaction import dump_yaml, read_public_recipe
from paracap.reporting.results import (
    PARAGRAPH_SCORES,
    format_headline_table,
    format_published_table,
    format_results_tables,
    read_recorded_runs,
)
from paracap.runs.record import Run, SplitResult

PAGES = ("README.md", "docs/results.md")
MADE = re.compile(r"(<!-- Made by `make results`: (\w+) -->\n).*?(?=<!-- End -->)", re.DOTALL)
BOLD_RATIO = re.compile(r"^\| (.+?) \| (.+?) \|.* \*\*([\d.]+x)\*\* ", re.MULTILINE)


def is_comparable(result: SplitResult) -> bool:
    """Return whether `result` covers an official split, or a partial copy's whole part of one."""
    return result.official_split or bool(result.whole_split and result.dataset)


def read_test_run(directory: Path) -> Run:
    """The run with a result that `evaluate --record` added, as after a sweep, or else with its own."""
    own = Run.read(directory)
    for run in (own.select_result(own.results.data.fingerprint, "test"), own):
        if run and run.scored.split == "test" and is_comparable(run.scored.result):
            return run
    raise UserError(
        f"{directory} was not scored on a whole official test split, so its scores compare with none. "
        "If it was scored on validation alone, run `paracap evaluate --record` on it."
    )


def record(directory: Path, results: Path) -> None:
    run = read_test_run(directory)
    target, test = results / f"{run.results.recipe}-{run.results.data.name}", run.scored.result
    kept, recipe = run.results, yaml.safe_load(read_public_recipe(directory))
    if run.result_index:  # It is kept as the run that would have given this result by itself.
        only_test = {"scored_split": "test", "own": test, "also": {}, "baselines": {}, "expected": {}}
        kept = kept.model_copy(update=only_test)
        recipe |= test.decoding.model_dump() | {"max_predict_samples": None}
    kept.write(target)
    write_text(target / runs.RECIPE, dump_yaml(recipe))
    shutil.copyfile(directory / runs.ENVIRONMENT, target / runs.ENVIRONMENT)
    predictions = runs.get_predictions_file(run.scored.name if run.result_index else "test")
    shutil.copyfile(directory / predictions, target / runs.get_predictions_file("test"))


def with_tables(page: str) -> str:
    """The headline speeds are those in bold in docs/performance.md."""
    kept = read_recorded_runs(get_bundled_path("results"))
    speeds = BOLD_RATIO.findall(get_bundled_path("docs/performance.md").read_text(encoding="utf-8"))
    tables = {
        "paragraphs": format_results_tables(kept, "stanford-half", PARAGRAPH_SCORES),
        "captions": format_results_tables(kept, "flickr8k"),
        "published": format_published_table(["flickr8k", "stanford-paragraphs", "coco"]),
        "headline": format_headline_table(kept, "flickr8k", best=3),
        "speed": format_table(["Work", "Against", "Times as fast"], speeds, labels=2),
    }
    return MADE.sub(lambda found: f"{found[1]}\n{tables[found[2]]}\n\n", page)


def main() -> None:
    parser = ArgumentParser(prog="make results", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="run directories")
    with report_to_terminal():
        for run in parse_arguments(parser, None).runs:
            record(run, get_bundled_path("results"))
        for page in map(get_bundled_path, PAGES):
            write_text(page, with_tables(page.read_text(encoding="utf-8")))


if __name__ == "__main__":
    main()
