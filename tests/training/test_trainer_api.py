"""`CaptionTrainer`, driven only through the calls that transformers documents."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import (
    AutoImageProcessor,
    AutoModelForImageTextToText,
    EarlyStoppingCallback,
    Seq2SeqTrainingArguments,
    TrainerCallback,
)

from paracap import Captioner
from paracap.common.errors import UserError
from paracap.config.loading import load_recipe
from paracap.data.images import read_image
from paracap.training.eval_prediction import compute_caption_metrics
from paracap.training.model_setup import load_model
from paracap.training.plan import make_plan
from paracap.training.trainer import CaptionTrainer
from tests import tiny


@pytest.fixture
def setup(tmp_path):
    plan = make_plan(load_recipe(str(tiny.write_recipe(tmp_path))))

    def create_trainer(name="output", callbacks=(), compute_metrics=compute_caption_metrics, **arguments):
        defaults = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 3, "learning_rate": 5e-3}
        defaults |= {"use_cpu": True, "predict_with_generate": True, "disable_tqdm": True}
        return CaptionTrainer(
            model=load_model(plan),
            args=Seq2SeqTrainingArguments(str(tmp_path / name), **defaults | arguments),
            train_dataset=plan.train,
            eval_dataset=plan.validation,
            compute_metrics=compute_metrics,
            callbacks=list(callbacks),
        )

    return SimpleNamespace(create_trainer=create_trainer, test=plan.corpus.splits["test"], plan=plan)


def decode_rows(tokenizer, rows):
    rows = np.where(rows == -100, tokenizer.eos_token_id, rows)
    return [text.strip() for text in tokenizer.batch_decode(rows, skip_special_tokens=True)]


def test_train_evaluate_predict_and_save_model(setup, tmp_path):
    events = []

    class RecordingCallback(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            events.append((state.global_step, metrics["eval_images"]))

        def on_predict(self, args, state, control, metrics, **_):
            events.append(("predict", metrics["test_images"]))

    trainer = setup.create_trainer(
        callbacks=[RecordingCallback()], max_steps=150, eval_strategy="steps", eval_steps=100
    )

    assert trainer.train().global_step == 150
    metrics = trainer.evaluate(setup.test[:2])
    output = trainer.predict(setup.test)
    trainer.save_model(str(tmp_path / "model"))

    assert events == [(100, 4), (150, 4), (150, 2), ("predict", 5)]
    assert metrics["eval_bleu4"] == pytest.approx(100)
    expected = [record.texts[0] for record in setup.test]
    assert decode_rows(trainer.processing_class, output.predictions) == expected
    assert decode_rows(trainer.processing_class, output.label_ids) == expected
    assert list(output.metrics.predictions.texts.values()) == expected
    assert list(metrics.predictions.texts.values()) == expected[:2]
    assert Captioner.from_pretrained(tmp_path / "model").caption([r.image for r in setup.test]) == expected

    stock = AutoModelForImageTextToText.from_pretrained(tmp_path / "model")
    images = [read_image(record.image) for record in setup.test]
    pixels = AutoImageProcessor.from_pretrained(tmp_path / "model")(images, return_tensors="pt")
    compute_reference_loss = stock(**pixels, labels=torch.tensor(output.label_ids)).loss.item()
    assert output.metrics["test_loss"] == pytest.approx(compute_reference_loss, rel=1e-3)


def test_forward_returns_the_mean_token_loss_of_a_collated_batch(setup):
    trainer = setup.create_trainer()
    inputs = next(iter(trainer.get_train_dataloader()))
    expected = trainer.evaluate(inputs["batch"].records)["eval_loss"]
    assert trainer.prediction_step(trainer.model, inputs, True)[0].item() == pytest.approx(expected)
    assert trainer.model(**inputs)["loss"].item() == pytest.approx(expected, rel=1e-5)


def test_generation_arguments_and_a_custom_compute_metrics_apply(setup):
    trainer = setup.create_trainer(
        compute_metrics=lambda prediction: {"length": prediction.predictions.shape[1]},
        generation_max_length=8,
    )
    assert trainer.evaluate(min_new_tokens=7)["eval_length"] == 7
    assert (
        trainer.evaluate(metric_key_prefix="short", min_new_tokens=3, max_new_tokens=3)["short_length"] == 3
    )
    metrics = trainer.evaluate({"one": setup.test[:1], "two": setup.test[:2]})
    assert (metrics["eval_one_images"], metrics["eval_two_images"]) == (1, 2)


def test_resume_from_checkpoint_gives_identical_weights(setup, tmp_path):
    class StopCallback(TrainerCallback):
        def on_save(self, args, state, control, **_):
            control.should_training_stop = True

    arguments = {"max_steps": 8, "save_steps": 4, "save_total_limit": 1}
    setup.create_trainer("unbroken", **arguments).train()
    assert setup.create_trainer("resumed", [StopCallback()], **arguments).train().global_step == 4
    setup.create_trainer("resumed", **arguments).train(resume_from_checkpoint=True)

    assert [path.name for path in (tmp_path / "resumed").iterdir()] == ["checkpoint-8"]
    weights = [
        load_file(tmp_path / name / "checkpoint-8/model.safetensors") for name in ("resumed", "unbroken")
    ]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_early_stopping_callback_and_load_best_model_at_end(setup):
    """The highest loss counts as the best, so that the first checkpoint is selected."""
    arguments = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    arguments |= {"metric_for_best_model": "loss", "greater_is_better": True, "num_train_epochs": 9}
    trainer = setup.create_trainer(callbacks=[EarlyStoppingCallback(2)], **arguments)

    assert trainer.train().global_step == 9
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-3")
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric


@pytest.mark.parametrize(
    ("key", "value"), [("neftune_noise_alpha", 5), ("label_smoothing_factor", 0.1), ("bf16", True)]
)
def test_an_argument_that_cannot_apply_is_refused_by_name(setup, key, value):
    with pytest.raises(UserError, match=key):
        setup.create_trainer(**{key: value})
