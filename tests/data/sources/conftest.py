import pytest
from huggingface_hub import constants

from tests.data.sources.loopback import serving


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path_factory):
    """Every download goes here, so that no test can reach a real host."""
    with serving() as server:
        monkeypatch.setenv("PARACAP_MIRROR", server.url)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub")))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
