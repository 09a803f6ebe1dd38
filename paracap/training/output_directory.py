"""Locking an output directory, and checking that a run in it matches the recipe."""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from filelock import FileLock, Timeout

from paracap import runs
from paracap.common import distributed
from paracap.common.errors import UserError
from paracap.common.files import PARTIAL, remove, stage_path, write_json, write_text
from paracap.config.data import SourceSettings
from paracap.config.loading import load_recipe
from paracap.config.recipe import Recipe
from paracap.config.training import PublishingSettings, TrackerSettings
from paracap.data.unreadable import get_max_unreadable
from paracap.training import checkpoints, environment, extension
from paracap.training.continuation import MUTABLE_KEYS, has_saved_work
from paracap.training.plan import Plan

# Data and checkpoints may move, so they are compared by content instead of by these names.
_PATH_KEYS = {"data", "image_dir", "objects", "also_evaluate", "encoder", "decoder", "start_from"}
_UNCOMPARED_KEYS = {*_PATH_KEYS, *SourceSettings.model_fields, *MUTABLE_KEYS, "grounded"} - {"prompt"}


@contextmanager
def lock_output_directory(plan: Plan, *, may_extend: bool = False) -> Iterator[None]:
    """With `may_extend`, a finished run that is now asked for more epochs is reopened."""
    with ExitStack() as locks:
        distributed.run_on_main(lambda: _acquire_directory(plan, locks, may_extend))
        yield


def _acquire_directory(plan: Plan, locks: ExitStack, may_extend: bool) -> None:
    directory = plan.output_directory
    if directory.is_dir() and not runs.is_run(directory) and any(directory.glob("[!.]*")):
        raise UserError(
            f"{directory} holds other files, and is not a run directory. Choose another --output_dir."
        )
    directory.mkdir(parents=True, exist_ok=True)
    try:
        locks.enter_context(FileLock(directory / ".lock", blocking=False))
    except Timeout:
        raise UserError(
            f"Another run is writing to {directory}. Wait for it, or choose another --output_dir."
        ) from None
    for path in [*directory.glob(f"{PARTIAL}*"), *directory.glob(f"*/{PARTIAL}*")]:
        remove(path)

    new_environment, digests = environment.describe_environment(plan), environment.compute_image_digests(plan)
    if not has_saved_work(directory):  # Any earlier attempt saved nothing.
        write_json(directory / runs.ENVIRONMENT, new_environment)
        write_text(directory / runs.RECIPE, serialize_recipe(plan.recipe))
        with stage_path(directory / runs.IMAGES) as partial:
            digests.tofile(partial)
        return
    old_environment = runs.read_json(directory / runs.ENVIRONMENT)
    recorded = load_recipe(str(directory / runs.RECIPE))
    data_changes = list(_list_data_changes(plan, old_environment, digests))
    extended = may_extend and extension.is_extension(plan, recorded)
    length = {key: getattr(plan.recipe, key) for key in extension.LENGTH_KEYS if extended}
    expected = recorded.model_copy(update=length)
    setting_changes = _list_setting_changes(expected, old_environment, plan.recipe, new_environment)
    if changes := [*setting_changes, *data_changes]:
        summary = "\n  ".join([f"{directory} holds a different run:", *changes])
        commands = _list_next_commands(plan, recorded, data_changed=bool(data_changes))
        raise UserError("\n".join([summary, *commands]))
    if extended:
        extension.resume_finished_run(plan, recorded)
        old_environment.setdefault("first_recipe", (directory / runs.RECIPE).read_text(encoding="utf-8"))
        write_json(directory / runs.ENVIRONMENT, old_environment)
        write_text(directory / runs.RECIPE, serialize_recipe(expected))
    if not (directory / runs.RESULTS).exists():
        _record_environment_changes(plan, old_environment, new_environment)


def serialize_recipe(recipe: Recipe) -> str:
    """Return YAML with every key, defaults too, so that the file means the same to later releases."""
    excluded_keys = {"output_dir", "dry_run", *TrackerSettings.model_fields, *PublishingSettings.model_fields}
    return yaml.safe_dump(recipe.model_dump(exclude=excluded_keys), sort_keys=False, allow_unicode=True)


def _list_setting_changes(
    old: Recipe, old_environment: dict[str, Any], new: Recipe, new_environment: dict[str, Any]
) -> Iterator[str]:
    old_values = old.model_dump(exclude=_UNCOMPARED_KEYS) | old_environment["models"]
    new_values = new.model_dump(exclude=_UNCOMPARED_KEYS) | new_environment["models"]
    for key in old_values | new_values:
        if old_values.get(key) != new_values.get(key):
            yield f"{key} was {old_values.get(key)}, and is now {new_values.get(key)}"
    if old_environment.get("objects_fingerprint") != new_environment["objects_fingerprint"]:
        yield "objects names other labels, which the reward 'objects' trains on"
    if old_environment["also_evaluate_fingerprints"] != new_environment["also_evaluate_fingerprints"]:
        yield "also_evaluate names other data"


def _list_data_changes(plan: Plan, old_environment: dict[str, Any], digests: np.ndarray) -> Iterator[str]:
    """While a run is unfinished, as many images may be replaced as may be unreadable."""
    directory, recipe = plan.output_directory, plan.recipe
    if old_environment["data_fingerprint"] != plan.corpus.fingerprint:
        yield f"data: the images, texts or splits of {recipe.data} are not the ones it began with"
    elif old_environment.get("prompts_fingerprint", "") != plan.corpus.prompts_fingerprint:
        yield f"data: the prompt, or the cells of {recipe.data} that fill it, are not the ones it began with"
    elif (directory / runs.IMAGES).exists():
        old, finished = np.fromfile(directory / runs.IMAGES, "<u4"), (directory / runs.RESULTS).exists()
        replaced = ((old != digests) & (old > 0) & (digests > 0)).sum() if len(old) == len(digests) else 0
        if replaced > (0 if finished else get_max_unreadable(len(old), recipe.max_unreadable_share)):
            yield f"data: {replaced:,} image files of {recipe.data} have been replaced since it began"


def _list_next_commands(plan: Plan, recorded: Recipe, *, data_changed: bool) -> Iterator[str]:
    directory, recipe = plan.output_directory, plan.recipe
    unused_path = next(path for n in count(2) if not (path := Path(f"{directory.absolute()}-{n}")).exists())
    yield f"To restart training, add: {shlex.join(['--output_dir', str(unused_path)])}"
    last_checkpoint = checkpoints.find_last_checkpoint(directory)
    model = last_checkpoint if last_checkpoint and not (directory / runs.MODEL).exists() else directory
    options = ["--output_dir", str(unused_path), "--start_from", str(model)]
    yield f"To train its model further, add: {shlex.join(options)}"
    if not data_changed:
        moved = ["--data", recipe.data] if recipe.data != recorded.data else []
        command = ["paracap", "train", str(directory / runs.RECIPE), "--output_dir", str(directory), *moved]
        yield f"To resume it with its recorded settings: {shlex.join(command)}"


def _record_environment_changes(
    plan: Plan, old_environment: dict[str, Any], new_environment: dict[str, Any]
) -> None:
    changed = {key: new for key, new in new_environment.items() if old_environment.get(key, new) != new}
    if changed and changed not in (resumed := old_environment.setdefault("resumed_with", [])):
        resumed.append(changed)
        write_json(plan.output_directory / runs.ENVIRONMENT, old_environment)
