"""Files of earlier formats are converted when they are read."""

import json
import re

import pytest

from paracap.metrics.notes import NoteCode
from paracap.reporting.hub.card import update_card
from paracap.reporting.report import update_report
from paracap.runs.record import DECODING_CHANGED_MESSAGE, Results, Run

# As releases 0.2.0 and 0.3.0 wrote them.
FORMAT_2_NOTES = {
    NoteCode.NOT_ENGLISH: (
        "The references are not in English, so METEOR and ROUGE-1, -2 and -Lsum, which are for English only, "
        "are withheld. In scripts written without spaces, each character counts as a word."
    ),
    NoteCode.UNKNOWN_PRETRAINING_DATA: (
        "We cannot know which photos this pretrained model has seen. These may be among them."
    ),
    NoteCode.BASELINE_NOT_BEATEN: (
        "This run beats not even one constant text, by CIDEr-D. "
        "Give it more images or epochs, or check its texts."
    ),
    NoteCode.DECODING_CHANGED: (
        "The model's decoding settings were changed by `paracap sweep` after these scores were measured."
    ),
    NoteCode.FEW_IMAGES: "On only 8 images the scores are rough, and the intervals too narrow.",
    "other_5": "A note that a user added.",
    "other_6": "Another one.",
}


@pytest.mark.parametrize("fixture_name", ["format_1", "format_2"])
def test_notes_get_codes_and_keep_their_messages(request, fixture_name):
    path = request.getfixturevalue(fixture_name) / "finished-run/results.json"
    stored = json.loads(path.read_text())
    stored["test"]["notes"] = list(FORMAT_2_NOTES.values())
    stored["also"] = {"other-test": stored["test"]}
    path.write_text(text := json.dumps(stored))

    results = Results.read(path.parent)

    assert results.own.notes == results.also["other-test"].notes == FORMAT_2_NOTES
    assert path.read_text() == text
    results.write(path.parent)
    assert json.loads(path.read_text())["format_version"] == 3
    assert Results.read(path.parent) == results


@pytest.mark.parametrize(("dataset", "expected"), [("flickr8k", "flickr8k"), ("owner/name", None)])
def test_format_1_data_is_public_only_if_built_in(format_1, dataset, expected):
    path = format_1 / "finished-run/results.json"
    stored = json.loads(path.read_text())
    stored["data"]["dataset"] = dataset
    path.write_text(json.dumps(stored))
    assert Results.read(path.parent).own.public_dataset == expected


@pytest.mark.parametrize("fixture_name", ["format_1", "format_2"])
@pytest.mark.parametrize("model_path", ["finished-run/model", "stock-model"])
def test_a_card_without_markers_is_updated_and_backed_up_once(request, fixture_name, model_path):
    model_directory = request.getfixturevalue(fixture_name) / model_path
    card, config = model_directory / "README.md", model_directory / "generation_config.json"
    card.write_text(original := card.read_text().replace("\n## Scores", "\nMy paragraph.\n\n## Scores"))

    for penalty in (3, 4):
        config.write_text(json.dumps(json.loads(config.read_text()) | {"trigram_penalty": penalty}))
        update_card(model_directory)

    text = card.read_text()
    assert re.findall(r"It applies `trigram_penalty: (.*)`", text) == ["4"]
    assert "gives the same text" not in text and "\nMy paragraph.\n" in text
    assert text.count("from paracap import") == text.count("They were measured with") == 1
    assert text.count(DECODING_CHANGED_MESSAGE) == (model_path == "stock-model")
    assert text.partition("## Training")[2] == original.partition("## Training")[2]
    assert [path.read_text() for path in model_directory.glob("README-*.md")] == [original]


@pytest.mark.parametrize("fixture_name", ["format_1", "format_2"])
def test_a_report_without_markers_gets_new_scores_and_keeps_the_rest(request, fixture_name):
    run_directory = request.getfixturevalue(fixture_name) / "finished-run"
    run, original = Run.read(run_directory), (run_directory / "report.html").read_text()
    run.results.own.scores["cider"] = 123.4

    update_report(run)

    scores, _, rest = (run_directory / "report.html").read_text().partition("<h2>Training</h2>")
    assert "123.4" in scores and scores.count("<h2>Scores</h2>") == 1
    assert rest == original.partition("<h2>Training</h2>")[2]
