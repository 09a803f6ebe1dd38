"""Tuning vision-language models."""

import csv
import json
import re

import pytest
import torch
from safetensors.torch import load_file

from paracap import Captioner
from paracap.common.errors import UserError
from paracap.models.vision_language.backend import VisionLanguageBackend
from tests import tiny, tiny_vlm

pytestmark = pytest.mark.usefixtures("without_java")

TITLES = {"a {brace}": "the grass is green.", "plain": "two yellow birds sing."}


@pytest.fixture
def tune(cli, tmp_path):
    def run(name="run", model_type="idefics3", *, code=0, options=(), **keys):
        result = cli("train", tiny_vlm.write_recipe(tmp_path / name, model_type, **keys), *options)
        assert result.code == code, result.err
        result.directory = tmp_path / name / "run"
        return result

    return run


@pytest.fixture
def titled(tmp_path):
    """Every text depends on its title alone."""
    with (tmp_path / "shop.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "image", "title", "description", "split"])
        for n, split in enumerate(["train"] * 8 + ["validation", "validation", "test", "test"]):
            tiny.create_image("red", n).save(tmp_path / f"{n}.png")
            writer.writerow([f"sku{n}", f"{n}.png", *list(TITLES.items())[n % 2], split])
    return tmp_path / "shop.csv"


def test_a_prompt_takes_its_rows_cells_in_training_evaluation_and_captioning(cli, tune, titled, tmp_path):
    keys = {"max_steps": 120, "eval_steps": 120, "lora_rank": 0, "learning_rate": 0.005}
    run = tune(data=titled, options=["--prompt", "Sell {title}"], **keys).directory

    assert [row["caption"] for row in json.loads((run / "predictions-test.json").read_text())] == [
        *TITLES.values()
    ]
    assert json.loads(cli("evaluate", run, "--json").out)["bleu4"] == pytest.approx(100)
    rows = [json.loads(line) for line in cli("caption", run, "--data", titled, "--json").out.splitlines()]
    assert [(row["id"], row["prompt"], row["caption"]) for row in rows[:2]] == [
        (f"sku{n}", f"Sell {title}", text) for n, (title, text) in enumerate(TITLES.items())
    ]
    captioner, photo = Captioner.from_pretrained(run), tmp_path / "0.png"
    assert captioner.caption([photo], rows=[{"title": "plain"}]) == [TITLES["plain"]]
    with pytest.raises(UserError, match=r"takes \{title\} from a table"):
        captioner.caption(photo)


def test_a_missing_column_and_a_prompt_for_a_pair_are_refused(cli, tune, titled, trained):
    assert "Did you mean 'title'" in tune(data=titled, prompt="Sell {titel}", code=1).err
    assert "takes no prompt" in cli("caption", trained.run, titled.with_name("0.png"), "--prompt", "Hi").err
    assert "takes no prompt" in cli("train", trained.recipe, "--prompt", "Hi").err


@pytest.mark.parametrize("model_type", ["idefics3", "qwen2_5_vl", "gemma3", "blip", "git", "florence2"])
def test_the_cards_code_writes_the_same_with_no_paracap(tune, tmp_path, model_type, monkeypatch, capsys):
    run = tune(
        model_type=model_type, prompt="the", style=None, lora_rank=0, num_train_epochs=8, eval_steps=99
    ).directory
    tiny.create_image("red").save(photo := run / "model/photo.jpg")
    code = re.search(r"```python\n(.*?)```", (run / "model/README.md").read_text(), re.DOTALL)[1]
    monkeypatch.chdir(run / "model")
    exec(code, {})
    printed = capsys.readouterr().out
    assert "paracap" not in code
    assert "pipeline_tag: image-text-to-text\n" in (run / "model/README.md").read_text()
    assert "".join(printed.split()) == "".join(Captioner.from_pretrained(run).caption(photo)[0].split())


def test_lora_checkpoints_hold_adapters_alone_and_the_model_keeps_its_precision(tune, tmp_path):
    run = tune(dtype=torch.bfloat16, num_train_epochs=1).directory
    [checkpoint] = run.glob("checkpoint-*")
    assert [path.name for path in checkpoint.glob("*.safetensors")] == ["adapter_model.safetensors"]
    tuned, base = (
        load_file(directory / "model.safetensors") for directory in (run / "model", run.with_name("base"))
    )
    assert {name: weight.dtype for name, weight in tuned.items()} == dict.fromkeys(base, torch.bfloat16)
    changed = [name for name in base if not torch.equal(base[name], tuned[name])]
    assert changed and all("text_model.layers" in name for name in changed)
    assert Captioner.from_pretrained(checkpoint, precision="fp32").caption(
        tiny.create_image("red"), min_new_tokens=3
    )


def test_each_image_is_encoded_once_and_the_cache_changes_no_loss(tune, monkeypatch, tmp_path):
    monkeypatch.setenv("PARACAP_CACHE", str(tmp_path / "cache"))
    plain, encoded, encode = tune("plain", cache_features=False).directory, [], VisionLanguageBackend.encode
    monkeypatch.setattr(VisionLanguageBackend, "encode", lambda self, x: encoded.extend(x) or encode(self, x))
    assert tiny.read_losses(tune("cached").directory) == pytest.approx(tiny.read_losses(plain), abs=1e-5)
    assert sum(image["pixel_values"].std() > 0 for image in encoded) == 21


def test_the_self_critical_stage_raises_its_reward(tune, tmp_path):
    first = tune("first", num_train_epochs=12, lora_rank=0, learning_rate=0.003).directory
    keys = {"objective": "self-critical", "num_train_epochs": 20, "eval_steps": 99, "learning_rate": 0.003}
    keys |= {"kl_coef": 0.001}
    history = json.loads(
        (tune("second", start_from=str(first), **keys).directory / "history.json").read_text()
    )
    rewards = [entry["reward"] for entry in history if "reward" in entry]
    assert sum(rewards[-15:]) > sum(rewards[:15])
    first_kl, *_, last_kl = (entry["kl"] for entry in history if "kl" in entry)
    assert first_kl == pytest.approx(0, abs=1e-6) and last_kl > 1e-3


def test_a_run_is_set_beside_its_starting_model_and_a_constant_text(tune):
    result = tune(learning_rate=0, num_train_epochs=1)
    results = json.loads((result.directory / "results.json").read_text())
    assert results["baselines"]["constant"]["text"] in tiny.TEXTS.values()
    assert results["baselines"]["constant"]["scores"]["cider"] > results["test"]["cider"]
    assert "The untouched starting model" in result.out and "This run beats n" in result.out


def test_small_data_gets_enough_updates(cli, tmp_path):
    data, base = tiny.write_data(tmp_path / "data"), tiny_vlm.write_model(tmp_path / "base")
    options = [
        "--data",
        data,
        "--start_from",
        base,
        "--output_dir",
        tmp_path / "run",
        "--max_target_length",
        9,
    ]
    assert cli("train", "smolvlm", *options, "--eval_steps", 1000).code == 0
    assert json.loads((tmp_path / "run/results.json").read_text())["training"]["steps"] >= 100


def test_a_finished_run_can_be_given_more_epochs_and_keeps_what_it_had(tune):
    keys = {"lr_scheduler_type": "constant", "warmup_steps": 0}
    before = (tune(**keys).directory / "model/model.safetensors").read_bytes()
    longer = tune(options=["--num_train_epochs", 4], **keys).directory
    assert tiny.read_losses(longer) == tiny.read_losses(
        tune("unbroken", num_train_epochs=4, **keys).directory
    )
    assert (longer / "after-6-steps/model/model.safetensors").read_bytes() == before


def test_a_tuned_model_is_held_back_from_loops_and_an_untuned_one_writes_exactly(tune, tmp_path):
    tuned = Captioner.from_pretrained(tune().directory)
    untuned = Captioner.from_pretrained(tmp_path / "run/tiny.yaml")
    penalised = Captioner.from_pretrained(tiny_vlm.write_recipe(tmp_path / "own", trigram_penalty=1.0))

    penalties = [one.backend.resolve_decoding().trigram_penalty for one in (tuned, untuned, penalised)]
    assert penalties == [2.772, 0, 1.0]


def test_the_disk_estimate_is_near_what_a_lora_run_writes(tune, monkeypatch):
    estimates = []
    monkeypatch.setattr("paracap.training.preflight.require_space", lambda size, *_: estimates.append(size))
    run = tune(num_train_epochs=1, lora_rank=2, max_new_tokens=2).directory
    model_bytes = (run / "model/model.safetensors").stat().st_size
    assert 2 * model_bytes < estimates[0] < 3 * model_bytes
