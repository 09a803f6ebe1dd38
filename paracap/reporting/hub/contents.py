"""The allow-list of files that are pushed to the Hub."""

import json
from hashlib import sha256
from pathlib import Path

import yaml

from paracap import runs
from paracap.common.checksums import check_weights
from paracap.common.errors import UserError
from paracap.config.loading import list_built_in_recipes, load_recipe
from paracap.data import leakage
from paracap.reporting.hub.card import read_public_card, write_card
from paracap.reporting.hub.metadata import is_public
from paracap.reporting.hub.redaction import (
    dump_yaml,
    read_public_recipe,
    redact_data_names,
    redact_paths,
    remove_loader_keys,
)
from paracap.runs import model_settings
from paracap.runs.record import Run

Files = dict[str, Path | bytes]

CONFIGS = ("config.json", "generation_config.json", "preprocessor_config.json", "tokenizer_config.json")
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors")
ADAPTER_FILES = (
    *(model_settings.ADAPTER_CONFIG, "adapter_model.safetensors", "generation_config.json"),
    *(model_settings.IMAGE_CONFIG, model_settings.FILE, leakage.FILE_NAME),
)
OPTIONAL_CONFIGS = {"processor_config.json", "video_preprocessor_config.json"}


def list_model_files(directory: Path, *, fingerprints: bool) -> Files:
    """List a model's files. With `fingerprints`, anyone can test whether it was trained on a given image."""
    check_weights(directory)
    patterns = (
        *WEIGHTS,
        *model_settings.PROCESSOR_FILES,
        model_settings.FILE,
        *([leakage.FILE_NAME] if fingerprints else []),
    )
    files: Files = {path.name: path for pattern in patterns for path in sorted(directory.glob(pattern))}
    if not any(name.endswith(".safetensors") for name in files):
        raise UserError(f"{directory} has no weights, so there is nothing to publish.")
    configs = (*CONFIGS, *files.keys() & OPTIONAL_CONFIGS)
    return files | {name: _clean_config(directory / name) for name in configs}


def list_run_files(directory: Path, *, reveal: bool) -> Files:
    """List the files of a finished run: its model, its recipe and its card, which is written if missing."""
    write_card(directory)
    run, recipe = Run.read(directory), read_public_recipe(directory)
    if not (reveal or is_public(run)):
        recipe = dump_yaml(redact_data_names(yaml.safe_load(recipe)))
    public = run.environment.public_data
    if public is None:  # Format 1 does not record it.
        public = is_public(run) and not run.recipe.start_from
    texts = {runs.CARD: read_public_card(run, reveal=reveal).encode(), runs.RECIPE: recipe.encode()}
    return list_model_files(directory / runs.MODEL, fingerprints=reveal or public) | texts


def find_bundled_adapter(name: Path) -> Path | None:
    """Return the directory of the adapter that the package ships for the built-in recipe `name`, if any."""
    is_recipe = str(name) in list_built_in_recipes() and not name.exists()
    if is_recipe and (load_recipe(str(name)).published or "").startswith(runs.BUNDLED):
        return Path(runs.resolve_model_name(str(name)))
    return None


def list_adapter_files(directory: Path) -> Files:
    files: Files = {name: directory / name for name in ADAPTER_FILES}
    return files | {runs.CARD: (directory / runs.CARD).read_bytes()}


def get_recipe_marker(recipe: Path) -> str:
    """Return the name of an empty file that identifies the recipe's adapter in its repository."""
    return f".paracap-recipe-{recipe}"


def get_run_marker(run: Path) -> str:
    """Return the name of an empty file that identifies the run in its repository."""
    environment = runs.read_json(run / runs.ENVIRONMENT)
    first = environment.get("first_recipe")  # More epochs do not make it another run.
    recipe = dump_yaml(redact_paths(yaml.safe_load(first))) if first else read_public_recipe(run)
    identity = json.dumps([recipe, environment["models"], environment["data_fingerprint"]])
    return f".paracap-run-{sha256(identity.encode()).hexdigest()[:16]}"


def _clean_config(path: Path) -> Path | bytes:
    config = runs.read_json(path)
    clean = remove_loader_keys(config)
    return path if clean == config else json.dumps(clean, indent=2).encode()
