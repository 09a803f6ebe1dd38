"""FSDP on two CPU processes, started by launchers/fsdp.yaml, against DDP."""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch

from paracap.common.errors import UserError
from paracap.common.locations import get_bundled_path
from paracap.training.sharding import should_shard
from tests import tiny, tiny_vlm
from tests.launching import ON_CPU, find_free_port

UNIT_COUNTS = {"encoder-decoder": 1, "vision-language": 3, "self-critical": 1}


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory, private_cache):
    directory = tmp_path_factory.mktemp("fsdp")
    # Each update has two passes, and the last of an epoch leaves one process idle.
    keys = {"global_batch_size": 3, "per_device_train_batch_size": 1, "per_device_eval_batch_size": 3}
    keys |= {"data": tiny.write_data(directory / "data", train=10, texts=2), "num_train_epochs": 2}
    keys |= {"max_new_tokens": 8, "adam_epsilon": 1e-3}  # A small epsilon would amplify rounding errors.
    self_critical = {"objective": "self-critical", "kl_coef": 0.1, "freeze_encoder": True}
    self_critical |= tiny.get_start_from_keys(directory / "encoder-decoder/ddp")
    vision_language = {
        "start_from": tiny_vlm.write_model(directory / "base"),
        "activation_checkpointing": True,
    }
    recipes = [
        tiny.write_recipe(directory / "encoder-decoder", **keys),
        tiny_vlm.write_recipe(directory / "vision-language", **keys, **vision_language),
        tiny.write_recipe(directory / "self-critical", **keys, **self_critical),
    ]
    options = [f"--config_file={get_bundled_path('launchers') / 'fsdp.yaml'}", "--num_processes=2"]
    options += ["--main_process_ip=127.0.0.1", f"--main_process_port={find_free_port()}"]
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "accelerate.commands.launch",
            *options,
            "-m",
            "tests.training.fsdp_worker",
            *recipes,
        ],
        cwd=Path(__file__).parents[2],
        env=os.environ | ON_CPU | {"PATH": str(directory)},  # Without Java, METEOR is skipped.
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    return directory


@pytest.mark.parametrize("kind", UNIT_COUNTS)
def test_fsdp_saves_resumes_and_scores_as_ddp_does(runs_directory, kind):
    fsdp, ddp = runs_directory / kind / "fsdp", runs_directory / kind / "ddp"

    shards = json.loads(fsdp.with_name("shards-0.json").read_text())
    assert 0.5 <= shards["local_share"] < 0.6 and shards["unit_count"] == UNIT_COUNTS[kind]
    assert len(tiny.read_losses(fsdp)) == 8 and tiny.read_losses(fsdp) == pytest.approx(
        tiny.read_losses(ddp), abs=1e-5
    )
    for name in ("predictions-validation.json", "predictions-test.json"):
        assert (fsdp / name).read_text() == (ddp / name).read_text()
    actual, expected = (json.loads((run / "results.json").read_text()) for run in (fsdp, ddp))
    for split, key in product(("validation", "test"), ("loss", "cider")):
        assert actual[split][key] == pytest.approx(expected[split][key], abs=1e-5)
    states = [torch.load(run / "checkpoint-8/optimizer.pt")["state"] for run in (fsdp, ddp)]
    assert all(any(state["exp_avg"].any() for state in by_index.values()) for by_index in states)
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-6)


def test_settings_that_fsdp_cannot_apply_are_refused(monkeypatch):
    monkeypatch.setattr("paracap.common.distributed.get_world_size", lambda: 2)
    assert should_shard(True, "sgd") and not should_shard(False, "adafactor")
    with pytest.raises(UserError, match="'optim' must be"):
        should_shard(True, "adafactor")
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "true")
    with pytest.raises(UserError, match="fsdp_cpu_ram_efficient_loading"):
        should_shard(False, "sgd")
