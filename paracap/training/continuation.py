"""A resumed run keeps its recorded settings, even if paracap's recipes or defaults have changed."""

import logging
from pathlib import Path

from paracap import runs
from paracap.config.loading import load_recipe
from paracap.config.recipe import MetadataSettings, Recipe
from paracap.config.training import OperationSettings, PublishingSettings
from paracap.training import checkpoints
from paracap.training.rewards import OBJECT_SCORES

logger = logging.getLogger(__name__)

MUTABLE_KEYS = {
    *(*MetadataSettings.model_fields, *OperationSettings.model_fields, *PublishingSettings.model_fields),
    "max_unreadable_share",
}


def has_saved_work(run: Path) -> bool:
    return bool(checkpoints.list_steps(run)) or (run / runs.MODEL).exists() or (run / runs.RESULTS).exists()


def restore_recorded_settings(recipe: Recipe, run: Path) -> Recipe:
    """Return `recipe` with the run's recorded value for each key that the user set neither then nor now."""
    if not (runs.is_run(run) and has_saved_work(run)):
        return recipe
    recorded = load_recipe(str(run / runs.RECIPE))
    if "score_seen_images" in recorded.inherited & recipe.inherited:  # Before this key, runs scored them.
        recipe = recipe.model_copy(update={"score_seen_images": True})
    if recorded.name != recipe.name or bool(recorded.start_from) != bool(recipe.start_from):
        return recipe
    chosen_keys = runs.read_json(run / runs.ENVIRONMENT).get("chosen_keys", ())
    unset_keys = recipe.inherited - MUTABLE_KEYS - set(chosen_keys)
    restored = {
        key: value
        for key, value in recorded.model_dump(include=set(unset_keys)).items()
        if value != getattr(recipe, key) and not (isinstance(value, str) and Path(value).is_absolute())
    }
    changes = [
        f"{key} {value}" for key, value in restored.items() if not _is_resolved(getattr(recipe, key), value)
    ]
    if changes:
        logger.warning(f"{run} keeps the settings that it began with: {', '.join(changes)}.")
    return recipe.model_copy(update=restored)


def _is_resolved(value: object, recorded: object) -> bool:
    """Return whether `make_plan` could make `recorded` of `value`: a precision, a revision or rewards."""
    if isinstance(value, dict):
        return recorded == {name: weight for name, weight in value.items() if name not in OBJECT_SCORES}
    return value in ("auto", str(recorded).partition("@")[0])
