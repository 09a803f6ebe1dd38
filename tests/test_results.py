import json
import shutil

import pytest

from paracap.common.errors import UserError
from paracap.common.locations import get_bundled_path
from paracap.config.loading import list_built_in_recipes, load_recipe
from paracap.runs.record import Results
from scripts.record_results import MADE, PAGES, record, with_tables
from tests import tiny

RECORDED_RUNS = sorted(path.parent for path in get_bundled_path("results").glob("*/results.json"))


@pytest.mark.parametrize(("name", "table_count"), zip(PAGES, (2, 3), strict=True))
def test_the_manual_shows_the_results_that_are_kept(name, table_count):
    page = get_bundled_path(name).read_text(encoding="utf-8")
    assert with_tables(page) == page and len(MADE.findall(page)) == table_count


@pytest.mark.parametrize("directory", RECORDED_RUNS, ids=lambda directory: directory.name)
def test_a_kept_run_is_whole_and_meets_what_its_recipe_expects(directory):
    results = json.loads((directory / "results.json").read_text())
    assert len(json.loads((directory / "predictions-test.json").read_text())) == results["test"]["images"]
    assert load_recipe(str(directory / "recipe.yaml")).name == results["recipe"]
    recipe = load_recipe(results["recipe"])
    if recipe.expected_on == results["data"]["dataset"]:
        assert {key: results["test"][key] for key in recipe.expected} == pytest.approx(
            recipe.expected, abs=0.05
        )


@pytest.mark.parametrize("name", list_built_in_recipes())
def test_a_recipe_expects_only_what_a_kept_run_measured(name):
    recipe = load_recipe(name)
    assert (
        not recipe.expected or get_bundled_path("results") / f"{name}-{recipe.expected_on}" in RECORDED_RUNS
    )


def test_recording_keeps_no_weights_photos_or_local_paths(trained, tmp_path):
    record(trained.run, tmp_path)
    files = {path.name: path.read_text() for path in tmp_path.glob("*/*")}
    assert set(files) == {"recipe.yaml", "results.json", "environment.json", "predictions-test.json"}
    assert not any(str(trained.run.parent) in text for text in files.values())


def test_a_run_on_a_partial_copy_of_a_public_dataset_is_recorded(trained, tmp_path):
    run = shutil.copytree(trained.run, tmp_path / "run")
    results = json.loads((run / "results.json").read_text())
    results["test"] |= {"official_split": False, "dataset": "stanford-paragraphs"}
    (run / "results.json").write_text(json.dumps(results))
    record(run, tmp_path / "results")
    [kept] = (tmp_path / "results").iterdir()
    assert not Results.read(kept).own.official_split


def test_a_run_on_part_of_a_test_split_is_not_recorded(trained, tmp_path):
    run = shutil.copytree(trained.run, tmp_path / "run")
    results = json.loads((run / "results.json").read_text())
    results["test"]["official_split"] = False
    (run / "results.json").write_text(json.dumps(results))
    with pytest.raises(UserError, match="whole official test split"):
        record(run, tmp_path / "results")


@pytest.mark.usefixtures("without_java")
def test_a_run_that_was_tuned_on_validation_is_kept_with_its_recorded_test_result(cli, tmp_path):
    run = tmp_path / "run"
    assert cli("train", tiny.write_recipe(tmp_path, max_predict_samples=0)).code == 0
    with pytest.raises(UserError, match="evaluate --record"):
        record(run, tmp_path / "results")
    scored = json.loads(cli("evaluate", run, "--record", "--num_beams", "2", "--json").out)

    record(run, tmp_path / "results")

    [kept] = (tmp_path / "results").iterdir()
    results, recipe = json.loads((kept / "results.json").read_text()), load_recipe(str(kept / "recipe.yaml"))
    assert results["test"]["bleu1"] == scored["bleu1"] and "baselines" not in results
    assert len(json.loads((kept / "predictions-test.json").read_text())) == scored["images"] == 5
    assert (recipe.num_beams, recipe.max_predict_samples) == (2, None)


@pytest.mark.usefixtures("without_java")
def test_a_result_on_part_of_the_test_split_does_not_hide_the_runs_whole_one(cli, trained, tmp_path):
    run = shutil.copytree(trained.run, tmp_path / "run")
    assert cli("evaluate", run, "--record", "--max_samples", 2).code == 0

    record(run, tmp_path / "results")

    [kept] = (tmp_path / "results").iterdir()
    assert Results.read(kept).own == Results.read(trained.run).own
    assert (kept / "predictions-test.json").read_text() == (run / "predictions-test.json").read_text()
