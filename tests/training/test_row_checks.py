"""Leaked test images and over-long prompts."""

import json
import shutil

import pytest
from PIL import Image

from paracap.config.evaluation import EvaluationSettings
from paracap.data.leakage import SeenImages, compute_content_key
from paracap.data.records import Corpus, Record
from paracap.evaluation.evaluator import Evaluator
from paracap.models.loading import load_backend
from tests import tiny, tiny_vlm
from tests.image_files import encode_image

pytestmark = pytest.mark.usefixtures("without_java")


def copy_training_images(table, test_indexes, scale=1):
    """Replace those images of the `train` fixture's data, whose test split is 14 to 18, with copies."""
    for index in test_indexes:
        source, target = (table.with_name(f"{number:03}.png") for number in (index - 12, index))
        if scale == 1:
            shutil.copyfile(source, target)
        else:
            Image.open(source).resize((48 * scale, 40 * scale)).save(target)


def test_copies_of_training_images_are_scored_by_neither_the_model_nor_its_baseline(train, cli, trained):
    copy_training_images(train.data, [14, 15])
    run = train(**tiny.get_start_from_keys(trained.run))
    results = run.read("results.json")
    assert (results["test"]["images"], results["test"]["excluded_as_seen"]) == (3, ["014", "015"])
    assert len(run.read("predictions-test.json")) == 3
    start = json.loads(cli("evaluate", trained.run, "--data", train.data, "--json").out)
    assert start["images"] == 3 and results["baselines"]["start"]["scores"]["cider"] == start["cider"]
    assert "copies are not scored (2)" in (run.directory / "model/README.md").read_text()


@pytest.mark.parametrize(("scale", "is_trained"), [(1, False), (4, True)])
def test_a_test_split_of_only_copies_is_refused_unless_requested(train, scale, is_trained):
    copy_training_images(train.data, range(14, 19), scale)
    run = train(code=1)
    assert "Every test image" in run.err and any(run.directory.glob("checkpoint-*")) == is_trained
    assert train(score_seen_images=True).read("results.json")["test"]["seen_in_training"]["by_content"] == 5


@pytest.mark.parametrize(
    ("dataset", "trained_on", "image_count"),
    [("coco", "coco", 2), ("coco", "flickr8k", 1), ("owner/name", "owner/name", 1)],
)
def test_a_built_in_benchmark_keeps_its_own_duplicates(trained, dataset, trained_on, image_count):
    red, blue = (encode_image(tiny.create_image(color), "PNG") for color in ("red", "blue"))
    splits = {
        "train": [Record("1", red, ("a",))],
        "test": [Record("2", red, ("a",)), Record("3", blue, ("b",))],
    }
    (seen := SeenImages()).add_ids(["1"], trained_on)
    seen.add_content([compute_content_key(tiny.create_image("red"))])
    evaluate = Evaluator(load_backend(trained.run / "model"), seen, EvaluationSettings(), max_new_tokens=2)
    result = evaluate(Corpus("data", "", splits, frozenset(), "fingerprint", dataset=dataset), "test").result
    assert (result.images, result.official_split) == (image_count, image_count == 2)


def write_titles(table, long_titles):
    rows = [json.loads(line) for line in table.read_text().splitlines()]
    titled = (row | {"title": long_titles.get(index, "short")} for index, row in enumerate(rows))
    table.write_text("\n".join(map(json.dumps, titled)))


@pytest.mark.parametrize("model_type", ["idefics3", "florence2"])
def test_long_prompts_are_refused_by_id_before_training_and_the_corrected_table_trains(
    cli, tmp_path, model_type
):
    table = tiny.write_data(tmp_path / "data", train=4, validation=2, test=2)
    write_titles(table, dict.fromkeys([2, 5, 7], "x " * 1200))
    recipe = tiny_vlm.write_recipe(
        tmp_path, model_type, data=table, prompt="{title}", max_steps=1, max_new_tokens=2
    )
    result = cli("train", recipe)
    assert result.code == 1 and "3 of the rows" in result.err and not any(tmp_path.glob("run/checkpoint-*"))
    for row in ("training row '002'", "validation row '005'", "test row '007'"):
        assert row in result.err
    write_titles(table, {})
    assert cli("train", recipe).code == 0


def test_a_prompt_is_checked_with_its_own_images_token_count(cli, tmp_path):
    table = tiny.write_data(tmp_path / "data", train=4, validation=0, test=2)
    tiny.create_image("red").resize((200, 160)).save(table.with_name("005.png"))
    write_titles(table, dict.fromkeys([4, 5], "~" * 100))
    result = cli("train", tiny_vlm.write_recipe(tmp_path, "qwen2_vl", data=table, prompt="{title}"))
    assert result.code == 1 and "1 of the rows" in result.err and "test row '005'" in result.err
