"""Selecting the checkpoint to export, pruning the others, and early stopping."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from paracap import runs
from paracap.common import distributed
from paracap.common.errors import UserError
from paracap.common.files import stage_path, write_json
from paracap.config.training import TrainingSettings
from paracap.evaluation.predicting import Predictions
from paracap.metrics.scoring import is_clearly_better
from paracap.training import checkpoints
from paracap.training.trainer import CaptionTrainer

logger = logging.getLogger(__name__)

BEHIND_PEAK = "behind_peak"  # 1 in a validation that `is_behind_peak` found worse than an earlier one.
SPEED_METRICS = ("runtime", "samples_per_second", "steps_per_second")
# How far the validation loss may exceed the best checkpoint's, in nats per token: 11% and 65% in perplexity.
LOSS_TOLERANCE, LOSS_TOLERANCE_WITH_HIGHER_SCORE = 0.1, 0.5


@dataclass(frozen=True)
class ValidationHistory:
    """A view of `state.log_history`, so that a resumed run needs no other record of its validations."""

    state: TrainerState
    settings: TrainingSettings
    damaged_steps: frozenset[int] = frozenset()
    """Their checkpoints cannot be selected."""

    @property
    def validations(self) -> dict[int, dict[str, Any]]:
        """The metrics of each validation, by step."""
        return {
            int(entry["step"]): {
                name: value
                for key, value in entry.items()
                if (name := key.removeprefix("eval_")) != key and name not in SPEED_METRICS
            }
            for entry in self.state.log_history
            if "eval_loss" in entry
        }

    @property
    def peak_step(self) -> int:
        """The best by score, then by loss, of those not behind the peak. With no validation, the latest."""
        metric, validations = self.settings.metric_for_best_model, self.validations

        def get_sort_key(step: int) -> tuple[bool, float, float]:
            metrics = validations[step]
            score = 0.0 if metric == "loss" else metrics[metric]
            return not metrics.get(BEHIND_PEAK), score, -metrics["loss"]

        steps = (step for step in validations if step not in self.damaged_steps)
        return max(steps, key=get_sort_key, default=self.state.global_step)

    @property
    def best_step(self) -> int:
        """The latest step that is not behind the peak."""
        steps = {step for step, metrics in self.validations.items() if not metrics.get(BEHIND_PEAK, True)}
        return max([self.peak_step, *(steps - self.damaged_steps)])

    @property
    def should_stop_early(self) -> bool:
        """A lower loss counts as an improvement too: on few images, a score can stay at zero."""
        patience, validations = self.settings.early_stopping_patience, self.validations
        lowest_loss_step = min(validations, key=lambda step: validations[step]["loss"], default=0)
        improved_step = max(lowest_loss_step, replace(self, damaged_steps=frozenset()).peak_step)
        return patience is not None and sum(step > improved_step for step in validations) >= patience


class CheckpointSelectionCallback(TrainerCallback):
    """Records each validation in its checkpoint, and keeps only the last, best and peak checkpoints."""

    def __init__(self, trainer: CaptionTrainer):
        self.trainer, self.run = trainer, trainer.output_directory
        self.damaged_steps = frozenset[int]()

    @property
    def history(self) -> ValidationHistory:
        return ValidationHistory(self.trainer.state, self.trainer.model.recipe, self.damaged_steps)

    def select_checkpoint(self) -> ValidationHistory:
        """Verify the best checkpoint's files, and return a history whose `best_step` is undamaged."""
        self.damaged_steps = distributed.run_on_main(lambda: _find_damaged_steps(self.history, self.run))
        return self.history

    def on_resume(self, state: TrainerState, control: TrainerControl) -> None:
        control.should_training_stop |= self.select_checkpoint().should_stop_early
        self.on_save()

    def on_save(self, *_: Any, **__: Any) -> None:
        history = self.history
        kept_steps = {history.state.global_step, history.best_step, history.peak_step}
        distributed.run_on_main(lambda: checkpoints.prune_checkpoints(self.run, kept_steps))

    def on_evaluate(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        predictions, history = kwargs["metrics"].predictions, self.history
        if history.settings.metric_for_best_model != "loss":
            metrics = history.validations[state.global_step]
            earlier = replace(history, state=replace(state, log_history=state.log_history[:-1]))
            is_behind = distributed.run_on_main(
                lambda: is_behind_peak(predictions, metrics, earlier, self.run)
            )
            state.log_history[-1][f"eval_{BEHIND_PEAK}"] = int(is_behind)
        checkpoint = checkpoints.get_checkpoint_directory(self.run, state.global_step)

        def record_validation() -> None:
            write_json(checkpoint / checkpoints.VALIDATION, predictions.to_coco())
            with stage_path(checkpoint / checkpoints.STATE) as path:
                state.save_to_json(str(path))

        distributed.run_on_main(record_validation)
        self.on_save()
        control.should_training_stop |= history.should_stop_early


def is_behind_peak(
    predictions: Predictions, metrics: dict[str, Any], history: ValidationHistory, run: Path
) -> bool:
    """Return whether the checkpoint with these `predictions` and `metrics` is worse than one in `history`.

    A significant difference in score decides. On few images there is none, and a rise in loss decides.
    """
    metric = history.settings.metric_for_best_model
    if _compare_with_step(predictions, run, history.peak_step, metric) < 0:
        return True
    if (best := history.validations.get(history.best_step)) is None or metric not in best:
        return False
    if metrics[metric] <= best[metric]:
        tolerance = LOSS_TOLERANCE
    elif history.settings.objective == "self-critical":  # It raises the loss as it raises the score.
        return False
    else:
        tolerance = LOSS_TOLERANCE_WITH_HIGHER_SCORE
    has_higher_loss = metrics["loss"] > best["loss"] + tolerance
    return has_higher_loss and _compare_with_step(predictions, run, history.best_step, metric) <= 0


def _compare_with_step(predictions: Predictions, run: Path, step: int, metric: str) -> int:
    """Return 1 if `predictions` score significantly higher than those at `step`, -1 if lower, else 0."""
    try:
        rows = runs.read_json(checkpoints.get_checkpoint_directory(run, step) / checkpoints.VALIDATION)
    except UserError:  # This is the first validation, or that checkpoint was deleted.
        return 0
    captions = {row["image_id"]: row["caption"] for row in rows}
    shared = [image for image in predictions.images if image.id in captions]
    if not shared:
        return 0
    texts, references = predictions.texts, [image.references for image in shared]
    earlier, current = ([source[image.id] for image in shared] for source in (captions, texts))
    if is_clearly_better(earlier, current, references, metric):
        return -1
    return int(is_clearly_better(current, earlier, references, metric))


def _find_damaged_steps(history: ValidationHistory, run: Path) -> frozenset[int]:
    """Verify checkpoints, best first, until one is undamaged. Return the steps of the damaged ones."""
    known_steps = history.damaged_steps
    while history.best_step not in history.damaged_steps:
        best = checkpoints.get_checkpoint_directory(run, history.best_step)
        if not (name := checkpoints.find_damaged_file(best, model_only=True)):
            return history.damaged_steps
        if history.damaged_steps == known_steps:
            logger.warning(f"{best} is damaged ({name}), so the best remaining checkpoint is selected.")
        history = replace(history, damaged_steps=history.damaged_steps | {history.best_step})
    raise UserError(f"Every checkpoint in {run} is damaged. Move them away to restart training.")
