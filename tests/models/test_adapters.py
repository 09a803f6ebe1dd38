"""PEFT adapter directories, compared with PEFT's own unmerged model."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from paracap import Captioner
from paracap.common.errors import UserError
from paracap.models.backend import Targets
from paracap.models.loading import load_backend
from paracap.models.losses import compute_text_losses
from tests import tiny, tiny_vlm
from tests.adapters import TARGETS, update_json, write_adapter

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
IMAGE, PROMPT, ANSWER = tiny.create_image("red"), "the grass is", tiny.TEXTS["blue"]


@torch.no_grad()
def assert_same_loss(directory, expected_model):
    backend = load_backend(directory)
    targets = Targets.from_texts([[ANSWER]], backend, None, [PROMPT])
    loss = (
        compute_text_losses(backend, backend.encode([backend.prepare(IMAGE)]), targets)[0]
        / targets.token_count
    )
    expected = tiny_vlm.compute_reference_loss(expected_model, IMAGE, PROMPT, ANSWER)
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=1e-4)
    return backend


@pytest.fixture
def base(tmp_path):
    return Path(tiny_vlm.write_model(tmp_path / "base"))


@pytest.mark.parametrize("layout", ["alone", "with base weights", "with base config", "moved", "pickled"])
def test_every_layout_generates_the_tokens_of_peft(base, tmp_path, layout):
    expected_model = write_adapter(directory := tmp_path / "adapter", base)
    if layout == "with base weights":
        shutil.copytree(base, directory, dirs_exist_ok=True)
        shutil.rmtree(base)
    elif layout == "with base config":
        shutil.copy(base / "config.json", directory)
    elif layout == "moved":
        update_json(directory / "adapter_config.json", base_model_name_or_path="base")
    elif layout == "pickled":
        (directory / "adapter_model.safetensors").unlink()
        expected_model.save_pretrained(directory, safe_serialization=False)
    captioner = Captioner.from_pretrained(directory, precision="fp32")
    expected = tiny_vlm.generate_reference_tokens(expected_model, IMAGE, PROMPT, max_new_tokens=12)
    with expected_model.disable_adapter():
        assert (
            tiny_vlm.generate_reference_tokens(expected_model, IMAGE, PROMPT, max_new_tokens=12) != expected
        )
    actual = captioner.caption(IMAGE, prompt=PROMPT, max_new_tokens=12)
    assert actual == [captioner.backend.vocabulary.decode(expected)]


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("qwen2_5_vl", peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")),
        ("llava", peft.LoraConfig(r=2, target_modules=TARGETS, use_dora=True)),
        ("idefics3", peft.LoraConfig(target_modules=TARGETS, use_rslora=True, rank_pattern={"v_proj": 3})),
        ("idefics3", peft.LoraConfig(r=2, target_modules=TARGETS, modules_to_save=["connector"], bias="all")),
        ("idefics3", peft.LoraConfig(r=2, target_modules=TARGETS, init_lora_weights="pissa")),
        ("idefics3", peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[])),
        ("florence2", peft.LoraConfig(r=2, target_modules=[*TARGETS, "lm_head"])),
        ("blip", peft.LoraConfig(r=2, target_modules="all-linear")),
        # Gemma ties its input and output embeddings.
        ("gemma3", peft.LoraConfig(r=2, target_modules=TARGETS)),
        ("gemma3", peft.LoraConfig(r=2, target_modules=["lm_head"])),
        ("gemma3", peft.LoraConfig(r=2, target_modules=["embed_tokens"])),
        ("gemma3", peft.LoraConfig(r=2, target_modules=TARGETS, modules_to_save=["lm_head"])),
        ("gemma3", peft.LoraConfig(r=2, target_modules=TARGETS, trainable_token_indices=[6, 7])),
    ],
)
def test_peft_options_give_the_loss_of_peft_before_and_after_saving(tmp_path, model_type, config):
    base = tiny_vlm.write_model(tmp_path / "base", model_type)
    expected_model = write_adapter(tmp_path / "adapter", base, config)
    assert_same_loss(tmp_path / "adapter", expected_model).save(tmp_path / "saved")
    assert_same_loss(tmp_path / "saved", expected_model)


def test_an_adapter_with_added_tokens_brings_its_embeddings_and_tokenizer(base, tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<brand>"])
    expected_model = write_adapter(tmp_path / "adapter", base, vocabulary_size=len(tokenizer) + 3)
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert_same_loss(tmp_path / "adapter", expected_model).save(tmp_path / "saved")
    assert "<brand>" in assert_same_loss(tmp_path / "saved", expected_model).vocabulary.tokenizer.get_vocab()


@pytest.mark.parametrize(
    ("model_type", "renames"),
    [
        ("qwen2_5_vl", {".model.language_model.": ".model.", ".model.visual.": ".visual."}),
        ("llava", {".model.language_model.": ".language_model.model."}),
    ],
)
def test_an_adapter_with_the_weight_names_of_transformers_4_loads(tmp_path, model_type, renames):
    base = tiny_vlm.write_model(tmp_path / "base", model_type)
    config = peft.LoraConfig(r=2, target_modules=["o_proj", "qkv"])
    expected_model = write_adapter(tmp_path / "adapter", base, config)
    weights = load_file(path := tmp_path / "adapter/adapter_model.safetensors")
    for current, legacy in renames.items():
        weights = {name.replace(current, legacy): weight.clone() for name, weight in weights.items()}
    save_file(weights, path)
    assert_same_loss(tmp_path / "adapter", expected_model)


def test_an_adapter_on_an_encoder_decoder_model_is_merged(trained, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["c_fc"], fan_in_fan_out=True)
    expected_model = write_adapter(tmp_path / "adapter", trained.run / "model", config).merge_and_unload()
    decoder = load_backend(tmp_path / "adapter").model.decoder
    torch.testing.assert_close(decoder.state_dict(), expected_model.decoder.state_dict())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": None}, "Set base_model_name_or_path"),
        ({"base_model_name_or_path": "/no/such/model"}, "Cannot find the base model.*/no/such/model"),
        ({"base_model_name_or_path": "adapter"}, "leads back to the adapter"),
        ({"target_modules": [*TARGETS, "k_proj"]}, "missing adapter keys"),
        ({"target_modules": ["q_proj"]}, "unexpected adapter keys"),
        ({"r": 4}, "size mismatch"),
        ({"alora_invocation_tokens": [5]}, "Cannot merge the adapter"),
        ({"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 2}, "PromptTuningConfig"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused_with_the_reason(base, tmp_path, changes, message):
    write_adapter(tmp_path / "adapter", base)
    update_json(tmp_path / "adapter/adapter_config.json", **changes)
    with pytest.raises(UserError, match=message) as error:
        load_backend(tmp_path / "adapter")
    assert len(str(error.value)) < 1000


def test_an_adapter_is_tuned_further_and_its_base_cannot_change_on_resuming(
    base, cli, tmp_path, without_java
):
    write_adapter(adapter := tmp_path / "adapter", base)
    recipe = tiny_vlm.write_recipe(tmp_path, start_from=str(adapter), max_steps=2, max_new_tokens=4)
    assert (result := cli("train", recipe)).code == 0, result.err
    initial, tuned = (load_backend(path).model.state_dict() for path in (adapter, tmp_path / "run/model"))
    changed = [name for name in initial if not torch.equal(initial[name], tuned[name])]
    assert changed and all("text_model.layers" in name for name in changed)
    tiny_vlm.write_model(base, dtype=torch.bfloat16)
    assert "start_from was" in cli("train", recipe).err
