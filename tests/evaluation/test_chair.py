"""CHAIR and object recall."""

import json

import pytest

from paracap.metrics.chair import match_objects
from paracap.metrics.scoring import paired_difference
from tests import tiny


@pytest.mark.parametrize(
    ("text", "invented"),
    [
        ("Two Dogs and a hot dog.", ["hot dog"]),
        ("A baby elephant by the train tracks.", ["baby elephant"]),
        ("Women, knives and a toilet seat.", ["Women", "knives", "toilet seat"]),
        ("A puppy on a couch, near a cupboard.", []),
    ],
)
def test_the_offending_words_are_named(text, invented):
    found = match_objects(text, ["dog", "Sofas"])
    assert [text[mention.start : mention.end] for mention in found.hallucinated] == invented


def test_the_published_figures_are_reproduced(cli, shared):
    files = shared / "chair/llava-1.5-opera.json", "--objects", shared / "chair/objects.json"
    found = json.loads(cli("score", *files, "--json").out)
    assert (found["chair_s"], found["chair_i"]) == pytest.approx((44.6, 12.8), abs=0.5)


def test_cocos_instances_are_found_beside_its_captions(cli, shared, tmp_path):
    annotations = shared / "coco-100/annotations/captions_val2017.json"
    texts = {
        str(row["image_id"]): row["caption"] for row in json.loads(annotations.read_text())["annotations"]
    }
    (tmp_path / "p.json").write_text(json.dumps(texts))
    ways = [[annotations], [shared / "coco-100"], ["--objects", shared / "chair/objects.json"]]
    found = [json.loads(cli("score", tmp_path / "p.json", *way, "--json").out) for way in ways]
    assert [one["chair_i"] for one in found] == [0, 0, 0]
    assert len({one["object_recall"] for one in found}) == 1 and 25 < found[0]["object_recall"] < 50


def test_an_objects_column_gives_scores_worked_out_by_hand(cli, tmp_path):
    (tmp_path / "r.csv").write_text('image,caption,objects\na.jpg,A cat.,"dog, bench, tree"\nb.jpg,Sky.,\n')
    (tmp_path / "p.json").write_text('{"a": "A dog, a cat and a dog.", "b": "A kite."}')
    result = cli(
        "score", tmp_path / "p.json", tmp_path / "r.csv", "--json", "--per_image", tmp_path / "each.json"
    )
    found, rows = json.loads(result.out), json.loads((tmp_path / "each.json").read_text())
    assert [found[key] for key in ("chair_s", "chair_i", "object_recall")] == pytest.approx([50, 25, 200 / 3])
    assert [(row["invented"], row["missed"]) for row in rows] == [(["kite"], []), ([], ["bench"])]
    assert "such as 'tree'" in result.err


@pytest.mark.parametrize(
    ("objects", "message"),
    [('{"b": []}', "labels none"), ("[1]", "lists no objects"), ("{", "lists no objects")],
)
def test_a_list_that_does_not_fit_is_refused(cli, tmp_path, objects, message):
    (tmp_path / "p.json").write_text('{"a": "A dog."}')
    (tmp_path / "o.json").write_text(objects)
    assert message in cli("score", tmp_path / "p.json", "--objects", tmp_path / "o.json").err


def test_chair_covers_only_the_images_that_have_labels(cli, tmp_path):
    (tmp_path / "p.json").write_text('{"a": "A dog and a cat.", "b": "A kite.", "c": "A bus."}')
    (tmp_path / "o.json").write_text('{"a": ["dog", "bench"], "c": ["bus"]}')
    result = cli("score", tmp_path / "p.json", "--objects", tmp_path / "o.json", "--json")
    scores = [json.loads(result.out)[key] for key in ("chair_s", "chair_i", "object_recall")]
    assert scores == pytest.approx([50, 100 / 3, 200 / 3])
    assert "2 of 3 images" in result.err


def test_two_systems_get_a_paired_test():
    found = paired_difference(["a dog"] * 20, ["a dog and a cat"] * 20, [["a pet"]] * 20, [["dog"]] * 20)
    assert found["chair_i"].difference == -50 and found["chair_i"].p_value < 0.01
    assert found["object_recall"].p_value == 1


def test_a_report_shows_the_scores_and_marks_hallucinated_objects(cli, tmp_path):
    data = tiny.write_data(tmp_path / "data")
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    rows = [
        row | {"objects": ["cup"], "text": "a bird." if row["split"] != "test" else "a pet."} for row in rows
    ]
    data.write_text("\n".join(map(json.dumps, rows)))
    assert cli("train", tiny.write_recipe(tmp_path, data=data, num_train_epochs=8), "--grounded").code == 0
    page = (tmp_path / "run/report.html").read_text()
    assert ">bird</mark>" in page and all(name in page for name in ("Object recall", "Image match", "CHAIRi"))
