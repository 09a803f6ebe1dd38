from pathlib import Path
from types import SimpleNamespace

import pytest

from paracap.inference.captioner import Captioner
from tests import tiny
from tests.cli.stub_model import create_loader, create_model


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """A folder with a picture of each colour, within the current one."""
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for number, color in enumerate(tiny.TEXTS):
        tiny.create_image(color, number).save(f"photos/{color}.png")
    return Path("photos")


@pytest.fixture
def no_model(monkeypatch):
    monkeypatch.setattr(Captioner, "from_pretrained", lambda *_, **__: pytest.fail("The model was loaded."))


@pytest.fixture
def stub(tmp_path, monkeypatch):
    """Stub models `first` and `second`, and `images/{a,b,c}.png`, in the working directory.

    `stub.captioned` lists the images that a model was given, and `stub.on_caption` is called for each.
    """

    def before_caption(image):
        state.captioned.append(image)
        state.on_caption(image)

    monkeypatch.chdir(tmp_path)
    state = SimpleNamespace(captioned=[], on_caption=lambda image: None)
    monkeypatch.setattr(Captioner, "from_pretrained", create_loader(before_caption))
    create_model("first")
    create_model("second")
    Path("images").mkdir()
    for name in "abc":
        Path(f"images/{name}.png").write_text(name)
    return state
