import json
from itertools import pairwise
from statistics import mean, stdev

import pytest
from markdown_it import MarkdownIt

from paracap.config.data import SourceSettings
from paracap.config.loading import load_recipe
from paracap.data.sources import open_corpus
from paracap.metrics.scoring import paired_difference, score
from paracap.training.output_directory import serialize_recipe
from tests import tiny


@pytest.fixture
def make_run(tmp_path, format_1):
    """A run's small files, for a system that gets its first `right` test images right."""
    usual = tiny.write_data(tmp_path / "data", test=24)

    def make(name, right, *, seed=1, data=usual, images=24, **keys):
        directory = tmp_path / f"run{len(list(tmp_path.glob('run*')))}"
        recipe = load_recipe(str(tiny.write_recipe(directory, name=name, seed=seed, data=data, **keys)))
        corpus = open_corpus(str(data), SourceSettings())
        records = corpus.splits["test"][:images]
        captions = [r.texts[0] if n < right else "a box is green." for n, r in enumerate(records)]
        scores = score(captions, [record.texts for record in records], full=False).values
        results = json.loads((format_1 / "finished-run/results.json").read_text())
        results["test"] |= scores | {"meteor": None}
        results["data"]["fingerprint"] = corpus.fingerprint
        rows = [{"image_id": r.id, "caption": text} for r, text in zip(records, captions, strict=True)]
        (directory / "recipe.yaml").write_text(serialize_recipe(recipe))
        (directory / "results.json").write_text(json.dumps(results))
        (directory / "predictions-test.json").write_text(json.dumps(rows[::-1]))
        make.made[directory] = (captions, [record.texts for record in records], scores["cider"])
        return directory

    make.made = {}
    return make


def parse_rows(markdown):
    """Every table row, as a Markdown reader sees it."""
    rows, tokens = [], MarkdownIt().enable("table").parse(markdown)
    for before, token in pairwise(tokens):
        if token.type == "tr_open":
            rows.append([])
        elif before.type in ("th_open", "td_open"):
            assert {child.type for child in token.children} <= {"text"}
            rows[-1].append("".join(child.content for child in token.children))
    return rows


def test_runs_are_ranked_with_a_paired_test(cli, make_run):
    weak, strong, near = make_run("weak", 4), make_run("strong", 20), make_run("near", 19)
    _, *systems, _, close, clear, _ = parse_rows(cli("compare", weak, strong, near).out)

    assert [row[0] for row in systems] == ["strong", "near", "weak"]
    assert close[:3] == ["strong", "near", "no clear difference"]
    assert clear[:3] == ["strong", "weak", "A is better, on one seed"]
    (a, references, _), (b, _, _) = make_run.made[strong], make_run.made[weak]
    test = paired_difference(a, b, references)["cider"]
    assert clear[3] == "{:.1f} ({:.1f} to {:.1f})".format(test.difference, *test.interval)


def test_seeds_of_one_recipe_are_one_system_with_their_spread(cli, make_run):
    steady = [make_run("steady", 20, seed=1), make_run("steady", 22, seed=2)]
    erratic = [make_run("erratic", 2, seed=1), make_run("erratic", 21, seed=2)]
    weak = [make_run("weak", 0, seed=1), make_run("weak", 1, seed=2)]
    _, first, _, _, _, overlapping, clear, _ = parse_rows(cli("compare", *steady, *erratic, *weak).out)

    ciders, others = ([make_run.made[run][2] for run in runs] for runs in (steady, weak))
    assert first[:2] == ["steady", "2"] and first[-1].startswith(
        f"{mean(ciders):.1f} ± {stdev(ciders):.1f} ("
    )
    assert (overlapping[2], clear[2]) == ("the seeds overlap", "A is better")
    assert clear[3].startswith(f"{mean(ciders) - mean(others):.1f} (")


def test_other_settings_or_a_repeated_seed_make_another_system(cli, make_run):
    runs = [make_run("a", 9), make_run("a", 8), make_run("a", 7, seed=2, learning_rate=1)]
    assert [row[:2] for row in parse_rows(cli("compare", *runs).out)[1:4]] == [
        [str(run), "1"] for run in runs
    ]


def test_runs_scored_on_different_images_are_not_ranked(cli, make_run, tmp_path):
    same_ids = tiny.write_data(tmp_path / "other", test=24, texts=2)
    for other in (make_run("fewer", 9, images=23), make_run("elsewhere", 9, data=same_ids)):
        result = cli("compare", make_run("a", 9), other)
        assert (result.code, result.out) == (1, "") and "scored on different images" in result.err


def test_data_that_has_moved_can_be_named(cli, make_run, tmp_path):
    run = make_run("a", 9)
    moved = (tmp_path / "data").rename(tmp_path / "moved") / "pictures.jsonl"
    assert "Give --data" in cli("compare", run).err
    assert "does not hold the data" in cli("compare", run, "--data", tiny.write_data(tmp_path / "x")).err
    assert cli("compare", run, "--data", moved).code == 0


def test_names_stay_text(cli, make_run):
    name = "=a|b <script> *c* _d_ e_f [g](h) `i` &amp;"
    rows = parse_rows(cli("compare", make_run(name, 9), make_run("plain", 2)).out)
    assert rows[1][0] == rows[4][0] == name and len(rows[1]) == len(rows[0])


def test_five_photos_name_no_winner(cli, make_run):
    runs = make_run("right", 5, images=5), make_run("wrong", 0, images=5)
    *_, pair = parse_rows(cli("compare", *runs).out)
    assert (pair[2], pair[4]) == ("no clear difference", "0.062")


def test_files_stand_beside_runs_on_shared_images_in_every_format(cli, make_run, tmp_path, without_java):
    run, other = make_run("ours", 20), tmp_path / "=50%_of $them & more.json"
    other.write_text(json.dumps({f"{n:03}.png": "a box." for n in range(16, 36)}))
    assert "--shared compares on those" in cli("compare", run, other).err
    assert "Give --data" in cli("compare", other).err
    assert "These can: bleu1" in cli("compare", run, "--metrics", "chrf").err

    shown = {
        form: cli("compare", other, run, "--shared", "--metrics", "rouge_l", "--format", form).out
        for form in ("markdown", "latex", "csv", "json")
    }
    found, (captions, references, _) = json.loads(shown["json"]), make_run.made[run]
    test = paired_difference(captions[:20], ["a box."] * 20, references[:20])["rouge_l"]
    assert found["images"] == 20 and found["rows"][-1]["versus"] == other.stem
    assert (found["rows"][-1]["value"], found["rows"][-1]["p"]) == pytest.approx(
        (test.difference, test.p_value)
    )
    assert parse_rows(shown["markdown"])[-1][:2] == ["ours", other.stem]
    assert r"=50\%\_of \$them \& more & 1 &" in shown["latex"] and "\n'=50%" in shown["csv"]
