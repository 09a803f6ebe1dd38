"""`paracap publish`, through the real client."""

import json
import os
import shlex
import subprocess
import sys
import threading

import pytest
import yaml
from huggingface_hub import constants

from paracap.config.loading import load_recipe
from paracap.data.leakage import FILE_NAME
from paracap.reporting.hub.contents import ADAPTER_FILES
from paracap.reporting.hub.usage import NAME_LINE
from tests import tiny
from tests.hub.loopback_hub import DROP, READ_TOKEN, TOKEN

NAME = "tester/captioner"
MODEL_FILES = {
    *("config.json", "generation_config.json", "preprocessor_config.json", "model.safetensors"),
    *("tokenizer.json", "tokenizer_config.json"),
}


def filter_visible(files):
    return {name for name in files if not name.startswith(".")}


def test_only_the_allow_list_is_pushed_with_no_paths_or_tokens(hub, cli, run, trained, tmp_path):
    strays = ["optimizer.pt", "pytorch_model.bin", "photo.png", ".env", "notes.txt", "keys.json", "code.py"]
    for name in [*strays, "adapters.safetensors"]:
        (run / name).write_text(TOKEN)
        (run / "model" / name).write_text(TOKEN)
    config = json.loads((run / "model/config.json").read_text())
    config["encoder"]["_name_or_path"] = str(tmp_path)
    (run / "model/config.json").write_text(json.dumps(config))
    tokenizer = json.loads((run / "model/tokenizer_config.json").read_text())
    remembered = {"vocab_file": str(tmp_path / "vocab.txt"), "token": TOKEN}
    (run / "model/tokenizer_config.json").write_text(json.dumps(tokenizer | remembered))

    result = cli("publish", run, NAME)

    files = hub.repos[NAME].files
    assert (result.code, result.out) == (0, f"{hub.url}/{NAME}\n")
    assert filter_visible(files) == {*MODEL_FILES, "README.md", "recipe.yaml"}
    assert files["model.safetensors"] == (run / "model/model.safetensors").read_bytes()
    assert json.loads(files["tokenizer_config.json"]) == tokenizer
    assert str(trained.data) in (run / "recipe.yaml").read_text()
    for secret in (TOKEN, str(tmp_path.parent)):
        assert [name for name, content in files.items() if secret.encode() in content] == []


def test_the_published_recipe_differs_only_in_its_paths(hub, cli, run, tmp_path):
    paths = {
        "image_dir": "C:\\Users\\me",
        "also_evaluate": ["coco", "/home/me/more"],
        "encoder": "/models/vit",
    }
    (run / "recipe.yaml").write_text(
        yaml.safe_dump(yaml.safe_load((run / "recipe.yaml").read_text()) | paths)
    )
    cli("publish", run, NAME)
    (tmp_path / "public.yaml").write_bytes(hub.repos[NAME].files["recipe.yaml"])
    public, own = (
        load_recipe(str(path)).model_dump() for path in (tmp_path / "public.yaml", run / "recipe.yaml")
    )
    assert {key: value for key, value in public.items() if value != own[key]} == {
        "data": "path/to/data",
        "image_dir": "path/to/image_dir",
        "also_evaluate": ["coco", "path/to/also_evaluate"],
        "encoder": "path/to/encoder",
    }


@pytest.mark.parametrize(("options", "private"), [([], True), (["--hub_private_repo", "false"], False)])
def test_a_new_repository_is_private_unless_asked(hub, cli, run, options, private):
    assert cli("publish", run, "captioner", *options).code == 0
    assert hub.repos[NAME].private is private


def test_an_existing_public_repository_needs_consent(hub, cli, run):
    repo = hub.add(NAME, private=False)
    result = cli("publish", run, NAME)
    assert (result.code, repo.messages) == (1, [])
    assert "--hub_private_repo false" in result.err
    assert cli("publish", run, NAME, "--hub_private_repo", "false").code == 0


def test_another_model_is_replaced_only_on_request_and_then_entirely(hub, cli, run):
    repo = hub.add(NAME, {"config.json": b"{}", "pytorch_model.bin": b"old", "LICENSE": b"terms"})
    refused = cli("publish", run, NAME)
    assert (refused.code, repo.messages, hub.storage) == (1, [], {})
    assert cli(*shlex.split(refused.err.partition(": paracap ")[2])).code == 0
    assert filter_visible(repo.files) == {*MODEL_FILES, "README.md", "recipe.yaml", "LICENSE"}


def test_another_run_of_paracap_is_not_overwritten(hub, cli, run):
    cli("publish", run, NAME)
    (run / "recipe.yaml").write_text((run / "recipe.yaml").read_text().replace("\nseed: 42", "\nseed: 43"))
    assert "not from this run" in cli("publish", run, NAME).err
    assert len(hub.repos[NAME].messages) == 1


def test_publishing_again_keeps_edits_on_both_sides(hub, cli, run):
    cli("publish", run, NAME)
    repo, card = hub.repos[NAME], run / "model/README.md"
    repo.private = False
    repo.commit("Add notes", repo.files | {"NOTES.md": b"mine"})
    assert cli("publish", run, NAME).code == 0
    assert repo.messages[-1] == "Add notes"
    card.write_text(card.read_text() + "\nAn addition.\n")
    assert cli("publish", run, NAME).code == 0
    assert repo.files["README.md"].endswith(b"An addition.\n") and repo.files["NOTES.md"] == b"mine"


@pytest.mark.parametrize("fault", [429, 500, DROP])
@pytest.mark.parametrize("route", ["create", "store", "validate", "commit"])
def test_a_transient_failure_is_retried(hub, cli, run, pauses, route, fault):
    hub.faults[route] = [fault]
    assert cli("publish", run, NAME).code == 0
    assert len(hub.repos[NAME].messages) == len(pauses) == 1
    assert hub.repos[NAME].files["model.safetensors"] == (run / "model/model.safetensors").read_bytes()


def test_the_hubs_retry_after_is_respected(hub, cli, run, pauses):
    hub.faults["commit"] = [429] * 3
    assert cli("publish", run, NAME).code == 0
    assert pauses == [7, 7, 15]


@pytest.mark.parametrize("fault", [401, 403, 429, 500, DROP])
@pytest.mark.parametrize("route", ["store", "commit"])
def test_a_permanent_failure_names_the_command_that_finishes_the_push(hub, cli, run, pauses, route, fault):
    hub.faults[route] = [fault] * 100
    result = cli("publish", run, NAME, "--hub_private_repo", "false")
    assert (result.code, result.out, hub.repos[NAME].messages) == (1, "", [])
    error = result.err.partition("error: ")[2]
    assert ("disconnected" if fault == DROP else str(fault)) in error
    assert "secret" not in error and TOKEN not in result.err
    assert bool(pauses) == (fault not in (401, 403))

    hub.faults.clear()
    assert cli(*shlex.split(error.partition("To publish it: paracap ")[2])).code == 0
    assert "model.safetensors" in hub.repos[NAME].files


@pytest.mark.parametrize(
    ("token", "name", "message"),
    [
        ("", NAME, "There is no Hub token"),
        ("expired", NAME, "401"),
        (READ_TOKEN, NAME, "403"),
        (TOKEN, "others/captioner", "Check the owner"),
        (TOKEN, "tester/a b", "alphanumeric"),
    ],
)
def test_a_bad_token_or_name_is_explained_at_once(hub, cli, run, monkeypatch, pauses, token, name, message):
    monkeypatch.setenv("HF_TOKEN", token)
    result = cli("publish", run, name)
    assert (result.code, hub.repos, pauses) == (1, {}, [])
    assert message in result.err


def test_offline_mode_is_named_as_the_cause(cli, run, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in cli("publish", run, NAME).err


@pytest.mark.parametrize("missing", ["results.json", "model/model.safetensors", "model/config.json"])
def test_an_unfinished_or_damaged_run_creates_nothing(hub, cli, run, missing):
    (run / missing).unlink()
    assert (cli("publish", run, NAME).code, hub.requested_routes) == (1, [])


def test_publishing_imports_no_torch(hub, run, tmp_path):
    code = (
        "import sys; from paracap.cli.main import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    )
    settings = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path),
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_OFFLINE": "0",
    }
    subprocess.run([sys.executable, "-c", code, "publish", run, NAME], env=os.environ | settings, check=True)
    assert "model.safetensors" in hub.repos[NAME].files


def test_a_run_of_format_1_is_published_and_captions_from_the_hub(hub, cli, format_1):
    assert cli("publish", format_1 / "finished-run", NAME).code == 0
    assert cli("caption", NAME, format_1 / "pictures/001.png").out.endswith("\tthe grass is green.\n")


def test_a_format_1_card_that_names_private_data_is_replaced_and_keeps_its_license(hub, cli, format_1):
    card = format_1 / "finished-run/model/README.md"
    card.write_text(edited := card.read_text().replace("---\n", "---\nlicense: mit\n", 1))
    assert cli("publish", format_1 / "finished-run", NAME).code == 0
    files = hub.repos[NAME].files
    assert (
        FILE_NAME not in files
        and b"pictures" not in files["README.md"]
        and b"grass" not in files["README.md"]
    )
    assert files["README.md"].startswith(b"---\nlicense: mit\n") and card.read_text() == edited


@pytest.mark.parametrize("reveal", [False, True])
def test_a_push_reveals_private_data_only_when_asked(hub, cli, tmp_path, monkeypatch, without_java, reveal):
    monkeypatch.chdir(tmp_path)
    table = tiny.write_data(tmp_path / "clinic-patients")
    table.write_text(table.read_text().replace('"text"', '"diagnosis"'))
    recipe = tiny.write_recipe(tmp_path, data=table.parent, output_dir=None, text_column="diagnosis")

    assert cli("train", recipe, "--push_to_hub", *["--hub_reveal_data"] * reveal).code == 0

    [(name, repo)] = hub.repos.items()
    texts = [
        data
        for commit in repo.commits
        for file, data in commit.files.items()
        if file.endswith(("md", "yaml"))
    ]
    told = [word in name.encode() + b"".join(texts) for word in (b"clinic", b"diagnosis", b"Sample outputs")]
    assert told == [reveal] * 3
    assert [FILE_NAME in commit.files for commit in repo.commits[1:]] == [reveal] * len(repo.messages)


def test_public_data_is_pushed_with_its_fingerprints_unless_the_model_knows_private_images(
    hub, cli, trained, tmp_path, without_java
):
    brief = {"data": "scenes", "max_steps": 1, "max_eval_samples": 2, "max_predict_samples": 2}
    for name, options in {"public": [], "mixed": ["--start_from", trained.run]}.items():
        assert cli("train", tiny.write_recipe(tmp_path / name, **brief), *options).code == 0
        assert cli("publish", tmp_path / name / "run", name).code == 0
    assert [FILE_NAME in repo.files for repo in hub.repos.values()] == [True, False]
    assert b"# tiny on scenes" in hub.repos["tester/public"].files["README.md"]


def test_a_header_that_the_hub_refuses_stops_the_push_before_the_weights_with_its_reason(hub, cli, run):
    cli("publish", run, "first")
    card = run / "model/README.md"
    card.write_text(card.read_text().replace("---\n", "---\ndatasets: [My Photos (2024)]\n", 1))
    hub.storage.clear()
    result = cli("publish", run, NAME)
    assert result.code == 1 and '"datasets[0]" is not valid' in result.err and hub.storage == {}


def test_the_hubs_own_rate_limit_header_is_obeyed(hub, cli, run, pauses):
    hub.limit_headers, hub.faults["commit"] = {"RateLimit": '"api";r=0;t=55'}, [429]
    assert cli("publish", run, NAME).code == 0 and pauses == [56]


@pytest.mark.parametrize("route", ["create", "store", "commit"])
def test_an_unresponsive_hub_times_out(hub, cli, run, monkeypatch, request, route):
    monkeypatch.setattr("paracap.reporting.hub.retrying.TIMEOUT", 0.1)
    request.addfinalizer((over := threading.Event()).set)
    hub.faults[route] = [lambda: over.wait(60) and DROP] * 100
    result = cli("publish", run, NAME)
    assert result.code == 1 and "timed out" in result.err and "The model is safe" in result.err


def test_a_bundled_adapter_is_published_by_its_recipe_name(hub, cli, tmp_path, monkeypatch):
    recipe = load_recipe("smolvlm", {"published": "paracap:adapter"})
    for module in ("paracap.runs", "paracap.reporting.hub.contents"):
        monkeypatch.setattr(f"{module}.load_recipe", lambda _: recipe)
    monkeypatch.setattr("paracap.runs.PACKAGE", tmp_path)
    (directory := tmp_path / "adapter").mkdir()
    for name in (*ADAPTER_FILES, "notes.txt"):
        (directory / name).write_text(name)
    (directory / "README.md").write_text(f"---\nlicense: mit\n---\n{NAME_LINE}\n")

    assert cli("publish", "smolvlm", NAME).code == 0

    files = hub.repos[NAME].files
    assert filter_visible(files) == {*ADAPTER_FILES, "README.md"}
    assert files["adapter_model.safetensors"] == b"adapter_model.safetensors"
    assert files["README.md"].endswith(f'name = "{NAME}"\n'.encode())
