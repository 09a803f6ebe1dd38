import json
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from tests import tiny


@pytest.fixture
def train(cli, tmp_path, without_java):
    """Run the tiny recipe, with more keys, into a directory of this name."""
    data = tiny.write_data(tmp_path / "data", train=10, texts=2)

    def run(name="run", *, code=0, **keys):
        directory = tmp_path / name / "run"
        result = cli("train", tiny.write_recipe(tmp_path / name, **{"data": data} | keys))
        assert result.code == code, result.err
        return SimpleNamespace(
            **vars(result),
            directory=directory,
            read=lambda file: json.loads((directory / file).read_text()),
            weights=lambda part="model": load_file(directory / part / "model.safetensors"),
            losses=lambda: tiny.read_losses(directory),
        )

    run.data = data
    return run
