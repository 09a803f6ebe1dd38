"""Which checkpoint becomes the model."""

import json
from types import SimpleNamespace

import pytest
import torch

from paracap.config.training import TrainingSettings
from paracap.engine.protocol import Caption
from paracap.evaluation.predicting import Loss, Prediction, Predictions, score_captions
from paracap.training import checkpoints
from paracap.training.checkpoint_selection import ValidationHistory, is_behind_peak
from paracap.training.trainer import CaptionTrainer
from tests import tiny


def create_history(*validations, **keys):
    log = [
        {"step": step, "eval_cider": cider, "eval_loss": loss}
        | {f"eval_{key}": value for key, value in more.items()}
        for step, (cider, loss, more) in enumerate(validations, 1)
    ]
    return ValidationHistory(SimpleNamespace(log_history=log, global_step=len(log)), TrainingSettings(**keys))


NOT_BEHIND, BEHIND = {"behind_peak": 0}, {"behind_peak": 1}


def test_the_latest_checkpoint_that_is_not_clearly_behind_is_kept():
    assert create_history((2e-11, 9, NOT_BEHIND), (0, 5, NOT_BEHIND), (0, 4, NOT_BEHIND)).best_step == 3
    assert (
        create_history(
            (50, 3, NOT_BEHIND), (90, 2, NOT_BEHIND), (89, 2, NOT_BEHIND), (70, 3, BEHIND)
        ).best_step
        == 3
    )
    assert create_history((50, 3, NOT_BEHIND), (51, 9, BEHIND)).best_step == 1
    assert (
        create_history((50, 3, {}), (90, 2, {}), (89, 2, {})).best_step == 2
    )  # Format 1 kept only its peak.


def test_early_stopping_waits_while_the_loss_falls():
    assert not create_history(
        (1, 9, NOT_BEHIND), (0, 5, NOT_BEHIND), (0, 4, NOT_BEHIND), early_stopping_patience=2
    ).should_stop_early
    assert create_history(
        (1, 4, NOT_BEHIND), (0, 5, NOT_BEHIND), (0, 5, NOT_BEHIND), early_stopping_patience=2
    ).should_stop_early


@pytest.fixture
def corrupted_at_the_end(train, monkeypatch, tmp_path):
    """A run that has learnt its texts at step 120, and whose weights are corrupted before step 150."""
    compute_loss = CaptionTrainer.compute_loss

    def compute_loss_and_corrupt(self, model, *args, **kwargs):
        if self.state.global_step == 149:
            for weight in self.model.backend.get_components().vision.parameters():
                weight.detach().zero_()
        return compute_loss(self, model, *args, **kwargs)

    monkeypatch.setattr(CaptionTrainer, "compute_loss", compute_loss_and_corrupt)

    def run(validation, **keys):
        data = tiny.write_data(tmp_path / "more", validation=validation)
        return train(data=data, num_train_epochs=50, eval_steps=120, **keys)

    return run


@pytest.mark.parametrize("validation_count", [24, 4, 1])
def test_a_broken_checkpoint_is_not_exported_on_any_number_of_images(corrupted_at_the_end, validation_count):
    run = corrupted_at_the_end(validation_count)
    assert run.read("results.json")["training"]["best_step"] == 120
    torch.testing.assert_close(run.weights(), run.weights("checkpoint-120"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("image_count", "kept_is_correct", "loss", "is_behind"),
    [
        (4, True, 1.05, False),
        (4, True, 1.2, True),
        (4, False, 1.2, False),
        (4, False, 1.6, True),
        (24, False, 1.6, False),
        (24, True, 0.5, True),
    ],
)
def test_the_loss_decides_only_where_the_score_cannot(
    tmp_path, image_count, kept_is_correct, loss, is_behind
):
    references = (list(tiny.TEXTS.values()) * 6)[:image_count]

    def create_predictions(is_correct):
        images = [
            Prediction(
                str(index), (text,), Caption([], text if is_correct else "x", True), Loss(loss, 1), None
            )
            for index, text in enumerate(references)
        ]
        return Predictions(images, {})

    kept = create_predictions(kept_is_correct)
    (tmp_path / "checkpoint-1").mkdir()
    (tmp_path / "checkpoint-1" / checkpoints.VALIDATION).write_text(json.dumps(kept.to_coco()))
    current = create_predictions(not kept_is_correct)
    kept_cider, cider = (
        score_captions([image.caption for image in one.images], [(text,) for text in references])["cider"]
        for one in (kept, current)
    )
    earlier = create_history((kept_cider, 1.0, NOT_BEHIND))
    assert is_behind_peak(current, {"cider": cider, "loss": loss}, earlier, tmp_path) == is_behind


@pytest.mark.parametrize("damage", ["deleted", "truncated", "zeroed"])
def test_a_damaged_best_checkpoint_is_replaced_by_the_best_undamaged_one(corrupted_at_the_end, damage):
    run = corrupted_at_the_end(24)
    (run.directory / "results.json").unlink()
    weights = run.directory / "checkpoint-120/model.safetensors"
    if damage == "deleted":
        weights.unlink()
    else:
        ending = bytes(64) if damage == "zeroed" else b""
        weights.write_bytes(weights.read_bytes()[:-64] + ending)

    run = corrupted_at_the_end(24)

    assert "checkpoint-120 is damaged" in run.err and run.read("results.json")["training"]["best_step"] == 150
    torch.testing.assert_close(run.weights(), run.weights("checkpoint-150"), rtol=0, atol=0)
    assert "150 (kept)" in (run.directory / "model/README.md").read_text()
    assert "Kept step 150" in (run.directory / "report.html").read_text()


@pytest.mark.parametrize("name", ["trainer_state.json", "manifest.json", "optimizer.pt", "ledger.json"])
def test_a_damaged_last_checkpoint_is_named_and_moving_it_away_works(train, name):
    run = train()
    (run.directory / "results.json").unlink()
    file = run.directory / "checkpoint-6" / name
    file.write_bytes(bytes(file.stat().st_size))
    assert f"{name} is missing or has changed" in train(code=1).err
    file.parent.rename(run.directory.parent / "away")
    assert json.loads((train().directory / "results.json").read_text()) and 6 in checkpoints.list_steps(
        run.directory
    )
