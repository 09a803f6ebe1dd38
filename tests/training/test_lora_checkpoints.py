"""LoRA checkpoints are PEFT adapters, and those of earlier formats still resume."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from paracap import Captioner
from paracap.models.lora import load_trained_weights
from tests import tiny, tiny_vlm

pytestmark = pytest.mark.usefixtures("without_java")


def assert_peft_merges_to_the_exported_model(base, checkpoint):
    plain = AutoModelForImageTextToText.from_pretrained(base)
    original = {name: weight.clone() for name, weight in plain.state_dict().items()}
    merged = PeftModel.from_pretrained(plain, checkpoint).merge_and_unload().state_dict()
    expected = AutoModelForImageTextToText.from_pretrained(checkpoint.with_name("model")).state_dict()
    torch.testing.assert_close(merged, expected)
    assert any(not torch.equal(merged[name], original[name]) for name in merged)


def test_peft_loads_a_vision_language_checkpoint_and_its_base_may_move(cli, tmp_path):
    recipe = tiny_vlm.write_recipe(tmp_path, num_train_epochs=1)
    assert cli("train", recipe).code == 0
    [checkpoint] = (tmp_path / "run").glob("checkpoint-*")
    base = json.loads((checkpoint / "adapter_config.json").read_text())["base_model_name_or_path"]
    assert_peft_merges_to_the_exported_model(base, checkpoint)

    expected = load_file(tmp_path / "run/model/model.safetensors")
    (tmp_path / "run/results.json").unlink()
    shutil.rmtree(tmp_path / "run/model")
    assert cli("train", recipe, "--start_from", shutil.move(base, tmp_path / "moved")).code == 0
    torch.testing.assert_close(load_file(tmp_path / "run/model/model.safetensors"), expected, rtol=0, atol=0)


def test_peft_loads_an_encoder_decoder_checkpoint_whose_projection_is_adapted(train, tmp_path):
    base = train("base", encoder=tiny.write_encoder(tmp_path / "vit", "vit"), encoder_config={}).directory
    run = train(lora_rank=2, num_train_epochs=1, **tiny.get_start_from_keys(base))
    checkpoint = run.directory / "checkpoint-3"

    assert "enc_to_dec_proj" in json.loads((checkpoint / "adapter_config.json").read_text())["target_modules"]
    assert_peft_merges_to_the_exported_model(base / "model", checkpoint)
    exported = Captioner.from_pretrained(run.directory).backend.model.state_dict()
    torch.testing.assert_close(Captioner.from_pretrained(checkpoint).backend.model.state_dict(), exported)


def test_a_format_2_checkpoint_resumes_into_a_peft_adapter_with_its_weights(cli, format_2):
    """The schedule has decayed by step 61, so that update barely changes the weights."""
    run = format_2 / "vlm-run"
    expected = load_file(run / "checkpoint-60/changes.safetensors")
    moved = ["--data", format_2 / "pictures", "--start_from", format_2 / "vlm-base"]

    result = cli("train", run / "recipe.yaml", "--output_dir", run, *moved, "--max_steps", 61)

    assert result.code == 0, result.err
    assert (run / "checkpoint-61/adapter_config.json").is_file()
    torch.testing.assert_close(load_trained_weights(run / "checkpoint-61"), expected, rtol=0, atol=1e-3)
