"""`paracap caption`: the photos, models and settings that it takes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from paracap.inference.captioner import Captioner
from tests import tiny
from tests.cli.rows import ALL, get_captions
from tests.data.sources.loopback import serving


def test_files_directories_and_patterns_name_each_photo_once(cli, trained, photos):
    (photos / "notes.md").write_text("not a photo")
    result = cli("caption", trained.run, "photos/red.png", "**/*e*", photos.resolve(), "--json")
    assert result.code == 0
    assert get_captions(list(map(json.loads, result.out.splitlines()))) == ALL


def test_the_command_prints_its_text_and_nothing_else_even_as_it_exits(trained, photos):
    command = [sys.executable, "-m", "paracap", "caption", trained.run, "photos/red.png"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"photos/red.png\t{tiny.TEXTS['red']}\n", "")


def test_unreadable_files_are_reported_and_the_rest_captioned(cli, trained, photos):
    (photos / "broken.jpg").write_text("no")
    result = cli("caption", trained.run, photos, "gone.jpg", "--json", "--batch_size", 2)
    rows = list(map(json.loads, result.out.splitlines()))
    assert result.code == 1
    assert [row["path"] for row in rows if "error" in row] == ["photos/broken.jpg", "gone.jpg"]
    assert get_captions([row for row in rows if "error" not in row]) == ALL
    assert "Cannot read photos/broken.jpg" in result.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["photos", "fotos"], "No file or directory matches 'fotos'"),
        (["photos/*.jpg"], "No file or directory matches"),
        (["gone.jpg"], "Found no image"),
        (["photos", "--num_beams", "0"], "'num_beams' cannot be"),
        (["photos", "--batch_size", "0"], "'batch_size' cannot be"),
        (["photos", "--output", "photos"], "not an ordinary file"),
        (["photos", "--output", "photos/red.png", "--overwrite"], "unsupported suffix"),
    ],
)
def test_invalid_arguments_are_reported_before_the_model_loads(cli, photos, no_model, arguments, message):
    result = cli("caption", "model", *arguments)
    assert result.code == 1 and message in result.err


def test_a_model_without_its_tokenizer_is_refused_by_every_command(cli, trained, photos):
    shutil.copytree(trained.run / "model", "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    for command in (
        ["caption", "bare", photos],
        ["evaluate", "bare", "--data", trained.data],
        ["train", trained.recipe, "--start_from", "bare", "--output_dir", "more"],
    ):
        result = cli(*command)
        assert result.code == 1 and "has no tokenizer files" in result.err


def test_unsupported_image_formats_are_counted_and_named(cli, trained, photos):
    tiny.create_image("red").save(photos / "phone.HEIC")
    for name in ("a.CR2", "b.cr2", "c.jxl", "d.svg", "e.svgz"):
        (photos / name).touch()
    result = cli("caption", trained.run, photos)
    assert f"photos/phone.HEIC\t{tiny.TEXTS['red']}" in result.out
    assert "Skipped 5 images" in result.err and "CR2: photos/a.CR2, photos/b.cr2" in result.err
    assert "SVG: photos/d.svg" in result.err and "SVGZ: photos/e.svgz" in result.err


@pytest.mark.parametrize("pattern", ["photos/**/*.png", "**/*.png", "photos/**", "p*/**/**/*.png"])
def test_glob_pattern_follows_a_symlink_cycle_once(cli, trained, photos, pattern):
    for name in ("here", "there"):
        (photos / name).symlink_to(".")
    assert sorted(
        line.split("\t")[0] for line in cli("caption", trained.run, pattern).out.splitlines()
    ) == sorted(ALL)


@pytest.mark.parametrize(
    "option", ["--temperature=1e-40", "--length_penalty=1000", "--repetition_penalty=1e300"]
)
def test_settings_that_would_overflow_are_refused(cli, photos, no_model, option):
    assert "cannot be" in cli("caption", "model", photos, option).err


def test_the_most_extreme_settings_that_are_allowed_work(trained):
    captioner, photo = Captioner.from_pretrained(trained.run), tiny.create_image("red")
    assert captioner.caption(photo, do_sample=True, temperature=1e-10) == [tiny.TEXTS["red"]]
    assert all(captioner.caption(photo, num_beams=2, length_penalty=power)[0] for power in (50, -0.5))


def test_a_url_is_fetched_each_time_and_not_kept(trained, photos, monkeypatch, tmp_path):
    monkeypatch.setenv("PARACAP_CACHE", str(tmp_path / "cache"))
    captioner = Captioner.from_pretrained(trained.run)
    with serving() as server:
        server.routes["/camera.png"] = [(photos / f"{color}.png").read_bytes() for color in ("red", "blue")]
        texts = [captioner.caption(f"{server.url}/camera.png")[0] for _ in range(2)]
    assert texts == [tiny.TEXTS["red"], tiny.TEXTS["blue"]] and not list(tmp_path.glob("cache/**/*.png"))


def test_damaged_weights_are_refused(cli, trained, photos):
    weights = Path(shutil.copytree(trained.run / "model", "model"), "model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    assert "model.safetensors is corrupt" in cli("caption", "model", photos).err

    torch.save(load_file(trained.run / "model/model.safetensors"), pickled := Path("model/pytorch_model.bin"))
    weights.unlink()
    for length in (pickled.stat().st_size // 2, 30, 0):
        pickled.write_bytes(pickled.read_bytes()[:length])
        result = cli("caption", "model", photos)
        assert result.code == 1 and "corrupt or truncated" in result.err


def test_a_checkpoints_damaged_weights_are_refused_too(cli, trained, photos):
    weights = Path(shutil.copytree(trained.run / "checkpoint-150", "model"), "model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    assert "model.safetensors is corrupt" in cli("caption", "model", photos).err
