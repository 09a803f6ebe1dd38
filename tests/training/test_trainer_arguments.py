"""Recipes take the keys of `Seq2SeqTrainingArguments`."""

from dataclasses import fields

import pytest
from transformers import Seq2SeqTrainingArguments

from paracap.cli.train import parse_recipe
from paracap.common.errors import UserError
from paracap.config.loading import load_recipe
from paracap.config.recipe import Recipe
from paracap.config.trainer_arguments import TRAINER_KEYS
from tests import tiny


def test_every_key_is_either_a_recipe_field_or_translated_or_refused():
    assert {field.name for field in fields(Seq2SeqTrainingArguments)} - set(
        Recipe.model_fields
    ) == TRAINER_KEYS


def test_a_refusal_names_the_key_and_the_reason_but_not_the_value(cli, tmp_path):
    assert "'deepspeed' cannot be set: DeepSpeed" in cli("train", "vit-gpt2", "--deepspeed", "a.json").err
    result = cli("train", tiny.write_recipe(tmp_path, hub_token="hf_example"))
    assert result.code == 1 and "tiny.yaml: 'hub_token'" in result.err and "hf_example" not in result.err
    with pytest.raises(UserError, match="'do_eval' must be true: a run always"):
        parse_recipe(["vit-gpt2", "--do_eval", "false"])


def test_aliases_are_translated_and_the_command_line_overrides_them(tmp_path, monkeypatch):
    keys = {"bf16": True, "gradient_checkpointing": True, "generation_max_length": 21, "do_train": True}
    keys |= {"gradient_accumulation_steps": 3, "per_device_train_batch_size": 2, "generation_num_beams": 4}
    (path := tmp_path / "own.yaml").write_text(str(keys | {"extends": "vit-gpt2"}))
    monkeypatch.setenv("WORLD_SIZE", "2")

    recipe = load_recipe(str(path))

    expected = {"precision": "bf16", "activation_checkpointing": True, "max_new_tokens": 20}
    expected |= {"global_batch_size": 12, "num_beams": 4}
    assert recipe.model_dump(include=set(expected)) == expected and not recipe.inherited & set(expected)
    overridden = parse_recipe([str(path), "--precision", "fp32", "--global_batch_size", "5"])
    assert (overridden.precision, overridden.global_batch_size) == ("fp32", 5)
    with pytest.raises(UserError, match="contradicts"):
        parse_recipe([str(path), "--bf16", "--fp16"])


def test_scheduler_and_logging_keys_reach_the_trainer(train):
    keys = {"lr_scheduler_type": "cosine_with_min_lr", "logging_strategy": "epoch", "eval_steps": 99}
    assert "'lr_scheduler_kwargs' does not suit" in train(code=1, **keys).err

    run = train(lr_scheduler_kwargs={"min_lr_rate": 0.9}, **keys)

    rates = {entry["step"]: entry["learning_rate"] for entry in run.read("history.json") if "loss" in entry}
    assert list(rates) == [3, 6] and 4.5e-3 < rates[6] < rates[3] < 5e-3


def test_dataloader_num_workers_accepts_the_default_of_transformers(train):
    run = train("zero", dataloader_num_workers=Seq2SeqTrainingArguments.dataloader_num_workers)
    assert run.losses() == train().losses()
    assert "dataloader_num_workers: 0" in (run.directory / "recipe.yaml").read_text()
