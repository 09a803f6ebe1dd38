import json
import subprocess
import sys
from itertools import starmap

import pytest

from paracap.config.data import SourceSettings
from paracap.evaluation.caption_files import read_predictions
from paracap.metrics.scoring import score
from tests.data.sources.making import get_ids, read, write

pytestmark = pytest.mark.usefixtures("without_java")

PREDICTIONS = {42: "A dog runs on grass.", 7: "Two cats\u2028sleep."}
REFERENCES = {7: ["Two cats sleep on a bed.", "Cats asleep."], 42: ["A brown dog runs."], 9: ["A bus."]}
RESULTS = [{"image_id": image, "caption": text} for image, text in PREDICTIONS.items()]
CAPTIONS = [(image, text) for image, texts in REFERENCES.items() for text in texts]
ANNOTATIONS = {
    "images": [{"id": image, "file_name": f"photo-{image}.jpg"} for image in REFERENCES],
    "annotations": [
        {"id": n, "image_id": image, "caption": text} for n, (image, text) in enumerate(CAPTIONS)
    ],
}


def to_json_lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def make_records(id_form):
    return to_json_lines(
        *({"split": "test", "id": id_form.format(n), "texts": texts} for n, texts in REFERENCES.items())
    )


def make_captions(path_form):
    return to_json_lines(*({"path": path_form.format(n), "caption": text} for n, text in PREDICTIONS.items()))


@pytest.fixture
def files(tmp_path):
    def write(predictions, references):
        paths = tmp_path / "predictions.json", tmp_path / "references.json"
        for path, content in zip(paths, (predictions, references), strict=True):
            text = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
            path.write_bytes(text.encode() if isinstance(text, str) else text)
        return paths

    return write


@pytest.mark.parametrize(
    ("predictions", "references"),
    [
        pytest.param(RESULTS, ANNOTATIONS, id="coco"),
        pytest.param(PREDICTIONS, REFERENCES, id="mappings"),
        pytest.param({n: [text] for n, text in PREDICTIONS.items()}, ANNOTATIONS, id="lists of one"),
        pytest.param(to_json_lines(*RESULTS), to_json_lines(*ANNOTATIONS["annotations"]), id="json lines"),
        pytest.param("\ufeff" + to_json_lines(*RESULTS).replace("\n", "\r\n\r\n"), REFERENCES, id="windows"),
        pytest.param(RESULTS, make_records("{}"), id="data records"),
        pytest.param(to_json_lines(*RESULTS).encode("utf-16"), REFERENCES, id="utf-16"),
        pytest.param(
            [{"id": n, "prediction": text} for n, text in PREDICTIONS.items()], REFERENCES, id="prediction"
        ),
        pytest.param(
            RESULTS, [{"image": f"img/{n}.jpg", "text": text} for n, text in CAPTIONS], id="id to file"
        ),
        pytest.param(
            RESULTS,
            ANNOTATIONS | {"annotations": [*ANNOTATIONS["annotations"], RESULTS[0] | {"is_precanned": True}]},
            id="flagged",
        ),
        pytest.param(make_captions("/photos/{}.jpg"), make_records("{}"), id="path to stem"),
        pytest.param(make_captions("C:\\photos\\{}.jpg"), make_records("{}.jpg"), id="path to name"),
        pytest.param(make_captions("photos/{}/a.jpg"), make_records("{}/a.jpg"), id="path to relative path"),
        pytest.param(make_captions("photos/photo-{}.jpg"), ANNOTATIONS, id="path to file_name"),
        pytest.param(make_captions("COCO_val2014_{:012}.jpg"), make_records("{}"), id="path to coco number"),
        pytest.param(
            make_captions("{}.jpg") + to_json_lines({"path": "9.jpg", "error": "bad"}),
            REFERENCES,
            id="failure",
        ),
    ],
)
def test_every_format_gives_the_same_scores(cli, files, predictions, references):
    result = cli("score", *files(predictions, references), "--json", "--subset")
    printed = json.loads(result.out)
    expected = score(list(PREDICTIONS.values()), [REFERENCES[image] for image in PREDICTIONS])
    assert result.code == 0
    assert expected.values.items() <= printed.items()
    assert printed["intervals"]["cider"] == list(expected.intervals["cider"])
    assert (printed["images"], printed["references_without_prediction"]) == (2, 1)


def create_reply(text):
    return {"role": "assistant", "content": text}


PROMPT = "Describe the image."
USER_MESSAGE = {"role": "user", "content": f"<image>{PROMPT}"}
TOOL_OUTPUTS = {
    "llama-factory": lambda id, text: {"image_id": id, "prompt": PROMPT, "predict": text, "label": "No."},
    "output": lambda id, text: {"image_id": id, "prompt": PROMPT, "output": text},
    "llava": lambda id, text: {"question_id": 0, "image": f"{id}.jpg", "prompt": PROMPT, "text": text},
    "vlmevalkit": lambda id, text: {"id": id, "question": PROMPT, "answer": "No.", "prediction": text},
    "ms-swift": lambda id, text: {
        "response": text,
        "labels": "No.",
        "messages": [USER_MESSAGE, create_reply("No.")],
        "images": [{"bytes": None, "path": f"{id}.jpg"}],
    },
    "chat": lambda id, text: {"id": id, "messages": [USER_MESSAGE, create_reply(text)]},
    "lmms-eval": lambda id, text: {
        "doc_id": 0,
        "doc": {"question": PROMPT, "answer": ["No."], "caption": "No.", "id": 0, "file_name": f"{id}.jpg"},
        "target": "No.",
        "resps": [[text]],
        "filtered_resps": [text],
    },
    "openai batch": lambda id, text: {
        "id": "batch_req_1",
        "custom_id": f"{id}.jpg",
        "response": {"status_code": 200, "body": {"choices": [{"index": 0, "message": create_reply(text)}]}},
        "error": None,
    },
    "openai responses batch": lambda id, text: {
        "custom_id": id,
        "response": {
            "body": {"output": [{"type": "reasoning"}, create_reply([{"type": "output_text", "text": text}])]}
        },
    },
    "anthropic batch": lambda id, text: {
        "custom_id": id,
        "result": {"type": "succeeded", "message": create_reply([{"type": "text", "text": text}])},
    },
    "gemini batch": lambda id, text: {
        "key": id,
        "response": {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}}]},
    },
}


@pytest.mark.parametrize("tool", TOOL_OUTPUTS)
def test_prediction_is_the_output_and_never_the_prompt_or_label(tmp_path, tool):
    write(tmp_path, {"a.jsonl": to_json_lines(*starmap(TOOL_OUTPUTS[tool], PREDICTIONS.items()))})
    entries = read_predictions(tmp_path / "a.jsonl", SourceSettings(), None)
    assert {entry.name.removesuffix(".jpg"): entry.texts for entry in entries} == {
        "42": ["A dog runs on grass."],
        "7": ["Two cats sleep."],
    }


@pytest.mark.parametrize("source", ["a.csv", "."])
def test_only_the_predicted_splits_must_be_complete(cli, tmp_path, source):
    table = "image,caption,split\n42,A dog.,test\n7,Cats.,test\n9,A bus.,train\n"
    write(tmp_path, {"data/a.csv": table, "whole.json": RESULTS, "partial.json": RESULTS[:1]})
    assert cli("score", tmp_path / "whole.json", tmp_path / "data" / source).code == 0
    assert "1 of the 2 images" in cli("score", tmp_path / "partial.json", tmp_path / "data" / source).err


def test_made_training_split_is_not_a_complete_set_of_predictions(cli, tmp_path):
    write(tmp_path, {"data/a.json": {f"{number}.jpg": "A dog." for number in range(4)}})
    write(tmp_path, {"a.json": dict.fromkeys(get_ids(read(tmp_path / "data"))["train"], "A dog.")})
    assert "2 of the 4 images" in cli("score", tmp_path / "a.json", tmp_path / "data").err


def test_one_json_line_is_a_record_and_not_a_mapping(cli, files):
    result = cli("score", *files(to_json_lines(RESULTS[0]), REFERENCES), "--json", "--subset")
    assert json.loads(result.out)["images"] == 1


def test_the_table_goes_to_stdout_and_notes_to_stderr(cli, files):
    result = cli("score", *files(RESULTS, ANNOTATIONS), "--subset")
    assert "CIDEr-D" in result.out and "not computed" in result.out
    assert "Install Java" in result.err and "no prediction, left out: 1." in result.err


@pytest.mark.parametrize(
    ("predictions", "references", "cause"),
    [
        ({5: "a"}, REFERENCES, "'5' is not in"),
        (
            [*RESULTS, {"image_id": "42", "caption": "a"}],
            REFERENCES,
            "exactly one prediction for the id '42'",
        ),
        ('{"42": "a", "42": "b"}', REFERENCES, "the key '42' twice"),
        (ANNOTATIONS, RESULTS, "predictions file before the references"),
        (make_captions("a/{}.jpg") + make_captions("b/{}.jpg"), REFERENCES, "exactly one prediction"),
        (make_captions("{}.jpg"), make_records("{}") * 2, "the id '42' twice"),
        (
            make_captions("a/{}.jpg"),
            make_records("{}") + make_records("{}.jpg"),
            "fits both '42' and '42.jpg'",
        ),
        (RESULTS, REFERENCES | {42: []}, "no text for the id '42'"),
        ([{"image_id": 42, "caption": None}], REFERENCES, "has no text for '42'"),
        ([{"image_id": 4.2, "caption": "a"}], REFERENCES, "item 1: The image is 4.2"),
        (RESULTS, REFERENCES, "no prediction for 1 of the 3 images"),
        (
            make_captions("{}.jpg") + to_json_lines({"path": "9.jpg", "error": "bad"}),
            REFERENCES,
            "such as '9'",
        ),
        *(
            ([{"id": 42, name: "a", "guess": "b"}], REFERENCES, "Name it with --prediction_column")
            for name in ("prompt", "question", "title", "reference", "label")
        ),
        ([{"id": 42, "text": "a", "output": "b"}], REFERENCES, "Choose with --prediction_column"),
        ([{"id": 42, "caption": "a", "response": "b"}], REFERENCES, "Choose with --prediction_column"),
        ([{"id": n, "text": "Describe it."} for n in REFERENCES], REFERENCES, "may be a prompt"),
        ([{"question_id": 0, "image": "42.jpg", "text": "Describe it."}], REFERENCES, "may be a prompt"),
        (RESULTS, [{"id": 42, "prompt": "Describe it.", "predict": "a", "label": "b"}], "--text_column"),
        (["a dog"], REFERENCES, "item 1: expected"),
        ("image,caption\n42,a dog\n", REFERENCES, "line 1: not valid JSON"),
        (to_json_lines(*RESULTS)[:-5], REFERENCES, "line 2"),
        ("", REFERENCES, "holds no texts"),
        (RESULTS, {"annotations": []}, "holds no texts"),
        (
            make_captions("{}.jpg").replace("dog", "犬").replace("\u2028", " ").encode("gbk") + b"\x81",
            REFERENCES,
            "Save it as UTF-8",
        ),
        (to_json_lines(RESULTS[0] | {"prediction": "A cat."}), REFERENCES, "Choose with --prediction_column"),
    ],
)
def test_a_bad_file_gets_a_one_line_message(cli, files, predictions, references, cause):
    result = cli("score", *files(predictions, references))
    assert (result.code, result.out, result.err.count("\n")) == (1, "", 1)
    assert cause in result.err


def test_a_missing_file_is_named(cli, tmp_path):
    result = cli("score", tmp_path / "absent.json", tmp_path)
    assert result.code == 1 and "absent.json: No such file" in result.err


def test_scoring_imports_no_heavy_library(files):
    program = (
        "import sys; from paracap.cli.main import main; main(sys.argv[1:]); "
        "print({'torch', 'transformers', 'datasets', 'evaluate'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", program, "score", *files(RESULTS, ANNOTATIONS), "--subset"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.endswith("set()\n")


def test_references_are_what_training_would_read(cli, tmp_path):
    rows = "".join(f"{image}.jpg;{text}\n" for image, text in CAPTIONS)
    paragraphs = [{"image_id": n, "url": "", "paragraph": text} for n, text in CAPTIONS]
    write(tmp_path, {"own/a.csv": f"Bild;Satz\n{rows}", "paragraphs_v1.json": paragraphs})
    predictions = (
        write(tmp_path, {"p.csv": "image,guess\n42,A dog runs on grass.\n7,Two cats sleep."}) / "p.csv"
    )

    def compute_bleu(*references):
        return json.loads(
            cli("score", predictions, *references, "--prediction_column", "guess", "--json", "--subset").out
        )["bleu1"]

    texts, columns = list(PREDICTIONS.values()), ["--image_column", "Bild", "--text_column", "Satz"]
    expected = score(texts, [REFERENCES[42], REFERENCES[7]], full=False).values["bleu1"]
    assert (
        compute_bleu(tmp_path / "own", *columns) == compute_bleu(tmp_path / "own/a.csv", *columns) == expected
    )
    first_only = score(texts, [REFERENCES[42], REFERENCES[7][:1]], full=False).values["bleu1"]
    assert compute_bleu(tmp_path / "paragraphs_v1.json") == first_only != expected
