import json
import shutil
from xml.etree import ElementTree

import pytest

from paracap.config.decoding import Decoding
from paracap.config.sweep import SweepSettings
from paracap.engine.protocol import Caption
from paracap.evaluation.sweep import Trial, save_decoding, select_trial
from paracap.inference.captioner import Captioner
from paracap.models.encoder_decoder.backend import EncoderDecoderBackend
from paracap.reporting.hub.card import update_card
from paracap.runs.record import DECODING_CHANGED_MESSAGE
from tests import tiny

pytestmark = pytest.mark.usefixtures("without_java")


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained.run, tmp_path / "run")


def test_each_validation_image_is_encoded_once_and_no_other_is_read(cli, run, tmp_path, monkeypatch):
    data, encoded, encode = (
        tiny.write_data(tmp_path / "data", train=1, validation=5),
        [],
        EncoderDecoderBackend.encode,
    )
    for number in (0, *range(6, 11)):
        (data.parent / f"{number:03}.png").unlink()
    monkeypatch.setattr(
        EncoderDecoderBackend, "encode", lambda self, x: encoded.append(len(x)) or encode(self, x)
    )
    saved = (run / "model" / "generation_config.json").read_bytes()

    result = cli(
        "sweep",
        run,
        "--data",
        data,
        "--batch_size",
        3,
        "--max_samples",
        4,
        "--cache_features",
        "false",
        "--score_seen_images",
        "true",
    )

    assert encoded == [3, 1]
    rows = [[cell.strip() for cell in line.split("|")[1:4]] for line in result.out.splitlines()[2:]]
    assert len(rows) == 15 and rows[0] == ["1", "none", "present, chosen"]
    assert rows[-1] == ["5", "trigram penalty 2.772", ""]
    marks = [group.get("id", "") for group in ElementTree.parse(run / "sweep.svg").iterfind(".//{*}g")]
    marks = [mark.partition("-")[0] for mark in marks if mark.startswith(("trial", "chosen"))]
    assert marks == [*["trial"] * 15, "chosen"]  # Drawn last, so on top.
    assert "Scored on 4 of 5 validation images" in result.err
    assert (run / "model" / "generation_config.json").read_bytes() == saved


def test_copies_of_training_images_are_not_scored(cli, run, trained, tmp_path):
    data = tiny.write_data(tmp_path / "data")
    for name in ("012.png", "013.png"):
        shutil.copy(trained.data.parent / "000.png", data.parent / name)
    arguments = [run, "--data", data, "--json", "--num_beams", 1]

    result = cli("sweep", *arguments)

    assert "copies of them: 2" in result.err and "Scored on 2 of 4" in result.err
    evaluated = json.loads(cli("evaluate", *arguments, "--split", "validation").out)
    assert json.loads(result.out)[0]["cider"] == evaluated["cider"]
    assert "Scored on 4 of 4" in cli("sweep", *arguments, "--score_seen_images", "true").err
    assert "at least two" in cli("sweep", *arguments, "--max_samples", 3).err


def test_a_trial_scores_what_evaluate_scores(cli, run, trained):
    shared = [run, "--data", trained.data, "--json", "--num_beams", 3, "--no_repeat_ngram_size", 1]
    trials = json.loads(cli("sweep", *shared).out)
    alone = json.loads(cli("evaluate", *shared, "--split", "validation").out)
    (trial,) = (trial for trial in trials if trial["decoding"] == alone["decoding"])
    assert trial["cider"] == alone["cider"] < trials[0]["cider"]


def test_saving_changes_the_model_and_marks_the_recorded_scores(cli, run, trained, tmp_path):
    config = run / "model" / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"no_repeat_ngram_size": 1}))
    results = json.loads((run / "results.json").read_text())
    results["test"]["decoding"]["no_repeat_ngram_size"] = 1
    (run / "results.json").write_text(json.dumps(results))

    few = cli("sweep", run, "--data", trained.data, "--num_beams", 3, "--save")
    assert "by more than chance" in few.err and json.loads(config.read_text())["no_repeat_ngram_size"] == 1
    card = run / "model" / "README.md"
    card.write_text(card.read_text() + "My own words.")

    data = tiny.write_data(tmp_path / "data", validation=24)
    assert cli("sweep", run, "--data", data, "--num_beams", 3, "--save").code == 0

    decoding = Captioner.from_pretrained(run).backend.resolve_decoding()
    assert decoding == Decoding(num_beams=3, max_new_tokens=40)
    note = f"{DECODING_CHANGED_MESSAGE} It now decodes with num_beams 3, max_new_tokens 40."
    results["test"]["notes"]["decoding_changed"] = note
    assert json.loads((run / "results.json").read_text()) == results
    for page in (card, run / "report.html"):
        assert page.read_text().count("It now decodes with num_beams 3, max_new_tokens 40.") == 1
    assert card.read_text().endswith("My own words.")

    assert cli("evaluate", run, "--data", data, "--record").code == 0
    scores_section = (run / "report.html").read_text().partition("<h2>Training</h2>")[0]
    _, old_scores, new_scores = scores_section.split("<h3>")
    assert "no_repeat_ngram_size 1" in old_scores and "It now decodes with num_beams 3" in old_scores
    assert "Decoded with num_beams 3, max_new_tokens 40, in fp32." in new_scores
    assert "no_repeat_ngram_size" not in new_scores and "were changed" not in new_scores


def test_the_card_stops_promising_the_same_text_from_transformers_once_that_is_untrue(run):
    backend, decoding = (
        Captioner.from_pretrained(run).backend,
        Decoding(max_new_tokens=40, trigram_penalty=2),
    )
    save_decoding(backend, decoding, run / "model")
    update_card(run / "model")
    card = (run / "model" / "README.md").read_text()
    assert "`trigram_penalty: 2`" in card and "gives the same text" not in card


@pytest.mark.parametrize(("command", "option"), [("sweep", "--plot"), ("evaluate", "--predictions")])
def test_only_paracaps_own_unedited_files_are_replaced_unasked(cli, run, trained, tmp_path, command, option):
    arguments = [command, run, "--data", trained.data, "--num_beams", 1, option, file := tmp_path / "out.svg"]
    assert [cli(*arguments).code for _ in range(2)] == [0, 0]
    file.write_text("Mine")
    assert "--overwrite" in cli(*arguments).err and file.read_text() == "Mine"
    assert cli(*arguments, "--overwrite").code == 0 and file.read_text() != "Mine"


def test_a_cap_on_repetition_limits_the_choice():
    looping = Trial(
        Decoding(), [Caption([], "a", True)], [("a",)], scores={"cider": 30, "repeated_trigrams": 40}
    )
    varied = Trial(Decoding(trigram_penalty=2), scores={"cider": 28, "repeated_trigrams": 3})
    choices = [
        select_trial([looping, varied], SweepSettings(max_repeated_trigrams=cap)) for cap in (100, 5, 1)
    ]
    assert choices == [looping, varied, None]


def test_mistakes(cli, run, trained):
    for model, arguments, message in [
        (next(run.glob("checkpoint-*")), ["--save"], "a built-in model or a checkpoint"),
        (run, ["--num_beams", "1,0"], "'num_beams' cannot be 0"),
        (run, ["--split", "test"], "Unknown argument"),
        (run, ["--max_samples", 1], "at least two"),
        (run, ["--plot", "plot.png"], "SVG"),
    ]:
        result = cli("sweep", model, "--data", trained.data, *arguments)
        assert result.code == 1 and message in result.err
