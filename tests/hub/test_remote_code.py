"""transformers can fetch kernels from the Hub, and does by default."""

import json
import os

import pytest
from transformers import PreTrainedModel

from paracap import Captioner
from paracap.config.model import ArchitectureSettings
from paracap.models.encoder_decoder.building import build_encoder_decoder
from tests import tiny


def is_using_kernels(model):
    return any(part.use_kernels for part in model.modules() if isinstance(part, PreTrainedModel))


def request_kernel(directory):
    path, kernel_config = directory / "config.json", {"attn_implementation": "kernels-community/flash-attn2"}
    config = json.loads(path.read_text())
    halves = {half: config[half] | kernel_config for half in ("encoder", "decoder") if half in config}
    path.write_text(json.dumps(config | kernel_config | halves))


@pytest.fixture(autouse=True)
def no_choice_made(monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)


def test_no_model_is_left_ready_to_download_kernels(build, run):
    assert not is_using_kernels(build().model)
    assert not is_using_kernels(Captioner.from_pretrained(run).backend.model)
    assert "USE_HUB_KERNELS" not in os.environ


def test_a_user_may_ask_for_them(build, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    assert is_using_kernels(build().model)


def test_a_checkpoint_cannot_ask_for_them(hub, run, tmp_path):
    pair = {"encoder": tiny.write_encoder(tmp_path / "vit", "vit")}
    pair["decoder"] = tiny.write_decoder(tmp_path / "gpt2", "gpt2")
    for directory in (run / "model", tmp_path / "vit", tmp_path / "gpt2"):
        request_kernel(directory)

    built = build_encoder_decoder(ArchitectureSettings(**pair), [], seed=0).backend.model

    assert built.encoder.config._attn_implementation == built.decoder.config._attn_implementation == "sdpa"
    assert Captioner.from_pretrained(run).caption(tiny.create_image("red")) == [tiny.TEXTS["red"]]
    assert hub.requested_routes == []
