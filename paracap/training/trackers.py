"""The experiment trackers that `report_to` names."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import TrainerControl, TrainerState, TrainingArguments
from transformers.integrations.integration_utils import (
    INTEGRATION_TO_CALLBACK,
    get_available_reporting_integrations,
)

from paracap.common.errors import UserError, format_suggestion
from paracap.common.markdown import format_table
from paracap.runs.record import Run

SAMPLE_COUNT = 10
TEXT_TRACKERS = ("tensorboard", "wandb", "trackio")  # Their `on_log` accepts strings.


def check_trackers(names: Sequence[str]) -> None:
    """Trainer would find out only once the model is built, and with a traceback."""
    for name in names:
        if name not in INTEGRATION_TO_CALLBACK:
            raise UserError(
                f"There is no tracker '{name}'.{format_suggestion(name, INTEGRATION_TO_CALLBACK)}"
            )
        if name not in get_available_reporting_integrations():
            raise UserError(
                f"The tracker {name} is not available. Install it, or take it out of --report_to."
            )


class Trackers:
    """transformers' tracker callbacks, kept open until the run has been scored.

    MLflow, Trackio, ClearML and DVCLive end their run in `on_train_end`, which precedes the test scores.
    """

    def __init__(self, names: Sequence[str]):
        self.callbacks = {name: _build_deferred_callback(INTEGRATION_TO_CALLBACK[name]) for name in names}

    def log_results(self, run_directory: Path, args: TrainingArguments, state: TrainerState) -> None:
        """Log the final scores and the first captions of a finished run, then close the trackers."""
        run = Run.read(run_directory)
        own, *others = run.results.scored
        # Trackers rewrite the prefixes `test_` and `eval_` to the sections test/ and eval/.
        own_prefix = "test_" if own.split == "test" else f"eval_final_{own.split}_"
        results = {own_prefix: own.result} | {f"test_{scored.name}/": scored.result for scored in others}
        scores = {
            prefix + key: value
            for prefix, result in results.items()
            for key, value in (result.scores | {"loss": result.loss}).items()
            if value is not None
        }
        samples = format_table(["Image", "Caption"], islice(run.captions.items(), SAMPLE_COUNT), labels=2)
        context = args, state, TrainerControl()
        for name, callback in self.callbacks.items():
            if not callback.has_trained:  # The run was resumed after its last update.
                callback.on_train_begin(*context, model=None)
            text = {f"{own_prefix}samples": samples} if name in TEXT_TRACKERS else {}
            callback.on_log(*context, logs=scores | text, model=None)
            if name == "mlflow":
                callback._ml_flow.log_text(samples, "samples.md")
            callback.end_run(*context, model=None)


def _build_deferred_callback(callback_class: Any) -> Any:
    class DeferredCallback(callback_class):
        has_trained = False
        end_run = callback_class.on_train_end

        def on_train_end(self, *_: Any, **__: Any) -> None:
            self.has_trained = True

    return DeferredCallback()
