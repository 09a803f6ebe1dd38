import json

import pytest
from PIL import Image

from tests import tiny


def test_an_unreadable_training_image_is_skipped_counted_and_listed(train):
    (train.data.parent / "003.png").write_bytes(b"not a picture")
    run = train(per_device_train_batch_size=1)

    ((name, problem),) = run.read("skipped-images.json").items()
    assert "003" in name
    assert "Cannot read" in problem
    assert run.read("results.json")["training"].items() >= {"skipped_images": 1, "texts": 18}.items()
    assert "skipped: 1" in run.out


def test_too_many_missing_images_stop_the_run_before_it_begins(train):
    for number in (1, 2):
        (train.data.parent / f"00{number}.png").unlink()
    run = train(code=1)
    assert "2 of the 10 training images cannot be read" in run.err
    assert not run.directory.exists()


def test_too_many_damaged_images_stop_the_run_in_its_first_epoch(train):
    for number in (1, 2):
        (train.data.parent / f"00{number}.png").write_bytes(b"not a picture")
    run = train(code=1)
    assert "2 of the 10 training images cannot be read" in run.err
    assert not list(run.directory.glob("checkpoint-*"))


def test_an_unreadable_test_image_is_named_and_the_split_is_no_longer_official(train):
    (train.data.parent / "018.png").write_bytes(b"")
    run = train()

    test = run.read("results.json")["test"]
    assert (test["images"], len(test["unreadable"]), test["official_split"]) == (4, 1, False)
    assert "not scored (1): 018" in run.out


def test_test_images_that_were_trained_on_are_found_by_id_and_by_content(train, cli, tmp_path):
    photos = [
        Image.effect_mandelbrot((96, 96), (n / 9 - 2, -1, n / 7, 1 - n / 9), 30).convert("RGB")
        for n in range(5)
    ]
    files = {
        "one/1000268201_693b08cb0e.jpg": (photos[0], "train"),
        "one/b.jpg": (photos[1], "train"),
        "one/c.jpg": (photos[2], "validation"),
        "one/d.jpg": (tiny.create_image("red"), "test"),
        "other/1000268201.jpg": (tiny.create_image("blue"), "test"),
        "other/copy.jpg": (photos[1].resize((150, 120)), "test"),
        "other/b.jpg": (tiny.create_image("green", 9), "test"),
    }
    for name, (image, split) in files.items():
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        image.save(path, quality=95)
        with (path.parent / "texts.jsonl").open("a") as table:
            print(json.dumps({"image": path.name, "text": "a picture", "split": split}), file=table)

    run = train(data=tmp_path / "one", also_evaluate=[str(tmp_path / "other")])

    results = run.read("results.json")
    assert "1 test images of other are also training images, by id" in run.err
    assert results["test"]["seen_in_training"] == {"by_id": 0, "by_content": 0}
    other = results["also"]["other-test"]
    assert (other["images"], other["official_split"], len(other["excluded_as_seen"])) == (1, False, 2)
    assert other["seen_in_training"] == {"by_id": 0, "by_content": 0} and "are not scored (2)" in run.out

    options = ["--data", tmp_path / "other", "--score_seen_images", "true", "--json"]
    included = json.loads(cli("evaluate", run.directory, *options).out)
    assert (included["images"], included["seen_in_training"]) == (3, {"by_id": 1, "by_content": 1})


@pytest.mark.parametrize("streamed", [False, True])
def test_validation_excludes_copies_of_training_images(train, tmp_path, streamed):
    with Image.open(train.data.parent / "000.png") as image:
        image.resize((96, 80)).save(train.data.parent / "010.png")
    data = tiny.write_shards(tmp_path / "shards", train.data) if streamed else train.data

    excluded, included = train(data=data), train("included", data=data, score_seen_images=True)

    for run, expected in ((excluded, [3, 3]), (included, [4, 4])):
        assert [
            entry["eval_images"] for entry in run.read("history.json") if "eval_loss" in entry
        ] == expected
    assert not any("010" in row["image_id"] for row in excluded.read("predictions-validation.json"))


def test_damaged_test_images_stop_the_run_before_it_trains_and_the_advice_works(train):
    for number in (17, 18):
        (train.data.parent / f"0{number}.png").write_bytes(b"not a picture")
    run = train(code=1)
    assert "2 of the 5 test images cannot be read" in run.err and "Step" not in run.err
    assert train(max_unreadable_share=0.5).read("results.json")["test"]["images"] == 3


@pytest.mark.parametrize("photos", [1, 2])
def test_one_or_two_photos_train_and_say_that_they_were_seen(train, tmp_path, photos):
    table = tiny.write_data(tmp_path / "few", train=photos, validation=0, test=0)
    assert "trained on some of these" in train(data=table).out
