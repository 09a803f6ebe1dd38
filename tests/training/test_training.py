import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from tqdm import tqdm
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoTokenizer

from paracap import Captioner
from paracap.config.loading import load_recipe
from paracap.data.images import read_image
from paracap.models.encoder_decoder.backend import EncoderDecoderBackend
from paracap.training import progress
from paracap.training.trainer import CaptionTrainer
from tests import tiny


def test_a_run_directory_holds_a_model_that_plain_transformers_reads_alike(trained):
    model_directory = trained.run / "model"
    model, tokenizer = (
        AutoModelForImageTextToText.from_pretrained(model_directory),
        AutoTokenizer.from_pretrained(model_directory),
    )
    predictions = json.loads((trained.run / "predictions-test.json").read_text())
    images = [read_image(path) for path in sorted(trained.data.parent.glob("*.png"))[-5:]]

    tokens = model.generate(
        **AutoImageProcessor.from_pretrained(model_directory)(images, return_tensors="pt")
    )

    texts = [text.strip() for text in tokenizer.batch_decode(tokens, skip_special_tokens=True)]
    assert type(model).__name__ == "VisionEncoderDecoderModel"
    assert texts == [row["caption"] for row in predictions] == [*tiny.TEXTS.values(), tiny.TEXTS["red"]]


def test_accumulation_changes_neither_loss_nor_update(train):
    keys = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.1}  # Adam would hide a scaled gradient.
    whole, pieces = train("whole", **keys), train("pieces", per_device_train_batch_size=1, **keys)

    assert whole.losses() == pytest.approx(pieces.losses(), abs=1e-5)
    torch.testing.assert_close(whole.weights(), pieces.weights())


def test_the_training_loss_is_the_mean_over_tokens(train, cli):
    run = train(learning_rate=0, global_batch_size=10, per_device_train_batch_size=3, num_train_epochs=1)
    evaluated = json.loads(
        cli("evaluate", run.directory, "--data", train.data, "--split", "train", "--json").out
    )
    assert run.losses() == pytest.approx([evaluated["loss"]], abs=1e-5)


def test_evaluation_figures_do_not_move_with_batch_size(trained, cli, without_java):
    one, three = (
        json.loads(cli("evaluate", trained.run, "--data", trained.data, "--batch_size", size, "--json").out)
        for size in (1, 3)
    )
    recorded = json.loads((trained.run / "results.json").read_text())["test"]
    for key in ("loss", "shuffled_loss", "cider", "images"):
        assert one[key] == pytest.approx(three[key], rel=1e-4) == pytest.approx(recorded[key], rel=1e-4)


def test_predict_gives_the_test_results_of_the_evaluate_command(train, cli, monkeypatch):
    """Training is in bf16, and validates without generation. A test batch is outside the loss sample."""
    monkeypatch.setattr("paracap.evaluation.predicting.MIN_SAMPLE_SIZE", 2)
    datasets, predict = [], CaptionTrainer.predict
    monkeypatch.setattr(CaptionTrainer, "predict", lambda self, x: datasets.append(x) or predict(self, x))
    keys = {"precision": "bf16", "predict_with_generate": False, "metric_for_best_model": "loss"}
    run = train(per_device_eval_batch_size=2, **keys)

    options = ["--data", train.data, "--batch_size", 2, "--cache_features", "false", "--json"]
    expected = json.loads(cli("evaluate", run.directory, *options).out)

    assert list(map(len, datasets)) == [5]
    for key in ("loss", "shuffled_loss", "cider", "bleu1", "cut_off", "intervals", "precision", "decoding"):
        assert run.read("results.json")["test"][key] == expected[key]


def test_a_model_that_ignores_the_image_is_called_out(train, trained):
    assert "ignores the image" in train(learning_rate=0).out
    seeing = json.loads((trained.run / "results.json").read_text())["test"]
    assert seeing["shuffled_loss"] > 2 * seeing["loss"]
    assert "image_ignored" not in seeing["notes"]


def test_truncated_texts_are_counted(train):
    run = train(max_target_length=2, num_train_epochs=3)
    assert "20 of 20 training texts are truncated at 2 tokens" in run.err
    assert run.read("results.json")["training"].items() >= {"texts": 20, "truncated_texts": 20}.items()


def test_new_layers_have_their_own_learning_rate(train, tmp_path):
    decoder = tiny.write_decoder(tmp_path / "gpt2", "gpt2")
    keys = {"decoder": decoder, "decoder_config": {}, "learning_rate": 0}
    still, moved = (
        train("still", **keys).weights(),
        train("moved", new_layers_learning_rate=0.01, **keys).weights(),
    )

    changed = {
        name for name in still if name.startswith("decoder.") and not torch.equal(still[name], moved[name])
    }
    assert changed == {name for name in still if "cross" in name}


def test_the_best_checkpoint_is_exported_whole_and_early_stopping_ends_the_run(train, tmp_path):
    rows = [json.loads(line) for line in train.data.read_text().splitlines()]
    for row in rows:  # Learning the training texts soon makes this one less likely.
        row["text"] = "QZ#" if row["split"] == "validation" else row["text"]
    train.data.write_text("\n".join(map(json.dumps, rows)))
    encoder = {"encoder": tiny.write_encoder(tmp_path / "vit", "vit"), "encoder_config": {}}

    run = train(num_train_epochs=50, metric_for_best_model="loss", early_stopping_patience=2, **encoder)

    losses = {entry["step"]: entry["eval_loss"] for entry in run.read("history.json") if "eval_loss" in entry}
    best = min(losses, key=losses.get)
    assert list(losses)[-3] == best
    assert sorted(path.name for path in run.directory.glob("checkpoint-*")) == sorted(
        f"checkpoint-{step}" for step in (best, max(losses))
    )
    torch.testing.assert_close(run.weights(), run.weights(f"checkpoint-{best}"), rtol=0, atol=0)
    assert run.read("results.json")["validation"]["loss"] == losses[best]


def test_cached_features_train_to_the_same_weights(train):
    cached, plain = (
        train("cached", freeze_encoder=True),
        train("plain", freeze_encoder=True, cache_features=False),
    )
    assert cached.losses() == pytest.approx(plain.losses(), abs=1e-5)


@pytest.mark.parametrize("key", ["patch_dropout", "feature_dropout", "token_dropout"])
def test_dropout_keys_change_the_training_loss_and_not_validation(train, key):
    plain, noisy = train("plain", learning_rate=0), train("noisy", learning_rate=0, **{key: 0.5})

    assert plain.losses() != noisy.losses()
    assert plain.read("results.json")["validation"] == noisy.read("results.json")["validation"]


def test_activation_checkpointing_changes_nothing(train):
    assert train("a", activation_checkpointing=True).losses() == pytest.approx(train("b").losses(), abs=1e-6)


def test_lora_is_merged_into_a_plain_model(train, tmp_path):
    decoder = tiny.write_decoder(tmp_path / "gpt2", "gpt2")
    run = train(decoder=decoder, decoder_config={}, lora_rank=2, max_predict_samples=0, num_train_epochs=4)

    base, weights = load_file(f"{decoder}/model.safetensors"), run.weights()
    update = weights["decoder.transformer.h.0.mlp.c_fc.weight"] - base["transformer.h.0.mlp.c_fc.weight"]
    assert torch.linalg.matrix_rank(update, atol=1e-5) == 2
    assert torch.equal(weights["decoder.transformer.wte.weight"], base["transformer.wte.weight"])
    assert not any(
        "lora" in name for name in [*weights, *(path.name for path in (run.directory / "model").iterdir())]
    )
    results, history = run.read("results.json"), run.read("history.json")
    losses = {entry["step"]: entry["eval_loss"] for entry in history if "eval_loss" in entry}
    unmerged = losses[results["training"]["best_step"]]
    assert results["validation"]["loss"] == pytest.approx(unmerged, abs=1e-4)


def test_removed_positions_stay_removed_and_the_model_cannot_tell_where_things_are(train):
    first = train("first", encoder_positions=False)
    second = train("second", **tiny.get_start_from_keys(first.directory))

    backend = Captioner.from_pretrained(second.directory, device="cpu").backend
    pixels = torch.randn(1, 3, tiny.SIDE, tiny.SIDE)
    torch.testing.assert_close(
        *(tiny.compute_hidden_states(backend, x)[:, 0] for x in (pixels, pixels.roll(8, dims=3)))
    )


def test_self_critical_training_raises_the_reward(train):
    first = train("first", num_train_epochs=14)
    keys = {"objective": "self-critical", "learning_rate": 3e-3, "num_train_epochs": 50, "eval_steps": 150}
    second = train("second", **tiny.get_start_from_keys(first.directory), **keys)

    rewards = [entry["reward"] for entry in second.read("history.json") if "reward" in entry]
    assert sum(rewards[-15:]) > 1.5 * sum(rewards[:15])


def test_training_turns_off_the_attention_that_compiles_for_each_length(train):
    torch.backends.cuda.enable_cudnn_sdp(True)
    train(max_steps=1)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_dry_run_estimates_and_writes_nothing(train):
    run = train(dry_run=True, num_train_epochs=100)
    assert all(words in run.out for words in ("300 updates", "Memory: ", "Disk: "))
    assert [path.name for path in run.directory.parent.iterdir()] == ["tiny.yaml"]


def test_a_run_says_whether_it_met_the_expected_scores(train):
    run = train(expected={"cider": 900, "bleu1": 1, "meteor": 5}, tolerance=1)
    assert {key: entry["met"] for key, entry in run.read("results.json")["expected"].items()} == {
        "cider": False,
        "bleu1": True,
        "meteor": None,
    }
    assert "Expected CIDEr-D 900, within 1: NOT met" in run.out


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_on_a_gpu_learns_and_decodes_as_the_cpu_does(train, precision):
    run = train(
        precision=precision,
        num_train_epochs=60,
        eval_steps=90,
        data=tiny.write_data(train.data.parent / "one"),
    )
    images = list(map(tiny.create_image, tiny.TEXTS))
    on_gpu, on_cpu = (
        Captioner.from_pretrained(run.directory, device=device).caption(images, num_beams=2)
        for device in ("cuda", "cpu")
    )
    assert on_gpu == on_cpu == list(tiny.TEXTS.values())


def test_expected_scores_are_not_checked_on_other_data(train, cli, tmp_path):
    recipe = tiny.write_recipe(tmp_path / "other", expected={"cider": 900})
    assert "Expected" not in cli("train", recipe, "--data", train.data).out
    assert "expected" not in json.loads((tmp_path / "other/run/results.json").read_text())


def test_a_batch_larger_than_the_data_takes_one_pass(train, monkeypatch):
    passes, compute_loss = [], CaptionTrainer.compute_loss
    monkeypatch.setattr(
        CaptionTrainer, "compute_loss", lambda *a, **k: passes.append(1) or compute_loss(*a, **k)
    )
    assert train("huge", global_batch_size=1_000_000).losses() == train(global_batch_size=10).losses()
    assert len(passes) == 4


def test_a_house_style_keeps_its_paragraph_breaks(train, tmp_path):
    table = tiny.write_data(tmp_path / "style")
    table.write_text(table.read_text().replace("here. it", r"here.\n\nit"))
    run = train(data=table, num_train_epochs=50, eval_steps=150)
    assert run.read("predictions-test.json")[0]["caption"] == "a red box sits here.\n\nit is small."


@pytest.mark.parametrize("config", ["flagged", "absent"])
def test_a_starting_checkpoint_cannot_drop_the_trigram_penalty(train, trained, tmp_path, config):
    file = shutil.copytree(trained.run / "model", tmp_path / "start") / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"_from_model_config": True}))
    if config == "absent":
        file.unlink()
    run = train(trigram_penalty=1.386, **tiny.get_start_from_keys(file.parent))
    assert run.read("results.json")["test"]["decoding"]["trigram_penalty"] == 1.386
    assert Captioner.from_pretrained(run.directory).backend.resolve_decoding().trigram_penalty == 1.386


def test_encoding_is_counted_once_in_the_estimates(train, monkeypatch):
    bars = []
    monkeypatch.setattr(
        progress, "create_progress_bar", lambda _, **size: bars.append(size) or tqdm(disable=True)
    )
    train(freeze_encoder=True, num_train_epochs=4)
    assert [(bar["initial"], bar["total"]) for bar in bars] == [(0, 3), (3, 12)]

    encoded, encode = [], EncoderDecoderBackend.encode
    monkeypatch.setattr(EncoderDecoderBackend, "encode", lambda self, x: encoded.append(1) or encode(self, x))
    monkeypatch.setattr(
        "paracap.training.dry_run.time", SimpleNamespace(perf_counter=lambda: 60.0 * len(encoded))
    )
    out = train("dry", dry_run=True, freeze_encoder=True, num_train_epochs=100, seed=1).out
    assert "Training: about 3.0 minutes (300 updates" in out


def test_a_recipes_description_of_its_own_data_does_not_follow_it_to_other_data():
    assert "Flickr8k" in load_recipe("siglip-transformer").description
    assert load_recipe("siglip-transformer", {"data": "my-photos"}).description == ""
