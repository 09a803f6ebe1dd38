"""Training progress, on standard error."""

import logging
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState

from paracap.common.progress import create_progress_bar
from paracap.metrics.labels import LABELS

logger = logging.getLogger(__name__)


class ProgressBarCallback(TrainerCallback):
    """A bar, and a line for each validation. Trainer's own would write to standard output."""

    def __init__(self) -> None:
        self.bar, self.encoding_steps = tqdm(disable=True), 0

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if kwargs["model"].reader.cache:  # The slower steps that fill the feature cache get their own bar.
            self.encoding_steps = len(kwargs["train_dataloader"]) // args.gradient_accumulation_steps
        self._open_bar(state)

    def _open_bar(self, state: TrainerState) -> None:
        title, total = "Training", state.max_steps
        if state.global_step < self.encoding_steps < total:
            title, total = "First epoch, which also encodes the images", self.encoding_steps
        self.bar = create_progress_bar(title, total=total, initial=state.global_step, unit="step")

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.bar.update()
        if state.global_step == self.encoding_steps < state.max_steps:
            self.bar.close()
            self._open_bar(state)

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if metric := next((key for key in ("reward", "loss") if key in logs), None):
            self.bar.set_postfix({metric: f"{logs[metric]:.3f}"}, refresh=False)
        if "eval_loss" in logs:
            keys = [key for key in ("bleu4", "cider") if f"eval_{key}" in logs]
            scores = "".join(f", {LABELS[key]} {logs[f'eval_{key}']:.1f}" for key in keys)
            skipped = f"; {count} unreadable images left out" if (count := logs["eval_unreadable"]) else ""
            prefix = f"Step {state.global_step}, epoch {state.epoch:.3g}"
            logger.info(f"{prefix}: validation loss {logs['eval_loss']:.3f}{scores}{skipped}")

    def on_train_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.bar.close()
