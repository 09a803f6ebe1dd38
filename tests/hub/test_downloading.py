"""A Hub id wherever a model is asked for."""

import sys
import threading
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from paracap.common.errors import UserError
from paracap.data.leakage import FILE_NAME
from paracap.models.loading import load_backend
from paracap.models.storage.snapshots import locate_model, pin_revision
from tests import tiny, tiny_vlm
from tests.adapters import update_json, write_adapter
from tests.hub.loopback_hub import DROP

NAME = "maker/model"
FILES = {"config.json": b"{}", "model.safetensors": b"first", FILE_NAME: b"seen"}
UNWANTED = dict.fromkeys(["code.py", "pytorch_model.bin", "onnx/config.json", "other.safetensors"], b"no")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_only_what_is_needed_is_fetched(hub):
    hub.add(NAME, FILES | UNWANTED)
    assert read_files(locate_model(NAME, weights=False)) == {"config.json": b"{}"}
    assert read_files(locate_model(NAME)) == FILES


def test_very_large_timeouts_are_clamped(hub, monkeypatch):
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setattr(constants, name, 10**9)
    hub.add(NAME, FILES)
    assert read_files(locate_model(NAME)) == FILES


def test_old_style_weights_are_fetched_where_there_are_no_others(hub):
    files = {"config.json": b"{}", "pytorch_model.bin": b"old"}
    hub.add(NAME, files | {"training_args.bin": b"no"})
    assert read_files(locate_model(NAME)) == files


def test_a_pinned_name_keeps_its_meaning_and_a_bare_one_follows(hub):
    repo = hub.add(NAME, FILES)
    name = pin_revision(NAME)
    assert name == f"{NAME}@{repo.commits[0].sha}"
    repo.commit("Train more", FILES | {"model.safetensors": b"second"})
    assert read_files(locate_model(name))["model.safetensors"] == b"first"
    assert read_files(locate_model(NAME))["model.safetensors"] == b"second"


def test_an_adapter_loads_on_its_pinned_base_revision_and_then_offline(hub, tmp_path, monkeypatch):
    base = Path(tiny_vlm.write_model(tmp_path / "base"))
    expected_model = write_adapter(adapter := tmp_path / "adapter", base).merge_and_unload()
    repo = hub.add("maker/base", read_files(base))
    update_json(
        adapter / "adapter_config.json", base_model_name_or_path="maker/base", revision=repo.commits[0].sha
    )
    repo.commit("Replace the weights", repo.files | {"model.safetensors": b"other"})
    hub.add(NAME, read_files(adapter))
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        torch.testing.assert_close(load_backend(NAME).model.state_dict(), expected_model.state_dict())


def test_a_cached_model_costs_one_request_or_none_and_shows_no_bar(hub, capsys, monkeypatch):
    sha = hub.add(NAME, FILES).commits[0].sha
    locate_model(NAME)
    hub.requested_routes.clear()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    locate_model(f"{NAME}@{sha}")
    assert hub.requested_routes == []
    locate_model(NAME)
    assert hub.requested_routes == ["resolve"]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("outage", ["offline", "dead", "silent", 500, DROP])
def test_a_cached_model_needs_no_hub(hub, monkeypatch, request, pauses, outage):
    sha = hub.add(NAME, FILES).commits[0].sha
    directory, over = locate_model(NAME), threading.Event()
    request.addfinalizer(over.set)
    if outage == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif outage == "dead":
        hub.shutdown()
        hub.server_close()
    else:
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
        fault = (lambda: over.wait(30) and None) if outage == "silent" else outage
        hub.faults = {route: [fault] * 100 for route in ("resolve", "info", "tree")}
        hub.repos[NAME].commit("Never seen", FILES)
    assert [locate_model(name) for name in (NAME, f"{NAME}@main", f"{NAME}@{sha}")] == [directory] * 3
    assert pauses == []


@pytest.mark.parametrize("small_files_cached", [False, True])
def test_weights_that_are_not_cached_are_explained_offline(hub, monkeypatch, small_files_cached):
    hub.add(NAME, FILES)
    if small_files_cached:
        pin_revision(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="not in the cache"):
        locate_model(NAME)


def test_a_download_that_breaks_off_is_explained(hub):
    hub.add(NAME, FILES)
    hub.faults["resolve"] = [None] + [DROP] * 100
    with pytest.raises(UserError, match="could not be downloaded"):
        locate_model(NAME)


def test_a_local_directory_named_like_the_owner_does_not_hide_the_hub(hub, tmp_path, monkeypatch):
    hub.add(NAME, FILES)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "maker").mkdir()
    assert read_files(locate_model(NAME)) == FILES
    with pytest.raises(UserError, match="There is no directory 'maker/typo', and no such model"):
        locate_model("maker/typo")
    (tmp_path / NAME).mkdir()
    assert locate_model(NAME) == tmp_path / NAME


@pytest.mark.parametrize(
    "name", ["./typo", "../typo", "~/no-such-model", "/typo", "runs/a/model", "runs/typo/"]
)
def test_what_can_only_be_a_path_is_not_sent_to_the_hub(hub, name):
    with pytest.raises(UserError, match=r"^There is no directory '.*'\.$"):
        locate_model(name)
    assert hub.requested_routes == []


def test_other_mistakes_are_named(hub):
    hub.add(NAME, FILES)
    hub.add("maker/empty")
    mistakes = {f"{NAME}@v9": "no revision 'v9'", "maker/empty": "no config.json", __file__: "is a file"}
    for name, message in mistakes.items():
        with pytest.raises(UserError, match=message):
            locate_model(name)


def test_a_recipe_captions_with_its_published_model(hub, cli, run, trained, tmp_path):
    cli("publish", run, "tester/captioner")
    name = f"tester/captioner@{hub.repos['tester/captioner'].commits[-1].sha}"
    recipe = tiny.write_recipe(tmp_path, data=trained.data, published=name)
    result = cli("caption", recipe, trained.data.parent / "000.png")
    assert result.code == 0 and tiny.TEXTS["red"] in result.out


def test_a_downloaded_model_knows_what_it_was_trained_on(cli, run, trained, without_java):
    cli("publish", run, "tester/captioner", "--hub_reveal_data")
    result = cli("evaluate", "tester/captioner", "--data", trained.data, "--split", "train")
    assert "12 by content" in result.out


def test_a_downloads_size_is_said_once(hub, caplog):
    hub.add(NAME, FILES | UNWANTED | {"model.safetensors": b"x" * 3_000_000})
    with caplog.at_level("INFO", "paracap"):
        locate_model(NAME)
        locate_model(NAME)
    assert caplog.text.count(f"Downloading {NAME}, once: 3 MB") == 1
