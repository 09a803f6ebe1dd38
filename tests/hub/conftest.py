import re
import shutil
import socket
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_api

from tests.hub.loopback_hub import TOKEN, run_hub


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """The only Hub that a test can reach, with an empty cache and a token of its own."""
    with run_hub() as hub:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
            "HF_TOKEN_PATH": str(tmp_path / "no-token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # It remembers the last test's address.
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        resolve = socket.getaddrinfo

        def resolve_loopback_only(host, *args, **kwargs):
            assert host == "127.0.0.1"
            return resolve(host, *args, **kwargs)

        monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
        yield hub


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The seconds that paracap and the client would have slept for between tries."""
    slept = []
    clock = SimpleNamespace(**vars(time) | {"sleep": slept.append})
    monkeypatch.setattr("paracap.common.retry.pause", slept.append)
    for module in ("huggingface_hub.utils._http", "huggingface_hub.file_download"):
        monkeypatch.setattr(f"{module}.time", clock)
    return slept


@pytest.fixture
def run(trained, tmp_path):
    """A copy of the finished run, whose card has yet to be written."""
    directory = shutil.copytree(trained.run, tmp_path / "my run")
    (directory / "model" / "README.md").unlink()
    return directory


@pytest.fixture
def snippets(monkeypatch, tmp_path, capsys):
    """Run each piece of Python in a card on an image, and give what each printed."""

    def run_all(card, image):
        shutil.copyfile(image, tmp_path / "photo.jpg")
        monkeypatch.chdir(tmp_path)
        printed = []
        for code in re.findall(r"^```python\n(.*?)^```", card, re.DOTALL | re.MULTILINE):
            capsys.readouterr()
            exec(code, {})
            printed.append(capsys.readouterr().out.removesuffix("\n"))
        return printed

    return run_all
