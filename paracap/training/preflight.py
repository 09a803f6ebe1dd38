"""Checks before training, for faults that would otherwise stop a run only at its end."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from typing import Any, Self

from transformers import TrainerCallback, TrainerControl

from paracap.common import distributed
from paracap.common.errors import UserError
from paracap.common.files import require_space
from paracap.common.progress import create_progress_bar
from paracap.config.evaluation import GroundingSettings
from paracap.data.images import read_image
from paracap.data.read_ahead import read_ahead
from paracap.data.records import Record, Stream, UnreadableImage
from paracap.data.unreadable import check_unreadable
from paracap.evaluation.outputs import Assessor
from paracap.models.backend import Backend
from paracap.training.model import CaptioningModel
from paracap.training.plan import Plan
from paracap.training.row_checks import READ_THREADS, check_prompts, check_unseen_images_exist, is_remote

MAX_CHECKPOINT_COUNT = 4  # The last, the best, the peak, and one that is being written.


class Preflight(TrainerCallback):
    """Reads every validation and test image: local ones before training, remote ones as it starts."""

    def __init__(self, plan: Plan):
        self.plan, self._pool = plan, ThreadPoolExecutor(READ_THREADS)
        self._unreadable: list[dict[str, str]] = [{} for _ in plan.held_out]
        self._failure: UserError | None = None
        self._remote_records = [
            (split_index, record)
            for split_index, (_, split) in enumerate(plan.held_out)
            for record in (() if isinstance(split, Stream) else split)
            if is_remote(record)
        ]
        self._has_failed = False

    def __enter__(self) -> Self:
        if objects := self.plan.recipe.objects:
            distributed.run_on_main(
                lambda: Assessor(GroundingSettings(objects=objects)).check(self.plan.scorings[0].records)
            )
        distributed.run_on_main(self._read_local_images)
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def check_model(self, model: CaptioningModel) -> None:
        """Run the checks that need the loaded model: disk space, leakage and prompt lengths."""
        plan, backend = self.plan, model.backend
        distributed.run_on_main(lambda: _check_disk(plan, backend))
        distributed.run_on_main(lambda: check_unseen_images_exist(plan, backend, model.seen_by_base))
        distributed.run_on_main(lambda: check_prompts(plan, backend))

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        for split_index, record in () if distributed.get_rank() else self._remote_records:
            self._pool.submit(self._check_remote_image, split_index, record)

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        self._has_failed = bool(self._remote_records and distributed.reduce_sum(bool(self._failure))[0])
        control.should_save |= self._has_failed

    def on_save(self, *_: Any, **__: Any) -> None:
        if self._has_failed:
            distributed.run_on_main(self._raise_any_failure)

    def _read_local_images(self) -> None:
        total = sum(len(split) for _, split in self.plan.held_out) - len(self._remote_records)
        with create_progress_bar("Checking the held-out images", total=total, unit="image") as bar:
            for split_index, (_, split) in enumerate(self.plan.held_out):
                local = batched((record for record in split if not is_remote(record)), 16, strict=False)
                for results in read_ahead(partial(self._check_image, split_index), local, READ_THREADS):
                    bar.update(len(results))

    def _check_image(self, split_index: int, record: Record) -> None:
        """Raise `UserError` if the image is unreadable, and its split then exceeds `max_unreadable_share`."""
        try:
            read_image(record.image, size=1)
        except UnreadableImage as error:
            errors, (name, split) = self._unreadable[split_index], self.plan.held_out[split_index]
            errors[record.id] = str(error)
            share = self.plan.recipe.max_unreadable_share
            check_unreadable(dict(errors), split=name, images=len(split), share=share)

    def _check_remote_image(self, split_index: int, record: Record) -> None:
        try:
            if not self._failure:
                self._check_image(split_index, record)
        except UserError as error:
            self._failure = error

    def _raise_any_failure(self) -> None:
        if self._failure:
            raise self._failure


def estimate_run_bytes(plan: Plan, backend: Backend) -> int:
    """Return the peak disk usage of the run's checkpoints and exported model, from the weights' shapes."""
    recipe, (model_bytes, checkpoint_bytes) = plan.recipe, backend.compute_saved_bytes()
    trained_bytes = sum(weight.nbytes for weight in backend.model.parameters() if weight.requires_grad)
    checkpoint_bytes += 2 * trained_bytes  # Adam keeps two moments per weight.
    is_single_epoch = recipe.max_steps < 0 and recipe.count_epochs(len(plan.train)) <= 1
    checkpoint_count = 2 if is_single_epoch and not recipe.eval_steps else MAX_CHECKPOINT_COUNT
    # Adding the checksum to the exported weights copies them.
    return checkpoint_count * checkpoint_bytes + 2 * model_bytes


def _check_disk(plan: Plan, backend: Backend) -> None:
    directory = plan.output_directory
    used_bytes = sum(path.stat().st_size for path in directory.glob("*/*"))
    missing_bytes = estimate_run_bytes(plan, backend) - used_bytes
    require_space(missing_bytes, directory, "Saving this run", "choose an --output_dir on another disk")
