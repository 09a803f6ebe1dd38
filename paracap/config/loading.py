"""Loading a recipe's YAML file and resolving its `extends` chain."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from paracap.common.errors import UserError, format_suggestion
from paracap.common.locations import get_bundled_path
from paracap.common.migrations import migrate_recipe
from paracap.config.model import ArchitectureSettings
from paracap.config.recipe import MetadataSettings, Recipe
from paracap.config.syntax import parse_yaml
from paracap.config.trainer_arguments import translate_trainer_arguments
from paracap.config.training import PublishingSettings


def list_built_in_recipes() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in get_bundled_path("recipes").glob("*.yaml")))


def load_recipe(name: str, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Load the built-in recipe or the file `name`, and apply `overrides`."""
    path = _find_recipe_file(name)
    overrides = translate_trainer_arguments(overrides or {})
    chosen = set(overrides)
    values = {"name": path.stem, **_read_values(path, (), chosen)}
    if overrides.get("data", values.get("data")) != values.get("data") and not _read_run_format(path):
        values.pop("description", None)  # It names the recipe's own data.
    if values.get("expected"):
        values.setdefault("expected_on", values.get("data"))
    try:
        recipe = _parse_recipe(_merge_values(values, overrides))
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    if "gradient_accumulation_steps" in chosen:
        chosen.add("global_batch_size")
    recipe._inherited = frozenset(Recipe.model_fields.keys() - chosen)
    return recipe


def _parse_recipe(values: dict[str, Any]) -> Recipe:
    """As in transformers, `gradient_accumulation_steps` makes the batch size depend on the process count."""
    steps = values.pop("gradient_accumulation_steps", None)
    recipe = Recipe.parse(values)
    if steps is None:
        return recipe
    if type(steps) is not int or steps < 1 or "global_batch_size" in values:
        raise UserError(
            "'gradient_accumulation_steps' must be a positive integer, without 'global_batch_size'."
        )
    batch_size = steps * recipe.per_device_train_batch_size * int(os.environ.get("WORLD_SIZE", "1"))
    return Recipe.parse(values | {"global_batch_size": batch_size})


def _read_run_format(path: Path) -> int | None:
    """Return the run's `format_version` if `path` is its recorded recipe, otherwise None."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if path.name == "recipe.yaml":
            return json.loads(path.with_name("environment.json").read_bytes())["format_version"]
    return None


def _find_recipe_file(name: str, extended_by: Path | None = None) -> Path:
    """Resolve `name` as a path, relative to `extended_by` if given, and then as a built-in recipe."""
    path, built_in = Path(name).expanduser(), list_built_in_recipes()
    candidates = [path]
    if extended_by:
        sibling = extended_by.parent / f"{path}.yaml"
        candidates = [extended_by.parent / path, *([sibling] if sibling != extended_by else [])]
    for candidate in (*candidates, built_in.get(name)):
        if candidate and candidate.is_file():
            return candidate.resolve()
    raise UserError(f"No recipe or file '{name}'.{format_suggestion(name, built_in)} See `paracap recipes`.")


def _read_values(path: Path, children: tuple[Path, ...], chosen: set[str]) -> dict[str, Any]:
    """Return the merged values of `path` and its parents. Add the keys set by user files to `chosen`."""
    if path in children:
        raise UserError(f"{path} extends itself.")
    values = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict):
        raise UserError(f"{path} is not a recipe: it should hold lines of `key: value`.")
    if publishing_keys := set(values) & set(PublishingSettings.model_fields):
        raise UserError(
            f"{path}: a recipe cannot publish. Give --{min(publishing_keys)} on the command line."
        )
    try:
        values = translate_trainer_arguments(migrate_recipe(values, _read_run_format(path)))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    if path.parent != get_bundled_path("recipes"):
        chosen.update(values)
    if (parent := values.pop("extends", None)) is None:
        return values
    inherited = _read_values(_find_recipe_file(str(parent), path), (*children, path), chosen)
    base = {key: value for key, value in inherited.items() if key not in MetadataSettings.model_fields}
    return _merge_values(base, values)


def _merge_values(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `changes` to `base`, and drop the keys of `base` that depend on a replaced value."""
    parts = [part for part in ("encoder", "decoder") if changes.get(part, base.get(part)) != base.get(part)]
    stale = {f"{part}_config" for part in parts}
    if changes.get("start_from"):
        stale |= set(ArchitectureSettings.model_fields)
    if changes.keys() & {"num_train_epochs", "max_steps"}:
        stale.add("min_steps")
    if changes.keys() & (batch_keys := {"global_batch_size", "gradient_accumulation_steps"}):
        stale |= batch_keys
    if "rewards" in changes:
        stale.add("rewards")
    if changes.get("objective") == "cross-entropy":
        stale |= {"rewards", "kl_coef"}
    if changes.get("prompt"):
        stale.add("style")
    merged = {key: value for key, value in base.items() if key not in stale}
    for key, value in changes.items():
        both_mappings = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = {**merged[key], **value} if both_mappings else value
    return merged
