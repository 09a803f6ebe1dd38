"""Training with `--push_to_hub`."""

import os
import signal
import threading

import pytest
from safetensors.numpy import load

from paracap import Captioner
from paracap.reporting.hub.publisher import Publisher
from tests import tiny, tiny_vlm
from tests.hub.loopback_hub import READ_TOKEN

pytestmark = pytest.mark.usefixtures("without_java")

NAME, FINAL = "tester/run", "Add the trained model and its card"
TIMEOUT_SECONDS = 30


@pytest.fixture
def recipe(tmp_path):
    """Saves at steps 1, 2 and 3, and each checkpoint prunes the one before."""
    return tiny.write_recipe(tmp_path, num_train_epochs=1, save_steps=1)


@pytest.fixture
def after_saving(monkeypatch):
    """Call a function with the publisher and the step, each time it has been handed a checkpoint."""

    def install(function):
        on_save = Publisher.on_save

        def on_save_with_hook(self, args, state, control, **kwargs):
            on_save(self, args, state, control, **kwargs)
            function(self, state.global_step)

        monkeypatch.setattr(Publisher, "on_save", on_save_with_hook)

    return install


def test_what_is_downloaded_captions_as_the_run_does(hub, cli, tmp_path, snippets, after_saving):
    after_saving(lambda publisher, step: publisher.upload.join())
    recipe = tiny.write_recipe(tmp_path, num_train_epochs=50, eval_steps=50, num_beams=2)
    result = cli("train", recipe, "--push_to_hub")

    repo = hub.repos[NAME]
    assert result.code == 0 and f"Published: {hub.url}/{NAME}" in result.out
    assert repo.private
    assert repo.messages == [*(f"Checkpoint at step {step}" for step in (50, 100, 150)), FINAL]
    assert set(repo.files) - set(repo.commits[1].files) == {"README.md", "recipe.yaml"}
    assert not list((tmp_path / "run").glob(".partial*"))

    images = sorted((tmp_path / "data").glob("*.png"))[:4]
    assert not (tmp_path / "hub-cache").exists()
    texts = Captioner.from_pretrained(NAME).caption(images)
    assert texts == Captioner.from_pretrained(tmp_path / "run").caption(images) == list(tiny.TEXTS.values())
    assert snippets(repo.files["README.md"].decode(), images[2]) == [texts[2]]
    assert cli("caption", f"{NAME}@{repo.commits[1].sha}", images[0]).code == 0


@pytest.mark.parametrize("options", [["--hub_model_id", NAME], ["--push_to_hub", "--dry_run"]])
def test_nothing_is_sent_unless_asked_for_nor_in_a_dry_run(hub, cli, recipe, tmp_path, options):
    assert (cli("train", recipe, *options).code, hub.requested_routes) == (0, [])
    assert (tmp_path / "run/model/README.md").exists() == ("--dry_run" not in options)


@pytest.mark.parametrize(
    ("files", "token", "message"), [({}, READ_TOKEN, "403"), ({"a": b""}, None, "not from")]
)
def test_token_and_repository_are_checked_before_training(
    hub, cli, recipe, tmp_path, monkeypatch, files, token, message
):
    hub.add(NAME, files)
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    result = cli("train", recipe, "--push_to_hub")
    assert result.code == 1 and message in result.err
    assert not list((tmp_path / "run").glob("checkpoint-*"))


def test_a_slow_push_does_not_block_training_and_outlives_its_checkpoint(
    hub, cli, recipe, tmp_path, after_saving
):
    trained, weights, pruned = threading.Event(), {}, []

    def record_step(publisher, step):
        weights[step] = (tmp_path / f"run/checkpoint-{step}/model.safetensors").read_bytes()
        if step == 3:
            trained.set()

    def wait_for_release():
        pruned.append(trained.wait(TIMEOUT_SECONDS) and not (tmp_path / "run/checkpoint-1").exists())

    after_saving(record_step)
    hub.faults["preupload"] = [wait_for_release]
    assert cli("train", recipe, "--push_to_hub").code == 0
    assert pruned == [True]
    assert hub.repos[NAME].messages == ["Checkpoint at step 1", FINAL]
    assert hub.repos[NAME].commits[1].files["model.safetensors"] == weights[1] != weights[3]


def test_a_failed_checkpoint_is_reported_and_the_run_continues(hub, cli, recipe, after_saving):
    after_saving(lambda publisher, step: publisher.upload.join())
    hub.faults["commit"] = [500] * 4
    result = cli("train", recipe, "--push_to_hub")
    assert result.code == 0
    assert (
        "Could not push checkpoint-1" in result.err
        and "Not pushed: the checkpoints of steps 1." in result.err
    )
    assert hub.repos[NAME].messages == ["Checkpoint at step 2", "Checkpoint at step 3", FINAL]


def test_a_failed_final_push_still_prints_the_scores_and_a_rerun_finishes_it(hub, cli, recipe, tmp_path):
    hub.faults["commit"] = [500] * 100
    for _ in range(2):
        result = cli("train", recipe, "--push_to_hub")
        assert result.code == 1 and "CIDEr-D" in result.out and "Published" not in result.out
        assert result.err.endswith(f"paracap publish {tmp_path / 'run'} {NAME}\n")
    hub.faults.clear()
    result = cli("train", recipe, "--push_to_hub")
    assert result.code == 0 and "already finished" in result.err
    assert hub.repos[NAME].messages == [FINAL]
    assert load(hub.repos[NAME].files["model.safetensors"])


def test_a_signal_publishes_nothing_more_and_the_run_resumes(hub, cli, recipe, after_saving):
    uploading, stopped, uploads = threading.Event(), threading.Event(), []

    def wait_for_release():
        uploading.set()
        stopped.wait(TIMEOUT_SECONDS)

    def send_signal(publisher, step):
        if step == 1:
            uploads.append(publisher.upload)
            assert uploading.wait(TIMEOUT_SECONDS)
            os.kill(os.getpid(), signal.SIGTERM)

    after_saving(send_signal)
    hub.faults["store"] = [wait_for_release]
    assert cli("train", recipe, "--push_to_hub").code == 128 + signal.SIGTERM
    assert uploads[0].is_alive()
    stopped.set()
    uploads[0].join()
    assert hub.repos[NAME].messages == []

    assert cli("train", recipe, "--push_to_hub").code == 0
    assert hub.repos[NAME].messages == ["Checkpoint at step 3", FINAL]


def test_training_again_does_not_overwrite_a_finished_model_with_checkpoints(hub, cli, recipe, tmp_path):
    cli("train", recipe, "--push_to_hub")
    before = len(hub.repos[NAME].messages)
    result = cli("train", recipe, "--push_to_hub", "--hub_model_id", NAME, "--output_dir", tmp_path / "again")
    assert result.code == 0
    assert set(hub.repos[NAME].messages[before:]) <= {FINAL}


def test_checkpoints_are_spaced_out_to_stay_within_a_budget(
    hub, cli, tmp_path, trained, after_saving, monkeypatch
):
    size = (trained.run / "model/model.safetensors").stat().st_size
    monkeypatch.setattr("paracap.reporting.hub.publisher.MAX_CHECKPOINT_BYTES", int(2.5 * size))
    after_saving(lambda publisher, step: publisher.upload and publisher.upload.join())
    assert cli("train", tiny.write_recipe(tmp_path, save_steps=1), "--push_to_hub").code == 0
    assert hub.repos[NAME].messages == ["Checkpoint at step 3", "Checkpoint at step 6", FINAL]


def test_a_vision_language_model_is_pushed_whole_with_its_prompt(hub, cli, tmp_path, snippets, after_saving):
    after_saving(lambda publisher, step: publisher.upload.join())
    recipe = tiny_vlm.write_recipe(tmp_path, prompt="the", num_train_epochs=6, eval_steps=9)
    assert cli("train", recipe, "--push_to_hub", "--hub_model_id", NAME).code == 0

    photo, repo = tmp_path / "data/000.png", hub.repos[NAME]
    written = Captioner.from_pretrained(tmp_path / "run").caption(photo)
    assert len(repo.messages) > 2 and not any(str(tmp_path).encode() in file for file in repo.files.values())
    assert Captioner.from_pretrained(NAME).caption(photo) == written
    assert snippets(repo.files["README.md"].decode(), photo) == written * 2  # transformers, then paracap.
