import json
from importlib.util import find_spec

import pytest
from transformers import TrainerCallback
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

from paracap.common.markdown import escape_markdown
from paracap.runs.record import Run
from tests import tiny

pytestmark = pytest.mark.usefixtures("without_java")


def test_tensorboard_gets_the_curves_that_the_run_keeps(cli, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    assert cli("train", tiny.write_recipe(tmp_path), "--report_to", "tensorboard").code == 0

    history = json.loads((tmp_path / "run" / "history.json").read_text())
    log = events.EventAccumulator(str(next(tmp_path.rglob("events.out.*")))).Reload()
    for tag, key in (("train/loss", "loss"), ("eval/cider", "eval_cider")):
        kept = {entry["step"]: entry[key] for entry in history if key in entry}
        assert kept and {event.step: event.value for event in log.Scalars(tag)} == pytest.approx(kept)


def test_tensorboard_gets_the_test_scores_and_sample_captions(cli, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    assert cli("train", tiny.write_recipe(tmp_path), "--report_to", "tensorboard").code == 0

    run = Run.read(tmp_path / "run")
    log = events.EventAccumulator(str(next(tmp_path.rglob("events.out.*")))).Reload()
    for key in ("cider", "bleu1"):
        assert [event.value for event in log.Scalars(f"test/{key}")] == pytest.approx(
            [run.results.own.scores[key]]
        )
    [samples] = log.Tensors("test/samples/text_summary")
    text = samples.tensor_proto.string_val[0].decode()
    assert all(
        image_id in text and escape_markdown(caption) in text for image_id, caption in run.captions.items()
    )


@pytest.mark.parametrize("resumed_after_training", [False, True])
def test_a_tracker_is_closed_only_after_the_test_scores(cli, tmp_path, monkeypatch, resumed_after_training):
    calls = []

    class RecordingCallback(TrainerCallback):
        def on_train_begin(self, *_, **__):
            calls.append("begin")

        def on_log(self, *_, logs, **__):
            calls.extend(key for key in logs if key == "test_cider")

        def on_train_end(self, *_, **__):
            calls.append("end")

    monkeypatch.setitem(INTEGRATION_TO_CALLBACK, "tensorboard", RecordingCallback)
    recipe = tiny.write_recipe(tmp_path)
    if resumed_after_training:
        assert cli("train", recipe).code == 0
        (tmp_path / "run" / "results.json").unlink()
    assert cli("train", recipe, "--report_to", "tensorboard").code == 0
    assert calls == ["begin", "test_cider", "end"]


@pytest.mark.parametrize("tracker", ["tensorbored", "dvclive"])
def test_a_tracker_that_is_not_there_is_named(cli, tmp_path, tracker):
    if find_spec(tracker):
        pytest.skip(f"{tracker} is installed")
    result = cli("train", tiny.write_recipe(tmp_path), "--report_to", tracker)
    assert result.code == 1 and tracker in result.err
