"""Real processes: several of them at once, and killed ones."""

import json
import multiprocessing
import os
import random
import signal
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

from paracap.cli.main import main
from paracap.common.locations import get_bundled_path
from paracap.training import checkpoints
from tests import tiny, tiny_vlm
from tests.launching import finish, launch_processes

KILLS = int(os.environ.get("PARACAP_TEST_KILLS", "4"))


def launch_two_processes(recipe, script=None):
    return launch_processes(2, script or get_bundled_path("run_captioning.py"), recipe)


@pytest.mark.parametrize(
    "streamed", [False, True], ids=["indexed, trained encoder", "streamed, cached features"]
)
def test_two_processes_match_one(train, tmp_path, streamed):
    keys = {"data": tiny.write_shards(tmp_path / "shards", train.data) if streamed else train.data}
    # The last batch leaves one process idle.
    keys |= {"global_batch_size": 3, "per_device_eval_batch_size": 2}
    keys |= {"freeze_encoder": streamed, "activation_checkpointing": not streamed}
    keys |= {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
    out = finish(
        launch_two_processes(tiny.write_recipe(tmp_path / "two", per_device_train_batch_size=1, **keys))
    )
    one, two = train(**keys), tmp_path / "two" / "run"

    assert json.loads((two / "environment.json").read_text())["hardware"]["processes"] == 2
    assert tiny.read_losses(two) == pytest.approx(one.losses(), abs=1e-5)
    predictions = json.loads((two / "predictions-test.json").read_text())
    assert len({row["image_id"] for row in predictions}) == len(predictions) == 5
    assert predictions == one.read("predictions-test.json")
    results = json.loads((two / "results.json").read_text())
    assert results["test"]["loss"] == pytest.approx(one.read("results.json")["test"]["loss"], abs=1e-5)
    assert results["training"]["texts"] == 20
    assert out.count("Kept step") == 1


TRAIN_THEN_LIST_THREADS = f"""
import pathlib, runpy
runpy.run_path({str(get_bundled_path("run_captioning.py"))!r}, run_name="__main__")
print("threads:", [name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads thread names from /proc")
def test_a_finished_run_leaves_no_communication_thread_to_abort_its_exit(train, tmp_path):
    (tmp_path / "script.py").write_text(TRAIN_THEN_LIST_THREADS)
    recipe = tiny.write_recipe(tmp_path / "two", data=train.data, max_steps=1)
    out = finish(launch_two_processes(recipe, tmp_path / "script.py"))

    assert out.count("threads:") == 2
    assert "gloo" not in out


def test_sigterm_stops_every_process_at_one_saved_step_and_one_process_can_resume(train, tmp_path):
    keys = {
        "num_train_epochs": 30,
        "eval_steps": 1000,
        "save_steps": 5,
        "optim": "sgd",
        "learning_rate": 0.02,
    }
    process = launch_two_processes(tiny.write_recipe(tmp_path / "run", data=train.data, **keys))
    while not checkpoints.list_steps(tmp_path / "run" / "run"):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    process.terminate()
    _, err = process.communicate(timeout=120)

    (step,) = checkpoints.list_steps(tmp_path / "run" / "run")[-1:]
    assert process.returncode != 0
    assert f"Saved checkpoint-{step}." in err
    assert train(**keys).losses() == pytest.approx(train("unbroken", **keys).losses(), abs=1e-4)


def start_training(recipe):
    """Forked from a server that has done the imports, so that a kill lands in the run and not in them."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["run_captioning", "paracap.data.sources.shards", "transformers.models.vit.modeling_vit"]
    )
    process = context.Process(target=main, args=(["train", str(recipe)],))
    process.start()
    return process


def wait_until(condition, process):
    while process.is_alive() and not condition():
        time.sleep(0.0005)


@pytest.mark.parametrize("kind", ["indexed", "streamed", "self-critical"])
def test_a_run_killed_again_and_again_ends_with_an_unbroken_runs_weights(train, tmp_path, kind):
    keys = {"random_crop": 0.7, "random_flip": True, "color_jitter": 0.2, "save_steps": 2}
    keys |= {
        "num_train_epochs": 2 * KILLS,
        "data": train.data,
        "decoder_config": tiny.RECIPE["decoder_config"] | {"resid_pdrop": 0.2},
    }
    if kind == "streamed":
        keys["data"] = tiny.write_shards(tmp_path / "shards", train.data)
    if kind == "self-critical":
        keys |= tiny.get_start_from_keys(train("first", num_train_epochs=14).directory)
        keys |= {"objective": "self-critical", "learning_rate": 1e-3, "kl_coef": 0.1}
    unbroken, draw = train("unbroken", **keys), random.Random(0)
    recipe, directory = tiny.write_recipe(tmp_path / "killed", **keys), tmp_path / "killed" / "run"

    def list_partial_checkpoints():
        return {path for path in directory.glob(".partial-*") if path.is_dir() and len(path.name) > 20}

    mid_save = 0
    for kill in range(KILLS):
        stale, process = list_partial_checkpoints(), start_training(recipe)
        wait_until(lambda: list_partial_checkpoints() - stale, process)  # noqa: B023
        if kill % 2:
            wait_until(lambda: not list_partial_checkpoints(), process)
        time.sleep(draw.uniform(0, 0.1 if kill % 2 else 0.01))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        mid_save += bool(list_partial_checkpoints())
    resumed = train("killed", **keys)

    last = f"checkpoint-{6 * KILLS}/model.safetensors"
    assert mid_save
    assert "Resuming" in resumed.err
    assert (directory / last).read_bytes() == (unbroken.directory / last).read_bytes()
    assert resumed.losses() == unbroken.losses()
    assert resumed.read("predictions-test.json") == unbroken.read("predictions-test.json")
    assert not list(directory.rglob(".partial-*"))


def test_a_vision_language_run_that_is_killed_or_on_two_processes_ends_with_the_same_weights(
    cli, train, tmp_path
):
    keys = {"data": train.data, "start_from": tiny_vlm.write_model(tmp_path / "base"), "num_train_epochs": 8}
    keys |= {"global_batch_size": 3, "optim": "sgd", "learning_rate": 0.1}
    recipes = {name: tiny_vlm.write_recipe(tmp_path / name, **keys) for name in ("one", "two", "killed")}
    finish(launch_two_processes(recipes["two"]))
    process = start_training(recipes["killed"])
    wait_until(lambda: checkpoints.list_steps(tmp_path / "killed/run"), process)
    process.kill()
    process.join()
    assert "Resuming" in cli("train", recipes["killed"]).err and cli("train", recipes["one"]).code == 0

    last = {
        name: load_file(tmp_path / name / "run/checkpoint-32/adapter_model.safetensors") for name in recipes
    }
    torch.testing.assert_close(last["killed"], last["one"], rtol=0, atol=0)
    torch.testing.assert_close(last["two"], last["one"], rtol=1e-3, atol=1e-4)
