"""Training a study's recipes in turn, each in a process of its own."""

import logging
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import torch

from paracap import runs
from paracap.common.errors import UserError
from paracap.config.loading import list_built_in_recipes, load_recipe
from paracap.config.model import NEW
from paracap.config.recipe import Recipe
from paracap.models.encoder_decoder.building import build_caption_config
from paracap.models.encoder_decoder.encoders import get_encoder_class
from paracap.models.storage.reading import translate_load_errors
from paracap.models.storage.snapshots import locate_model
from paracap.training.output_directory import lock_output_directory
from paracap.training.plan import load_corpus, make_plan
from paracap.training.signals import SignalHandler

logger = logging.getLogger(__name__)

TRAIN = [sys.executable, "-m", "paracap", "train"]
STDERR = 2
DEFAULT_SEED = Recipe.model_fields["seed"].default


class UnavailableError(UserError):
    """A recipe needs a checkpoint or a library that is not available."""


@dataclass
class StudyRunner:
    overrides: Mapping[str, Any]
    """Keys that every recipe gets."""
    options: Sequence[str]
    """The same keys, as they were typed."""
    seeds: Sequence[int]
    """If empty, each recipe's own."""
    train_sizes: Sequence[int]
    """The values of `max_train_samples`. If empty, the whole split is used."""
    parent_directory: Path
    finished: list[Path] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason, by recipe name."""
    failed: list[str] = field(default_factory=list)

    def run(self, source: str) -> None:
        """Train the unfinished runs of the recipe `source`."""
        recipe = load_recipe(source, self.overrides)
        try:
            _fetch_models(recipe, weights=False)
            for name, keys in self._list_runs(recipe):
                self._finish_run(source, keys | {"output_dir": str(self.parent_directory / name)})
        except UnavailableError as error:
            self.skipped[recipe.name] = str(error).splitlines()[0]
            logger.warning(f"Leaving out {recipe.name}. {error}")

    def _list_runs(self, recipe: Recipe) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield each run's directory name and overrides."""
        corpus = load_corpus(recipe)
        stem = runs.get_default_run_directory(recipe.name, corpus.name).name
        sizes = sorted({min(size, len(corpus.splits.get("train", ()))) for size in self.train_sizes} - {0})
        for size, seed in product(sizes or [0], self.seeds or [recipe.seed]):
            name = f"{stem}-{size}photos" if size else stem
            name = name if seed == DEFAULT_SEED else f"{name}-seed{seed}"
            limits = {"max_train_samples": size, "max_predict_samples": 0} if size else {}
            yield name, {"seed": seed} | limits

    def _finish_run(self, source: str, keys: dict[str, Any]) -> None:
        plan = make_plan(recipe := load_recipe(source, {**self.overrides, **keys}))
        directory = plan.output_directory
        if (directory / runs.RESULTS).exists():
            with lock_output_directory(plan):  # Refuses a run of other settings or other data.
                logger.info(f"Skipping {directory}, which is finished.")
        else:
            _fetch_models(recipe, weights=True)
            logger.info(f"Training {directory}.")
            if _run_training([source, *self.options, *(f"--{key}={value}" for key, value in keys.items())]):
                self.failed.append(str(directory))
        if (directory / runs.RESULTS).exists():
            self.finished.append(directory)


def _fetch_models(recipe: Recipe, *, weights: bool) -> None:
    """Fetch the recipe's checkpoints. With their weights, also check that its extras are installed."""
    try:
        for name in filter(None, (recipe.encoder, recipe.decoder, recipe.start_from)):
            if not name.startswith(NEW) and name not in list_built_in_recipes():
                locate_model(name, weights=weights)
        if weights and recipe.encoder:
            config = build_caption_config(recipe).encoder
            with translate_load_errors(recipe.encoder), torch.device("meta"):
                get_encoder_class(config).from_config(config)
    except UserError as error:
        raise UnavailableError(str(error)) from None


def _run_training(arguments: list[str]) -> int:
    """Run `paracap train` with its output on stderr. On a signal, wait until it has saved a checkpoint."""
    with SignalHandler() as signals:
        signals.set_deferred(True)
        with subprocess.Popen([*TRAIN, *arguments], stdout=STDERR) as child:
            while child.poll() is None and signals.signal != signal.SIGTERM:  # The terminal sends it SIGINT.
                time.sleep(0.1)
            child.terminate()
        signals.set_deferred(False)
    return child.returncode
