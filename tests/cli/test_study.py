import json
import re
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest
import transformers as hf
import yaml

from paracap.cli.main import main
from paracap.config.loading import load_recipe
from paracap.config.study import list_built_in_studies, load_study
from paracap.runs.record import Results
from paracap.training import study
from tests import tiny

pytestmark = pytest.mark.usefixtures("without_java")


@pytest.fixture
def write_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_data(tmp_path / "data")

    def write(**recipes):
        for name, keys in recipes.items():
            Path(f"{name}.yaml").write_text(yaml.safe_dump(tiny.RECIPE | {"data": "absent"} | keys))
        Path("study.yaml").write_text(yaml.safe_dump({"recipes": [f"{name}.yaml" for name in recipes]}))
        return ["study", "study.yaml", "--data", "data/pictures.jsonl", "--max_steps", 2]

    return write


@pytest.fixture
def trainings(monkeypatch):
    """Trains in this process, which saves importing torch each time, and lists what was trained."""
    started = []
    monkeypatch.setattr(study, "_run_training", lambda argv: started.append(argv) or main(["train", *argv]))
    return started


@pytest.mark.parametrize("name", list_built_in_studies())
def test_a_built_in_study_is_recipes_for_one_dataset(name):
    recipes = list(map(load_recipe, load_study(name).recipes))
    assert len(recipes) > 1 and len({recipe.data for recipe in recipes}) == 1


def test_a_study_trains_what_it_can_and_names_what_it_leaves_out(cli, write_study, tmp_path):
    command = write_study(absent={"encoder": str(tmp_path / "gone")}, present={})
    result = cli(*command)
    assert result.code == 0
    assert result.out.splitlines()[2].startswith("| present |     1 |")
    assert "- Left out absent: There is no directory" in result.out
    assert json.loads(Path("runs/present-pictures/results.json").read_text())["training"]["steps"] == 2


def test_finished_runs_are_skipped_unless_their_settings_differ(cli, write_study, trainings):
    command = [*write_study(slow={"learning_rate": 1e-4}, fast={}), "--output_dir", "all"]
    cli(*command, "--seeds", "1")
    result = cli(*command, "--seeds", "1,2")

    directories = [f"all/{name}-pictures-seed{seed}" for seed in (1, 2) for name in ("slow", "fast")]
    assert [argv[-1].removeprefix("--output_dir=") for argv in trainings] == directories
    assert "| slow   |     2 |" in result.out and "| fast   |     2 |" in result.out

    changed = cli(*command, "--seeds", "1", "--weight_decay", "0.5")
    assert changed.code == 1 and "weight_decay was 0.0" in changed.err


@pytest.mark.skipif(bool(find_spec("timm")), reason="timm is installed")
def test_a_recipe_whose_extra_is_missing_is_left_out(cli, write_study, trainings):
    config = hf.DetrConfig().to_dict() | {
        "backbone_config": {"model_type": "timm_backbone", "backbone": "resnet18"}
    }
    Path("detector").mkdir()
    Path("detector/config.json").write_text(json.dumps(config))
    result = cli(*write_study(regions={"encoder": "detector", "encoder_config": {}}))
    assert (result.code, trainings) == (1, [])
    assert "Left out regions" in result.out and "timm" in result.out


def test_a_failed_run_is_named_and_fails_the_study(cli, write_study, monkeypatch):
    monkeypatch.setattr(
        study, "_run_training", lambda argv: 1 if "bad.yaml" in argv else main(["train", *argv])
    )
    result = cli(*write_study(bad={}, good={}))
    assert result.code == 1 and "| good " in result.out
    assert "Failed, and not in the table: runs/bad-pictures" in result.out


def test_mistakes_come_before_any_training(cli, write_study, trainings):
    assert "Did you mean 'ablations'" in cli("study", "ablation").err
    assert "'seed' cannot be 'x'" in cli(*write_study(good={}), "--seeds", "1,x").err
    assert "Unknown key 'colour'" in cli(*write_study(good={}, bad={"colour": 1})).err
    assert trainings == []


def test_a_study_of_photos_needed_gives_a_curve_on_validation(cli, write_study, trainings, trained):
    command = write_study(new={})
    Path("tuned.yaml").write_text(yaml.safe_dump({"start_from": str(trained.run), "data": "absent"}))
    Path("study.yaml").write_text("recipes: [tuned.yaml, new.yaml]\nphotos: [0, 4, 500, 1000]")
    result = cli(*command)

    runs = {path.parent.name: Results.read(path.parent) for path in Path("runs").glob("*/results.json")}
    max_count = max(run.training.images for run in runs.values())
    assert set(runs) == {
        f"{name}-pictures-{size}photos" for name in ("tuned", "new") for size in (4, max_count)
    }
    assert {run.scored_split for run in runs.values()} == {"validation"}
    rows = [re.split(r" *\| *", line) for line in re.findall(r"(?m)^\| (?:tuned|new) .*", result.out)]
    tuned = runs["tuned-pictures-4photos"]
    assert [(row[1], int(row[3])) for row in rows] == [
        *(("tuned", size) for size in (0, 4, max_count)),
        *(("new", size) for size in (4, max_count)),
    ]
    assert rows[0][6] == f"{tuned.baselines['start'].scores['cider']:.1f}"
    assert rows[1][6] == f"{tuned.own.scores['cider']:.1f}"
    labels = {text.text for text in ElementTree.parse("runs/study-pictures.svg").iterfind(".//{*}text")}
    assert {"tuned", "new", "Training photos", "4", str(max_count)} <= labels

    assert len(cli(*command, "--photos", "4").out.splitlines()) == 6 and len(trainings) == 4
    assert "a number above 0" in cli(*command, "--photos", "0").err
    assert "cannot be" in cli(*command, "--photos", "4,-1").err
    assert "sets --max_train_samples itself" in cli(*command, "--max_train_samples", 3).err
