"""Migrations of stored formats. Each converts in memory, and leaves the stored file unchanged.

The strings here are those that earlier releases wrote. They do not follow later changes of wording.
"""

import re
from collections.abc import Mapping
from typing import Any

from paracap.common.cell_hashes import hash_cell, hash_text, hash_values
from paracap.common.markdown import escape_markdown

# An encoder-decoder checkpoint's LoRA weights, under the names that they have in training.
FORMAT_2_ADAPTER_WEIGHTS = "adapters.safetensors"
_FORMAT_1_RECIPE_DEFAULTS = {"line_breaks": "join", "group_copies": False}
_FORMAT_2_STAMP = re.compile(r"([0-9a-f]{12})-([0-9a-f]{12})-([0-9a-f]{4})")  # Image, text, model name.
_FORMAT_2_NOTE_PREFIXES = {
    "CIDEr-D weighs words": "single_image",
    "On only ": "few_images",
    "Predictions with no words": "empty_predictions",
    "References with no words": "empty_references",
    "The references are not in English": "not_english",
    "METEOR was not computed": "meteor_unavailable",
    "CHAIR knows only": "unknown_object_names",
    "CHAIR covers": "partial_object_labels",
    "CHAIR was not computed": "partial_object_labels",
    "The model ignores the image": "image_ignored",
    "This is not an official split": "unofficial_split",
    "These images are not an official split": "unofficial_split",
    "Images that could not be read": "unreadable_images",
    "Images that the model was trained on": "training_images_excluded",
    "The model was trained on some": "training_images_scored",
    "We cannot know which photos": "unknown_pretraining_data",
    "This run beats": "baseline_not_beaten",
    "The model's decoding settings were changed": "decoding_changed",
}
_FORMAT_2_SECTIONS = {
    ".html": {"scores": r"<h2>Scores</h2>.*?(?=\n<h2>)"},
    ".md": {
        "compatibility": r"^paracap gives the same text[^\n]*|^Its text also depends on .*?\n```+$",
        "decoding": r"(^The model's decoding settings were [^\n]*\n\n)?^They were measured with [^\n]*",
    },
}


def migrate_recipe(values: dict[str, Any], format_version: int | None) -> dict[str, Any]:
    """Add the keys that did not exist in `format_version`, with the values that match its behavior."""
    return _FORMAT_1_RECIPE_DEFAULTS | values if format_version == 1 else values


def migrate_results(stored: dict[str, Any]) -> None:
    """Convert the contents of results.json to format 3, in place."""
    format_version, own_result = stored.get("format_version", 1), stored[stored["scored_split"]]
    if format_version < 2:  # A built-in dataset is public. One with a Hub id may be private.
        dataset = stored["data"]["dataset"]
        own_result.setdefault("public_dataset", None if "/" in (dataset or "") else dataset)
    if format_version < 3:
        for result in (own_result, *stored.get("also", {}).values()):
            result["notes"] = {_find_note_code(text, i): text for i, text in enumerate(result["notes"])}
        stored["format_version"] = 3


def _find_note_code(message: str, index: int) -> str:
    codes = (code for prefix, code in _FORMAT_2_NOTE_PREFIXES.items() if message.startswith(prefix))
    return next(codes, f"other_{index}")


def migrate_page(text: str, suffix: str) -> str:
    """Add the section markers that cards and reports lack before format 3. They get no checksum."""
    if "<!-- paracap:" in text:
        return text
    for name, pattern in _FORMAT_2_SECTIONS[suffix].items():
        marked = rf"<!-- paracap:{name} -->\g<0><!-- /paracap:{name} -->"
        text = re.sub(pattern, marked, text, count=1, flags=re.DOTALL | re.MULTILINE)
    return text


def is_format_1_card(text: str, format_version: int, recipe_name: str, data_name: str) -> bool:
    """Return whether a run's card is still of format 1, which does not mark its private part."""
    return format_version == 1 and f"\n# {escape_markdown(f'{recipe_name} on {data_name}')}\n" in text


def migrate_stamp(row: Mapping[str, Any], columns: Mapping[str, str]) -> dict[str, str]:
    """Return the `Stamp` fields of a caption file's `row` without a v2 stamp. `columns` names its columns."""
    stamp, caption, error, model = (
        str(row.get(columns[role]) or "") for role in ("stamp", "caption", "error", "model")
    )
    if not (match := _FORMAT_2_STAMP.fullmatch(stamp)):  # Release 0.2.0 wrote errors without a stamp.
        return {"cells": hash_cell(columns["error"], error)} if error.startswith("Cannot read ") else {}
    is_unedited = match[2] == hash_text(f"{caption}\0{error}")
    written = {"id": True, "split": True, "prompt": True, "error": is_unedited}
    written["model"] = hash_text(model).startswith(match[3])
    cells = {hash_cell(name, row.get(name)) for name, is_written in written.items() if is_written}
    return {
        "image": match[1],
        "caption": hash_values(caption) if is_unedited and caption else "",
        "request": hash_values(model, row.get("prompt")),
        "cells": ".".join(sorted(cells - {""})),
    }
