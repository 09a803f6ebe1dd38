"""`--push_to_hub`: checkpoints in the background while a run trains, and the model when it has finished."""

import logging
from contextlib import AbstractContextManager, ExitStack
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

from huggingface_hub.utils import disable_progress_bars
from transformers import TrainerCallback, TrainerControl, TrainerState

from paracap import runs
from paracap.common.files import PARTIAL
from paracap.reporting.hub.contents import get_run_marker, list_run_files
from paracap.reporting.hub.repository import Repository
from paracap.training import checkpoints
from paracap.training.plan import Plan
from paracap.training.signals import SignalHandler

logger = logging.getLogger(__name__)

MAX_CHECKPOINT_BYTES = 5_000_000_000  # The total that one run pushes, besides its final model.


class Publisher(TrainerCallback, AbstractContextManager):
    """Does nothing unless `prepare` finds `push_to_hub` set.

    Trainer's own `push_to_hub` would upload the whole run directory, and suppress its failures.
    """

    def __init__(self, stop: SignalHandler):
        self.stop, self.closed = stop, False
        self.repository: Repository | None = None
        self.base: str | None = None
        self.upload: Thread | None = None
        self.failed_steps: list[int] = []
        self.push_interval = self.next_step = inf

    def __exit__(self, *_: object) -> None:
        self.closed = True

    def prepare(self, plan: Plan) -> None:
        """Open the repository before training, so that a bad token or name fails early. Call it on rank 0."""
        recipe, directory = plan.recipe, plan.output_directory
        self.base = recipe.start_from
        if recipe.push_to_hub:
            name, marker = recipe.hub_model_id or _get_default_name(plan), get_run_marker(directory)
            private, reveal = recipe.hub_private_repo, recipe.hub_reveal_data
            self.repository = Repository(directory, marker, name, private=private, reveal=reveal)
            if not (directory / runs.RESULTS).exists():
                self.repository.open()
                logger.info(f"Checkpoints and the final model will be pushed to {self.repository.name}.")
        elif recipe.hub_model_id:
            logger.warning("Without --push_to_hub, --hub_model_id publishes nothing.")

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """The Hub keeps every commit, so pushes are spaced out to stay within `MAX_CHECKPOINT_BYTES`."""
        push_count = MAX_CHECKPOINT_BYTES // sum(weight.nbytes for weight in kwargs["model"].parameters())
        self.push_interval = state.max_steps / push_count if push_count else inf
        self._schedule_after(state.global_step)

    def _schedule_after(self, step: int) -> None:
        self.next_step = (step // self.push_interval + 1) * self.push_interval

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Start an upload in the background. Skip the checkpoint if an earlier upload is still running."""
        if self.repository is None or (self.upload and self.upload.is_alive()):
            return
        if (step := state.global_step) < self.next_step - 1e-6:
            return
        self._schedule_after(step)
        try:
            copy = _copy_model(self.repository.source, step, self.base)
        except OSError as error:
            self._report_failure(step, error)
            return
        self.upload = Thread(target=self._upload_copy, args=(self.repository, copy, step), daemon=True)
        self.upload.start()

    def push_to_hub(self) -> None:
        """Push the final model. Destroy the process group first, or other ranks could time out."""
        if self.repository is None:
            return
        if self.upload:
            self.upload.join()
        if self.failed_steps:
            logger.warning(f"Not pushed: the checkpoints of steps {', '.join(map(str, self.failed_steps))}.")
        files = list_run_files(self.repository.source, reveal=self.repository.reveal)
        print(f"Published: {self.repository.publish(files)}")

    def _upload_copy(self, repository: Repository, copy: TemporaryDirectory, step: int) -> None:
        try:
            with copy, disable_progress_bars():
                repository.push_checkpoint(Path(copy.name), step, self._should_continue)
        except Exception as error:  # This thread has no caller to raise it to.
            self._report_failure(step, error)

    def _should_continue(self) -> bool:
        return not (self.closed or self.stop.signal)

    def _report_failure(self, step: int, error: Exception) -> None:
        self.failed_steps.append(step)
        logger.warning(f"Could not push checkpoint-{step}; training continues. {error}")


def _get_default_name(plan: Plan) -> str:
    """Return the run directory's name, unless that reveals the name of private data."""
    name, corpus = plan.output_directory.resolve().name, plan.corpus
    if corpus.public or plan.recipe.hub_reveal_data or corpus.name not in name:
        return name
    return f"{plan.recipe.name}-{corpus.fingerprint[:8]}"


def _copy_model(run: Path, step: int, base: str | None) -> TemporaryDirectory:
    """Export the checkpoint to a temporary directory, because it may be pruned during the upload."""
    with ExitStack() as on_failure:
        copy = TemporaryDirectory(prefix=PARTIAL, dir=run, ignore_cleanup_errors=True)
        on_failure.enter_context(copy)
        checkpoints.export_model(checkpoints.get_checkpoint_directory(run, step), Path(copy.name), base)
        on_failure.pop_all()
    return copy
