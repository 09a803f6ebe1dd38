import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from paracap.cli.main import main

SHARED = Path(os.environ.get("PARACAP_TEST_DATA") or Path(__file__).resolve().parents[2] / "shared" / "data")

os.environ["OMP_NUM_THREADS"] = "1"  # The models are tiny, and the tests run side by side.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch  # Here, so that it starts with the thread count set above.

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["PARACAP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def short_outage_timeout(monkeypatch):
    """Reset the per-host state, and shorten the timeout for an unavailable server to a second."""
    for name, value in {
        "_hosts": {},
        "OUTAGE_TIMEOUT": 1.0,
        "OUTAGE_RETRY_DELAY": 0.02,
        "RETRY_DELAYS": (0, 0, 0),
    }.items():
        monkeypatch.setattr(f"paracap.data.downloading.{name}", value)


@pytest.fixture
def shared():
    """Real data, where a copy lies beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("no real data: set PARACAP_TEST_DATA")
    return SHARED


@pytest.fixture
def format_1(tmp_path):
    """A copy of the models and runs that release 0.2.0 stored, with their data."""
    return shutil.copytree(Path(__file__).parent / "fixtures" / "format-1", tmp_path / "format-1")


@pytest.fixture
def format_2(tmp_path):
    """The same in run format 2, which adds a tuned vision-language model."""
    return shutil.copytree(Path(__file__).parent / "fixtures" / "format-2", tmp_path / "format-2")


@pytest.fixture
def without_java(monkeypatch, tmp_path):
    """METEOR takes seconds to start, so tests of whole runs go without it."""
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture
def cli(capsys):
    """Run `paracap ARGS...` in this process."""

    def run(*args):
        capsys.readouterr()
        try:
            code = main([str(arg) for arg in args])
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run


@pytest.fixture(scope="session")
def trained(tmp_path_factory, private_cache):
    """A finished run that has learnt `tiny.TEXTS`, and its data. Copy it before changing it."""
    from tests import tiny

    directory = tmp_path_factory.mktemp("trained")
    recipe = tiny.write_recipe(directory, num_train_epochs=50, eval_steps=50)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(directory))
        assert main(["train", str(recipe)]) == 0
    return SimpleNamespace(run=directory / "run", recipe=recipe, data=directory / "data" / "pictures.jsonl")


@pytest.fixture
def build(tmp_path):
    """A backend from tiny checkpoints of the named types."""
    from paracap.config.model import NEW, ArchitectureSettings
    from paracap.models.encoder_decoder.building import build_encoder_decoder
    from tests import tiny

    def build_backend(encoder="vit", decoder="gpt2", **keys):
        if decoder.startswith(NEW):
            keys["decoder_config"] = tiny.get_small_config(f"paracap-{decoder.removeprefix(NEW)}")
        else:
            decoder = tiny.write_decoder(tmp_path / "decoder", decoder)
        settings = ArchitectureSettings(
            encoder=tiny.write_encoder(tmp_path / "encoder", encoder), decoder=decoder, **keys
        )
        backend = build_encoder_decoder(settings, tiny.TEXTS.values(), seed=0).backend
        backend.model.eval()
        return backend

    return build_backend


@pytest.fixture(scope="session")
def judges(tmp_path_factory):
    """Tiny versions of the judge's two models. The first has a window of 16 tokens."""
    import torch
    import transformers as hf

    from tests import tiny

    directory, tokenizer = tmp_path_factory.mktemp("judges"), tiny.create_wordpiece_tokenizer()
    settings = tiny.get_small_config("siglip")
    settings["text_config"] |= {"vocab_size": len(tokenizer), "max_position_embeddings": 16}
    torch.manual_seed(0)
    hf.SiglipModel(hf.SiglipConfig(**settings)).save_pretrained(directory / "siglip")
    hf.SiglipImageProcessorPil(size={"height": tiny.SIDE, "width": tiny.SIDE}).save_pretrained(
        directory / "siglip"
    )
    tokenizer.save_pretrained(directory / "siglip")
    return str(directory / "siglip"), tiny.write_decoder(directory / "bert", "bert")
