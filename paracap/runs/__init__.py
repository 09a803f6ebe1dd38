"""The file names of a run directory, and resolving a model argument. Imports no torch."""

import json
from pathlib import Path
from typing import Any

from paracap.common.errors import UserError
from paracap.common.locations import PACKAGE
from paracap.config.loading import list_built_in_recipes, load_recipe
from paracap.config.recipe import Recipe
from paracap.runs.model_settings import ADAPTER_CONFIG

FORMAT_VERSION = 3
RECIPE = "recipe.yaml"
ENVIRONMENT = "environment.json"
RESULTS = "results.json"
HISTORY = "history.json"
SKIPPED = "skipped-images.json"
IMAGES = "images.digests"
CARD = "README.md"
REPORT = "report.html"
MODEL = "model"
BUNDLED = "paracap:"  # Marks a model directory within the package.
MODEL_CONFIGS = ("config.json", ADAPTER_CONFIG)


def get_default_run_directory(recipe: str, data: str) -> Path:
    return Path("runs") / f"{recipe}-{data}"


def get_result_name(data: str, split: str) -> str:
    """Return the key of an additional result in a run's results.json."""
    return f"{data}-{split}"


def get_predictions_file(split: str) -> str:
    return f"predictions-{split}.json"


def read_json(path: Path) -> Any:
    """Read one of a run's JSON files. Raise `UserError` if it is missing, corrupt or of a later format."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path.parent} is not a finished run: it has no {path.name}.") from None
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from None
    if isinstance(value, dict) and value.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(f"{path} was written by a later paracap. Upgrade to read it.")
    return value


def is_run(directory: Path) -> bool:
    """Return whether `directory` is a run's. Other programs also write an environment.json."""
    try:
        keys = set(json.loads((directory / ENVIRONMENT).read_bytes()))
        return {"format_version", "data_fingerprint"} <= keys
    except OSError, ValueError, TypeError:
        return False


def resolve_model_name(name: str) -> str:
    """Resolve a run directory or a recipe to a model directory or a Hub id. Return others unchanged."""
    path = Path(name).expanduser()
    if (path / MODEL).is_dir():
        return str(path / MODEL)
    if (path / RECIPE).is_file() and not any((path / name).is_file() for name in MODEL_CONFIGS):
        raise UserError(
            f"The run in {name} has not finished. Resume it, or name one of its checkpoint directories."
        )
    if recipe := _find_recipe(name):
        if source := recipe.published or (recipe.start_from if find_untrained_recipe(name) else None):
            return str(PACKAGE / source.removeprefix(BUNDLED)) if source.startswith(BUNDLED) else source
        raise UserError(
            f"The recipe '{name}' has no published model. Train it with `paracap train {name}`, "
            "then give its run directory."
        )
    return name


def find_untrained_recipe(name: str) -> Recipe | None:
    """Return the recipe `name` if it prompts a vision-language model, which needs no training."""
    recipe = _find_recipe(name)
    if not recipe or recipe.published or recipe.start_from in list_built_in_recipes():
        return None
    return recipe if recipe.prompt or recipe.style else None


def _find_recipe(name: str) -> Recipe | None:
    path = Path(name).expanduser()
    is_recipe = not path.is_dir() and (name in list_built_in_recipes() or path.suffix in (".yaml", ".yml"))
    return load_recipe(name) if is_recipe else None
