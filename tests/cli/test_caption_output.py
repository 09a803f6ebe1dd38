"""`paracap caption`: the tables and sidecars that it writes, and continues."""

import csv
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from paracap.common.errors import UserError
from paracap.engine.protocol import Caption
from paracap.inference.captioner import Captioner
from paracap.inference.output_file import lock_output
from paracap.models.vocabulary import Vocabulary
from tests import tiny
from tests.cli.rows import ALL, get_captions, read_rows


@pytest.mark.parametrize(
    ("name", "text"), [("a.jsonl", "my notes"), ("a.jsonl", '{"id": 1}\n'), ("a.csv", "name,age\nx,3\n")]
)
def test_other_files_are_never_written_to(cli, photos, no_model, name, text):
    Path(name).write_text(text)
    assert cli("caption", "model", photos, "--output", name, "--overwrite").code == 1
    assert Path(name).read_text() == text


def test_two_jobs_cannot_share_an_output(cli, photos, no_model):
    with lock_output(Path("out.csv")):
        assert "Another job" in cli("caption", "model", photos, "--output", "out.csv").err


def test_sidecars_are_kept_unless_overwriting_is_asked_for(cli, trained, photos):
    (photos / "red.txt").write_text("my own words")
    assert cli("caption", trained.run, *photos.iterdir(), "--sidecar").code == 0
    assert (photos / "red.txt").read_text() == "my own words"
    assert (photos / "blue.txt").read_text() == tiny.TEXTS["blue"] + "\n"
    cli("caption", trained.run, photos, "--sidecar", "--overwrite")
    assert (photos / "red.txt").read_text() == tiny.TEXTS["red"] + "\n"


@pytest.mark.parametrize("path", ["photos", "photos/red.png"])
def test_photos_that_would_share_a_sidecar_are_refused(cli, photos, no_model, path):
    tiny.create_image("red").save(photos / "red.jpg")
    result = cli("caption", "model", path, "--sidecar", "--overwrite")
    assert result.code == 1 and "photos/red.jpg and photos/red.png would share red.txt" in result.err


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_a_second_run_keeps_edits_retries_errors_and_repairs_a_truncated_row(cli, trained, photos, name):
    (photos / "blue.png").write_text("still being copied")
    assert cli("caption", trained.run, photos, "--output", name).code == 1
    assert "Cannot read" in read_rows(name)[0]["error"]
    edited = Path(name).read_text().replace(tiny.TEXTS["red"], "edited")
    Path(name).write_text(edited[: edited.index("birds sing")])
    tiny.create_image("blue", 2).save(photos / "blue.png")

    assert cli("caption", trained.run, photos, "--output", name).code == 0
    assert get_captions(read_rows(name)) == ALL | {"photos/red.png": "edited"}

    assert cli("caption", trained.run, photos, "--output", name, "--overwrite", "--max_new_tokens", 999).code
    assert get_captions(read_rows(name))["photos/red.png"] == "edited"
    cli("caption", trained.run, "photos/red.png", "--output", name, "--overwrite")
    assert get_captions(read_rows(name)) == ALL


def test_formula_like_names_and_captions_are_escaped(cli, trained, photos, monkeypatch):
    monkeypatch.chdir(photos)
    names = ["=1+1.png", "'=2.png", '<script>|",\n.png', os.fsdecode(b"caf\xe9.png")]
    for name in names:
        tiny.create_image("red").save(name)
    formula = Caption([], "=SUM(A1)|<b>", finished=True)
    monkeypatch.setattr(Captioner, "describe_each", lambda _, images, size, **__: (formula for _ in images))

    assert cli("caption", trained.run, *names, "--output", "out.csv").code == 0
    guarded = ["'=1+1.png", "''=2.png", names[2], "caf\\udce9.png"]
    assert get_captions(read_rows("out.csv")) == dict.fromkeys(guarded, "'=SUM(A1)|<b>")
    assert "Images that have a caption: 4" in cli("caption", trained.run, *names, "--output", "out.csv").err
    assert len(cli("caption", trained.run, *names).out.splitlines()) == len(names)


def test_a_killed_job_run_again_captions_every_photo_exactly_once(cli, trained, photos):
    expected = dict(ALL)
    for number in range(30):
        for name, text in ALL.items():
            copy = name.replace(".png", f"-{number}.png")
            os.link(name, copy)
            expected[copy] = text
    arguments = ["caption", str(trained.run), "photos", "--output", "out.csv", "--sidecar"]
    program = [sys.executable, "-c", "from paracap.cli.main import main; main()"]
    with subprocess.Popen([*program, *arguments, "--batch_size", "1"]) as job:
        while job.poll() is None and len(list(photos.glob("[!.]*.txt"))) < 10:
            time.sleep(0.005)
        job.kill()
    before = {path: path.stat().st_mtime_ns for path in photos.glob("[!.]*.txt")}
    assert 0 < len(read_rows("out.csv")) < len(expected)

    assert cli(*arguments).code == 0

    assert get_captions(read_rows("out.csv")) == expected
    assert {name: Path(name).with_suffix(".txt").read_text().strip() for name in expected} == expected
    assert {path: path.stat().st_mtime_ns for path in before} == before


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"path": "photos/red.png", "text": "Mine", "author": "studio"}\n', "line 1 lacks"),
        (
            "a.csv",
            'path,caption,error\nphotos/red.png,"Mine,\nphotos/blue.png,Also mine,\n',
            "line 2: a quoted",
        ),
        ("a.csv", 'path,caption,error\n"photos/red.png","a red box, says its owner', "line 2: a quoted"),
        ("a.jsonl", '{"path": "photos/red.png", "caption": "a red box, says its owner', "line 1 is not JSON"),
        ("a.csv", "path,caption,error\nphotos/red.png,One, two, three\n", "line 2: more cells"),
    ],
)
def test_an_output_that_cannot_be_read_is_refused_by_line_and_left_as_it_is(
    cli, trained, photos, name, text, message
):
    Path(name).write_text(text)
    result = cli("caption", trained.run, photos, "--output", name)
    assert result.code == 1 and message in result.err
    assert Path(name).read_text() == text


@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-8", ","), ("utf-16", "\t"), ("utf-8-sig", ";")])
def test_an_output_saved_again_by_excel_keeps_its_rows_and_columns(cli, trained, photos, encoding, delimiter):
    (photos / "red.png").rename(photos / "café.png")
    rows = [
        "path,caption,error,notes",
        "photos/café.png,Un café,,",
        "photos/blue.png,,,retake",
        "x.png,Typed last",
    ]
    Path("a.csv").write_bytes("\r\n".join(rows).replace(",", delimiter).encode(encoding))

    assert cli("caption", trained.run, photos, "--output", "a.csv").code == 0

    rows = list(csv.DictReader(Path("a.csv").read_text("utf-8-sig").splitlines(), delimiter=delimiter))
    others = {path: text for path, text in ALL.items() if "red" not in path}
    assert get_captions(rows) == others | {"photos/café.png": "Un café", "x.png": "Typed last"}
    assert rows[1]["notes"] == "retake"


def test_overwriting_replaces_a_caption_only_once_there_is_another(cli, trained, photos, monkeypatch):
    typed = {path: f"Typed for {path}" for path in ALL}
    Path("a.jsonl").write_text(
        "".join(json.dumps({"path": p, "caption": c}) + "\n" for p, c in typed.items())
    )
    (photos / "blue.png").write_text("damaged")
    (photos / "blue.txt").write_text("Typed")
    describe_each = Captioner.describe_each

    def raise_interrupt(*args, **options):
        outcomes = describe_each(*args, **options)
        yield from (next(outcomes), next(outcomes))
        raise KeyboardInterrupt

    monkeypatch.setattr(Captioner, "describe_each", raise_interrupt)
    assert cli("caption", trained.run, photos, "--output", "a.jsonl", "--sidecar", "--overwrite").code == 130

    assert get_captions(read_rows("a.jsonl")) == typed | {"photos/green.png": ALL["photos/green.png"]}
    assert (photos / "blue.txt").read_text() == "Typed"


def test_an_empty_caption_is_an_error_and_blanks_nothing(cli, trained, photos, monkeypatch):
    (photos / "red.txt").write_text("Typed")
    monkeypatch.setattr(Vocabulary, "decode", lambda *_: "")
    result = cli("caption", trained.run, photos / "red.png", "--sidecar", "--overwrite")
    assert result.code == 1 and "wrote no text for photos/red.png" in result.err
    assert (photos / "red.txt").read_text() == "Typed"
    with pytest.raises(UserError, match="wrote no text"):
        Captioner.from_pretrained(trained.run).caption(photos / "red.png")


@pytest.mark.parametrize(
    "name", ["images/red.caption", "images/red.png.txt", "images/RED.TXT", "captions/red.txt"]
)
def test_any_text_file_that_training_would_read_counts_as_a_caption(cli, trained, photos, name):
    photos = photos.rename("images")
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("Typed")
    assert cli("caption", trained.run, photos, "--sidecar").code == 0
    assert not (photos / "red.txt").exists() and '"texts": ["Typed"]' in cli("data", ".", "--records").out

    assert cli("caption", trained.run, photos, "--sidecar", "--overwrite").code == 0
    assert Path(name).read_text() == tiny.TEXTS["red"] + "\n" and not (photos / "red.txt").exists()


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_replaced_photo_gets_a_new_caption_unless_its_old_one_was_edited(cli, trained, photos, name):
    arguments = ["caption", trained.run, photos, "--output", name, "--sidecar"]
    cli(*arguments)
    for file in (Path(name), photos / "green.txt"):
        file.write_text(file.read_text().replace("the grass", "our lawn"))
    for color in ("red", "green"):
        shutil.copyfile(photos / "blue.png", photos / f"{color}.png")

    result = cli(*arguments)

    expected = ALL | {"photos/red.png": tiny.TEXTS["blue"], "photos/green.png": "our lawn is green."}
    assert get_captions(read_rows(name)) == expected
    assert {path: Path(path).with_suffix(".txt").read_text().strip() for path in ALL} == expected
    assert "kept for photos that have changed: 1, such as photos/green.png" in result.err
    assert {row["model"] for row in read_rows(name)} == {str(trained.run)}


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_an_output_distinguishes_directories_and_reads_back_as_data(
    cli, trained, photos, monkeypatch, tmp_path, name
):
    output = tmp_path / "out" / name
    (second := tmp_path / "second" / "photos").mkdir(parents=True)
    shutil.copyfile(photos / "blue.png", second / "red.png")
    (second / "broken.png").touch()
    cli("caption", trained.run, "photos", "--output", output)
    monkeypatch.chdir(second.parent)
    cli("caption", trained.run, "photos", "--output", output)

    reds = [row["caption"] for row in read_rows(str(output)) if row["path"] == "photos/red.png"]
    assert reds == [tiny.TEXTS["red"], tiny.TEXTS["blue"]]
    splits = json.loads(cli("data", output, "--json").out)["splits"].values()
    assert [sum(split[key] for split in splits) for key in ("images", "missing_images")] == [5, 0]


def test_a_text_that_was_cut_off_is_marked(cli, trained, photos):
    result = cli(
        "caption", trained.run, "photos/red.png", "--json", "--output", "a.csv", "--max_new_tokens", 2
    )
    assert json.loads(result.out)["cut_off"] is True and read_rows("a.csv")[0]["cut_off"] == "true"
    assert "photos/red.png: the text was cut off" in result.err
    assert json.loads(cli("caption", trained.run, "photos/red.png", "--json").out)["cut_off"] is False


def test_moved_output_file_still_matches_its_images(cli, trained, photos):
    cli("caption", trained.run, photos, "--output", "a.csv")
    Path("out").mkdir()
    Path("a.csv").rename("out/a.csv")
    assert "Images that have a caption: 4" in cli("caption", trained.run, photos, "--output", "out/a.csv").err
