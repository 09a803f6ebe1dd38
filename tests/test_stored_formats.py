"""What a release stored opens in every later one. The fixtures never change: see `fixtures/make.py`."""

import json
import shutil

import pytest

from paracap import Captioner
from tests import tiny

pytestmark = pytest.mark.usefixtures("without_java")


@pytest.fixture(params=["format_1", "format_2"])
def stored(request):
    return request.getfixturevalue(request.param)


def list_first_images(stored):
    return sorted((stored / "pictures").glob("*.png"))[:4]


def test_every_model_writes_what_it_wrote(stored):
    expected = json.loads((stored / "expected.json").read_text())
    del expected["stopped-lora-run"]  # Its entry holds losses.
    written = {
        name: Captioner.from_pretrained(stored / name).caption(list_first_images(stored)) for name in expected
    }
    assert written == expected


def test_a_checkpoint_of_changes_makes_its_model_again(cli, format_2):
    run = format_2 / "vlm-run"
    (run / "results.json").unlink()
    shutil.rmtree(run / "model")
    moved = ["--data", format_2 / "pictures", "--start_from", format_2 / "vlm-base"]

    result = cli("train", run / "recipe.yaml", "--output_dir", run, *moved)

    assert result.code == 0 and "Resuming from" in result.err, result.err
    expected = json.loads((format_2 / "expected.json").read_text())[run.name]
    assert Captioner.from_pretrained(run).caption(list_first_images(format_2)) == expected


def test_a_checkpoint_is_a_model(stored):
    captioner = Captioner.from_pretrained(stored / "stopped-lora-run/checkpoint-5")
    assert captioner.caption(tiny.create_image("red"))[0]


def test_a_stopped_run_goes_on_to_the_losses_of_an_unbroken_one(cli, stored):
    run = stored / "stopped-lora-run"
    moved = ["--data", stored / "notes", "--start_from", stored / "stock-model"]

    result = cli("train", run / "recipe.yaml", "--output_dir", run, *moved)

    assert result.code == 0 and "Resuming from" in result.err, result.err
    expected = json.loads((stored / "expected.json").read_text())[run.name]
    assert tiny.read_losses(run) == pytest.approx(expected, abs=1e-4)


def test_a_finished_run_is_still_finished(cli, stored):
    run = stored / "finished-run"
    before = (run / "results.json").read_bytes()
    result = cli("train", run / "recipe.yaml", "--output_dir", run, "--data", stored / "pictures")
    assert result.code == 0 and "already finished" in result.err and "CIDEr-D" in result.out
    assert (run / "results.json").read_bytes() == before


def test_a_finished_run_compares_with_a_new_one(cli, stored, tmp_path):
    data = stored / "pictures/pictures.jsonl"
    assert cli("train", tiny.write_recipe(tmp_path, data=data)).code == 0
    result = cli("compare", stored / "finished-run", tmp_path / "run", "--data", data)
    cider = json.loads((stored / "finished-run/results.json").read_text())["test"]["cider"]
    assert result.code == 0 and f"{cider:.1f} (" in result.out.splitlines()[2]


def test_a_finished_run_scores_what_it_recorded(cli, stored):
    recorded = json.loads((stored / "finished-run/results.json").read_text())["test"]
    now = json.loads(cli("evaluate", stored / "finished-run", "--data", stored / "pictures", "--json").out)
    for key in ("bleu4", "cider", "loss", "seen_in_training"):
        assert now[key] == pytest.approx(recorded[key], rel=1e-4)
