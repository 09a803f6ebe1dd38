"""The callbacks that decide when a run saves, validates and fails. All processes decide together."""

import logging
import time
from collections.abc import Set
from dataclasses import dataclass
from math import isfinite
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from paracap.common import distributed
from paracap.data.unreadable import check_unreadable, get_max_unreadable
from paracap.evaluation.predicting import Subset
from paracap.training.checkpoint_selection import ValidationHistory
from paracap.training.plan import Plan
from paracap.training.signals import SignalHandler
from paracap.training.trainer import CaptionTrainer

logger = logging.getLogger(__name__)


@dataclass
class HealthCheckCallback(TrainerCallback):
    """Stops the run if its loss is not finite, or if too many training images are unreadable."""

    trainer: CaptionTrainer
    plan: Plan

    def on_step_end(self, *_: Any, **__: Any) -> None:
        stats, image_count = self.trainer.stats, len(self.plan.train)
        max_share = self.plan.recipe.max_unreadable_share
        [new_count] = distributed.reduce_sum(
            len(stats.pending.unreadable.keys() - stats.total.unreadable.keys())
        )
        if new_count + len(stats.total.unreadable) > get_max_unreadable(image_count, max_share):
            check_unreadable(stats.sync().unreadable, split="training", images=image_count, share=max_share)

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if not isfinite(kwargs["logs"].get("loss", 0.0)):
            raise FloatingPointError


@dataclass
class CheckpointCallback(TrainerCallback):
    """Saves at `save_steps`, `save_minutes` and each validation step, and saves and stops on a signal."""

    trainer: CaptionTrainer
    plan: Plan
    signals: SignalHandler
    is_stopping: bool = False

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.signals.set_deferred(True)

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        recipe, step = self.plan.recipe, state.global_step
        is_overdue = time.monotonic() - self.trainer.stats.sync_time > 60 * recipe.save_minutes
        self.is_stopping, is_overdue = map(bool, distributed.reduce_sum(self.signals.signal, is_overdue))
        is_save_step = recipe.save_steps is not None and step % recipe.save_steps == 0
        control.should_save |= self.is_stopping or is_overdue or is_save_step or self.plan.is_eval_step(step)
        control.should_log |= control.should_save  # A checkpoint does not hold the loss since the last log.

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self.is_stopping:
            logger.info(f"Saved checkpoint-{state.global_step}.")
            raise self.signals.create_error()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.signals.set_deferred(False)


@dataclass
class ValidationCallback(TrainerCallback):
    """Validates after the step's checkpoint is saved, so that a signal need not wait for the validation."""

    trainer: CaptionTrainer
    plan: Plan
    signals: SignalHandler
    seen_ids: Set[str] | None = None
    """The validation images that the model was trained on. It is final after the first epoch."""

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.on_resume(state, control)

    def on_resume(self, state: TrainerState, control: TrainerControl) -> None:
        is_validated = state.global_step in ValidationHistory(state, self.plan.recipe).validations
        if is_validated or not (self.plan.validation and self.plan.is_eval_step(state.global_step)):
            return
        self.signals.set_deferred(False)
        seen_ids = self.seen_ids
        if seen_ids is None:
            seen_ids = distributed.run_on_main(self._find_seen_ids)
            self.seen_ids = seen_ids if (state.epoch or 0) >= 1 else None
        self.trainer.eval_dataset = Subset(self.plan.validation, seen_ids)
        control.should_evaluate = True

    def on_evaluate(self, *_: Any, **kwargs: Any) -> None:
        unreadable, share = kwargs["metrics"].predictions.unreadable, self.plan.recipe.max_unreadable_share
        check_unreadable(unreadable, split="validation", images=len(self.trainer.eval_dataset), share=share)

    def _find_seen_ids(self) -> Set[str]:
        """As in final scoring, a built-in dataset's official split keeps its copies of training images."""
        corpus, split = self.plan.corpus, self.plan.validation or []
        if self.plan.recipe.score_seen_images:
            return set()
        is_built_in = corpus.dataset is not None and "/" not in corpus.dataset  # A Hub id has a slash.
        keeps_copies = is_built_in and corpus.is_official("validation")
        seen, image_size = self.trainer.stats.total.seen, self.trainer.model.backend.image_size
        if keeps_copies:
            ids = {record.id for record in split if seen.has_id(record.id, corpus.id_space)}
        else:
            ids = {m.record_id for m in seen.match_records(split, corpus.id_space, image_size) if m.is_seen}
        if len(ids) == len(split):
            logger.warning("Every validation image is a training image or a copy of one. Validating on all.")
            return set()
        if ids:
            logger.warning(f"Validation excludes {len(ids):,} training images or copies of them.")
        return ids
