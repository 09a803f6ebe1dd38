"""Training on Stanford paragraphs by name, from a loopback server that holds the official layout."""

import json
import sys

import pytest

from paracap.data.sources.scripts import list_bundled_scripts, load_builder_class
from paracap.training.trainer import CaptionTrainer
from tests import tiny
from tests.data.sources.loopback import serving
from tests.data.sources.making import make_zip
from tests.image_files import encode_image


def get_route(url):
    return url.removeprefix("https:/")


@pytest.fixture
def server(monkeypatch, tmp_path):
    rows = [
        {
            "image_id": n,
            "url": f"https://images.example/VG_100K/{n}.jpg",
            "paragraph": list(tiny.TEXTS.values())[n % 4],
        }
        for n in range(1, 13)
    ]
    for name, ids in (("train", range(1, 9)), ("val", (9, 10)), ("test", (11, 12))):
        (tmp_path / f"{name}_split.json").write_text(json.dumps(list(ids)))
    builder = load_builder_class(list_bundled_scripts()["stanford-paragraphs"])
    monkeypatch.setattr(sys.modules[builder.__module__], "OFFICIAL_LISTS", tmp_path)
    with serving() as server:
        server.routes = {get_route(builder.DOWNLOADS[0]): make_zip({"paragraphs_v1.json": rows})}
        for row in rows:
            server.routes[get_route(row["url"])] = encode_image(
                tiny.create_image("red", row["image_id"]), "JPEG"
            )
        monkeypatch.setenv("PARACAP_MIRROR", server.url)
        monkeypatch.setenv("PARACAP_CACHE", str(tmp_path / "cache"))
        yield server


def test_training_starts_before_the_images_are_in_and_fetches_each_once(train, server, monkeypatch):
    def list_requested_photos():
        return [path for path in server.asked if path.endswith(".jpg")]

    original, at_the_start = CaptionTrainer.train, []
    monkeypatch.setattr(
        CaptionTrainer,
        "train",
        lambda *a, **k: at_the_start.append(list_requested_photos()) or original(*a, **k),
    )

    run = train(data="stanford-paragraphs", num_train_epochs=3)

    assert at_the_start == [[]]
    assert len(list_requested_photos()) == len(set(list_requested_photos())) == 12
    assert [row["image_id"] for row in run.read("predictions-test.json")] == ["11", "12"]


def test_a_network_failure_stops_the_run_and_skips_no_image(train, server):
    path = "/images.example/VG_100K/3.jpg"
    photo, server.routes[path] = server.routes[path], 503
    assert "3.jpg" in train(code=1, data="stanford-paragraphs").err

    server.routes[path] = [503, photo]
    assert train(data="stanford-paragraphs").read("results.json")["training"]["skipped_images"] == 0


def test_one_forbidden_test_image_is_named_and_the_rest_are_scored(train, server):
    server.routes["/images.example/VG_100K/12.jpg"] = 403
    run = train(data="stanford-paragraphs", expected={"cider": 1}, expected_on="stanford-paragraphs")
    results = run.read("results.json")
    assert (results["test"]["unreadable"], results["test"]["official_split"]) == (["12"], False)
    assert (
        "expected" not in results and "Published by others" not in (run.directory / "report.html").read_text()
    )


def test_a_test_split_that_cannot_be_fetched_stops_the_run_early_and_it_resumes_once_fixed(train, server):
    photos = dict(server.routes)
    server.routes |= {f"/images.example/VG_100K/{number}.jpg": 404 for number in (11, 12)}
    stopped = train(code=1, data="stanford-paragraphs", num_train_epochs=100, eval_steps=200)
    [checkpoint] = stopped.directory.glob("checkpoint-*")
    assert "2 of the 2 test images" in stopped.err and checkpoint.name != "checkpoint-200"

    server.routes = photos
    assert "Resuming" in train(data="stanford-paragraphs", num_train_epochs=100, eval_steps=200).err
