"""Extending a finished run by more epochs. Its earlier model and results move to a subdirectory."""

import logging
from pathlib import Path

from paracap import runs
from paracap.common.errors import UserError
from paracap.config.recipe import Recipe
from paracap.runs.record import Results
from paracap.training import checkpoints
from paracap.training.plan import Plan

logger = logging.getLogger(__name__)

LENGTH_KEYS = {"num_train_epochs", "max_steps", "min_steps", "early_stopping_patience"}


def get_archive_directory(run: Path) -> Path:
    """Return the directory for the model and results of the run's last checkpoint."""
    return run / f"after-{max(checkpoints.list_steps(run), default=0)}-steps"


def is_extension(plan: Plan, recorded: Recipe) -> bool:
    """Return whether `plan` is longer than a finished run, even one that was killed while being archived."""
    image_count, run = len(plan.train), plan.output_directory
    finished = (run / runs.RESULTS).exists() or get_archive_directory(run).exists()
    return finished and plan.recipe.count_updates(image_count) > recorded.count_updates(image_count)


def resume_finished_run(plan: Plan, recorded: Recipe) -> None:
    """Archive the run's outputs, so that it resumes from its last checkpoint."""
    run, archive = plan.output_directory, get_archive_directory(plan.output_directory)
    training = Results.read(run if (run / runs.RESULTS).exists() else archive).training
    if training.stopped_early and plan.recipe.early_stopping_patience == recorded.early_stopping_patience:
        raise UserError(f"{run} stopped early, and would again. Add: --early_stopping_patience null")
    if training.steps not in checkpoints.list_steps(run):
        raise UserError(
            f"{run} no longer has checkpoint-{training.steps}, with the optimizer's state. To train its "
            f"model further, give another --output_dir, and --start_from {run}"
        )
    checkpoints.verify_checkpoint(checkpoints.get_checkpoint_directory(run, training.steps))
    archive.mkdir(exist_ok=True)
    for pattern in (runs.RESULTS, runs.MODEL, runs.REPORT, runs.HISTORY, runs.get_predictions_file("*")):
        for path in sorted(run.glob(pattern)):
            path.replace(archive / path.name)
    logger.info(f"Training {run} further. Its model and results so far are now in {archive}.")
