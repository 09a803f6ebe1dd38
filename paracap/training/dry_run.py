"""`--dry_run`: a few real updates, from which the whole run's time, memory and disk usage are estimated."""

import shutil
import sys
import time
from dataclasses import replace
from itertools import pairwise
from math import ceil
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any
lazy import resource  # Windows lacks it.

import torch
from transformers import TrainerCallback

from paracap.common import distributed
from paracap.data.sampler import limit_split
from paracap.training.arguments import build_training_arguments
from paracap.training.callbacks import HealthCheckCallback
from paracap.training.eval_prediction import compute_caption_metrics
from paracap.training.model_setup import load_model
from paracap.training.plan import Plan
from paracap.training.preflight import estimate_run_bytes
from paracap.training.row_checks import check_prompts
from paracap.training.trainer import CaptionTrainer

STEP_COUNT = 3


class StepTimer(TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.end_times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.end_times.append(time.perf_counter())

    @property
    def step_seconds(self) -> list[float]:
        """The duration of each update but the first."""
        return [end - start for start, end in pairwise(self.end_times)]


def estimate_run(plan: Plan) -> str:
    """Return the estimates as text. No file of the run is written."""
    recipe, model, timer = plan.recipe, load_model(plan), StepTimer()
    distributed.run_on_main(lambda: check_prompts(plan, model.backend))
    run_bytes, cache = estimate_run_bytes(plan, model.backend), model.reader.cache
    sample: Any = limit_split(
        plan.validation or plan.train, recipe.per_device_eval_batch_size * distributed.get_world_size()
    )
    with TemporaryDirectory() as scratch:
        short_recipe = recipe.model_copy(update={"max_steps": STEP_COUNT, "logging_steps": STEP_COUNT})
        args = build_training_arguments(replace(plan, recipe=short_recipe, output_directory=Path(scratch)))
        trainer = CaptionTrainer(
            model, args, train_dataset=plan.train, compute_metrics=compute_caption_metrics, callbacks=[timer]
        )
        trainer.add_callback(HealthCheckCallback(trainer, plan))
        trainer.train()
        first_epoch_step_seconds = fmean(timer.step_seconds)
        if cache:  # The same updates again, now that their images are encoded.
            trainer.train()
        start_time = time.perf_counter()
        trainer.evaluate(sample)
        image_seconds = (time.perf_counter() - start_time) / len(sample)

    step_seconds, update_count = fmean(timer.step_seconds), recipe.count_updates(len(plan.train))
    epoch_updates = recipe.count_updates_per_epoch(len(plan.train))
    validation_count = ceil(update_count / (recipe.eval_steps or epoch_updates))
    image_count = validation_count * len(plan.validation or []) + sum(len(s.records) for s in plan.scorings)
    encoding_seconds = max(first_epoch_step_seconds - step_seconds, 0) * min(update_count, epoch_updates)
    existing_parent = next(path for path in plan.output_directory.absolute().parents if path.exists())
    lines = [
        f"Training: about {_format_duration(step_seconds * update_count + encoding_seconds)} "
        f"({update_count:,} updates of {step_seconds:.2f} s).",
        f"Evaluation: up to {_format_duration(image_seconds * image_count)}; "
        "less once the model learns to stop.",
        f"Memory: {get_peak_memory() / 1e9:.1f} GB at the peak of these steps, in each process.",
        f"Disk: up to {run_bytes / 1e9:.1f} GB for checkpoints and the model; "
        f"{shutil.disk_usage(existing_parent).free / 1e9:.1f} GB is free.",
    ]
    if cache:
        cache_bytes = plan.cached_images * cache.estimate_entry_bytes(plan.train)
        lines.append(
            f"Feature cache: {cache_bytes / 1e9:.1f} GB. "
            f"Filling it is {_format_duration(encoding_seconds)} of the training."
        )
    return "\n".join(lines)


def _format_duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds > 5400 else f"{seconds / 60:.1f} minutes"


def get_peak_memory() -> int:
    if distributed.get_device().type == "cuda":
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
