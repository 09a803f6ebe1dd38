"""The model card, rendered from a finished run's files."""

import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard

from paracap import runs
from paracap.common.files import write_text
from paracap.common.markdown import escape_markdown, format_code_block, format_table
from paracap.common.migrations import is_format_1_card
from paracap.config.decoding import Decoding
from paracap.config.recipe import MetadataSettings, Recipe
from paracap.evaluation.baselines import describe_unbeaten_baselines
from paracap.metrics.labels import LABELS, format_score
from paracap.metrics.notes import NoteCode
from paracap.metrics.scoring import FEW_IMAGES
from paracap.reporting.hub.metadata import (
    create_card_data,
    get_data_name,
    get_title,
    is_public,
    iter_licenses,
)
from paracap.reporting.hub.redaction import dump_yaml, redact_data_names, redact_paths
from paracap.reporting.hub.sections import mark_section, replace_sections
from paracap.reporting.hub.usage import render_compatibility, render_usage
from paracap.runs.record import DECODING_CHANGED_MESSAGE, Run, Scored, build_baseline_rows

logger = logging.getLogger(__name__)

TEMPLATE = Path(__file__).with_name("templates") / "card.md.jinja"
# Stored cards contain these markers, so they cannot change.
PRIVATE_START = "<!-- Private. From here to the end mark, nothing is pushed without `hub_reveal_data`. -->"
PRIVATE_END = "<!-- End of what is private. -->"
PRIVATE_PART = re.compile(f"{re.escape(PRIVATE_START)}.*?(?:{re.escape(PRIVATE_END)}\\s*|\\Z)", re.DOTALL)
MAX_CURVE_ROWS = 12
MIN_VALIDATION_COUNT = 5  # With fewer, the table also shows steps that have only a training loss.
CURVE_COLUMNS = {
    "epoch": ("Epoch", ".2f"),
    "loss": ("Training loss", ".3f"),
    "reward": ("Reward", ".1f"),
    "eval_loss": ("Validation loss", ".3f"),
    "eval_bleu4": ("Validation BLEU-4", ".1f"),
    "eval_cider": ("Validation CIDEr-D", ".1f"),
}


def write_card(run_directory: Path) -> None:
    """Write the run's model/README.md, unless it exists: it may have been edited."""
    if not (target := run_directory / runs.MODEL / runs.CARD).exists():
        write_text(target, render_card(Run.read(run_directory)))


def update_card(model_directory: Path) -> None:
    """Render the sections that depend on the model's decoding settings again, after these changed."""
    if (path := model_directory / runs.CARD).exists():
        run = Run.from_model_directory(model_directory)
        compatibility = render_compatibility(model_directory)
        replace_sections(path, {"compatibility": compatibility, "decoding": _render_decoding(run)})


def read_public_card(run: Run, *, reveal: bool) -> str:
    """Return the run's card for a push. Its private part is removed, unless `reveal` is true."""
    text = (run.directory / runs.MODEL / runs.CARD).read_text(encoding="utf-8-sig")
    if reveal:
        return re.sub(f"({re.escape(PRIVATE_START)}|{re.escape(PRIVATE_END)})\\s*", "", text)
    names = run.recipe.name, run.results.data.name
    if not is_public(run) and is_format_1_card(text, run.environment.format_version, *names):
        logger.warning("The run's card names its data throughout, so a new one is pushed, with its licence.")
        header = yaml.safe_load(text.split("---\n")[1]) if text.startswith("---\n") else {}
        license_keys = {key: value for key, value in header.items() if key.startswith("license")}
        text = render_card(run).replace("---\n", f"---\n{dump_yaml(license_keys) if license_keys else ''}", 1)
    return PRIVATE_PART.sub("", text)


def render_card(run: Run) -> str:
    results, own = run.results, run.results.own
    decoding = {"num_beams": 1, "do_sample": False} | own.decoding.get_non_default_values(Decoding)
    changed = run.recipe.get_non_default_values(Recipe)
    # A recipe's description and expected scores are about its default data, which may not be this run's.
    recipe = {key: value for key, value in changed.items() if key not in MetadataSettings.model_fields}
    card = ModelCard.from_template(
        create_card_data(run),
        template_path=str(TEMPLATE),
        run=run,
        own=own,
        model_name=get_title(run),
        data_name=escape_markdown(get_data_name(results.scored[0])),
        named_results=[(escape_markdown(f"{get_data_name(s)} {s.split}"), s) for s in results.scored],
        usage=render_usage(run.directory / runs.MODEL),
        score_table=_format_score_table(results.scored),
        baseline_table=format_table(*build_baseline_rows(results)) if results.baselines else None,
        decoding_section=mark_section("decoding", _render_decoding(run)),
        decoding_yaml=format_code_block(dump_yaml(decoding), "yaml"),
        curve_table=format_curve_table(run.history, results.training.best_step),
        recipe_yaml=format_code_block(
            dump_yaml(redact_paths(recipe if is_public(run) else redact_data_names(recipe))), "yaml"
        ),
        unbeaten_baselines=describe_unbeaten_baselines(
            own.scores, results.baselines, run.recipe.metric_for_best_model
        ),
        licenses=iter_licenses(run),
        iter_caveats=_iter_caveats,
        escape_markdown=escape_markdown,
        PRIVATE_START=PRIVATE_START,
        PRIVATE_END=PRIVATE_END,
    )
    return f"{card}\n"


def _render_decoding(run: Run | None) -> str:
    note = run.results.own.notes.get(NoteCode.DECODING_CHANGED, "") if run else DECODING_CHANGED_MESSAGE
    return f"{note}\n\nThey were measured with these decoding settings:"


def _format_score_table(results: list[Scored]) -> str:
    keys = [key for key in LABELS if any(scored.result.scores.get(key) is not None for scored in results)]
    header, rows = ["Metric"], [[LABELS[key]] for key in keys]
    for scored in results:
        result = scored.result
        caveat = "" if result.official_split else " (not an official split)"
        header.append(f"{get_data_name(scored)} {scored.split}, {result.images:,} images{caveat}")
        for key, row in zip(keys, rows, strict=True):
            value, interval = result.scores.get(key), result.intervals.get(key)
            row.append(format_score(value, interval, digits=2, missing="not computed"))
    return format_table(header, rows)


def _iter_caveats(scored: Scored) -> Iterator[str]:
    """Yield the caveats of a result. The messages of its notes are not used, because they name files."""
    result = scored.result
    if result.is_image_ignored:
        yield "**the model ignores the image.**"
    if not result.official_split:
        yield "this is not an official split, so the scores do not compare with published ones."
    if result.images < FEW_IMAGES:
        yield "with so few images the scores are rough, and the intervals too narrow."
    if NoteCode.NOT_ENGLISH in result.notes:
        yield "the texts are not in English, so the metrics that are for English only are withheld."
    if scored.split == "validation":
        yield "these images are not a held-out test set, and may have chosen the checkpoint."
    if seen := max((result.seen_in_training or {}).values(), default=0):
        yield f"the model was trained on at least {seen:,} of the images, which inflates its scores."
    if excluded_count := len(result.excluded_as_seen):
        yield f"training images and their copies are not scored ({excluded_count:,})."
    if NoteCode.UNKNOWN_PRETRAINING_DATA in result.notes:
        yield "we cannot know whether its starting model has seen these images."
    if result.unreadable:
        yield f"images that could not be read are left out ({len(result.unreadable):,})."
    if result.shuffled_loss is not None:
        yield (
            f"the loss is {result.loss:.3f} with the true images and {result.shuffled_loss:.3f} with "
            "them shuffled. The smaller the gap, the less the text depends on the image."
        )


def format_curve_table(history: list[dict[str, Any]], best_step: int) -> str:
    """`history` is Trainer's log, and `best_step` the step whose weights became the model."""
    metrics_by_step: dict[int, dict[str, Any]] = {}
    for entry in history:
        metrics_by_step.setdefault(entry["step"], {}).update(entry)
    validated = [step for step in metrics_by_step if "eval_loss" in metrics_by_step[step]]
    steps = {
        best_step,
        *_subsample(validated),
        *_subsample(list(metrics_by_step) if len(validated) < MIN_VALIDATION_COUNT else []),
    }
    columns = {key: column for key, column in CURVE_COLUMNS.items() if any(key in entry for entry in history)}

    def format_row(step: int) -> list[str]:
        metrics = metrics_by_step.get(step, {})
        cells = [format(metrics[key], spec) if key in metrics else "" for key, (_, spec) in columns.items()]
        return [f"{step:,} (kept)" if step == best_step else f"{step:,}", *cells]

    return format_table(["Step", *(label for label, _ in columns.values())], map(format_row, sorted(steps)))


def _subsample(steps: list[int]) -> list[int]:
    """Return the first step, the last, and evenly spaced steps between them."""
    return steps[:: math.ceil(len(steps) / MAX_CURVE_ROWS) or 1] + steps[-1:]
