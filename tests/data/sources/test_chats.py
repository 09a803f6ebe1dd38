import base64
import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from paracap.common.errors import UserError
from paracap.common.messages import ChatPrompt, Message
from tests import tiny, tiny_vlm
from tests.data.sources.making import get_records, get_texts, make_image_bytes, read, write

PROMPT, ANSWER, SYSTEM = "What is it?", "A dog.", "Be brief."
SYSTEM_MESSAGE = Message("system", SYSTEM)


def create_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def create_text_part(text):
    return {"type": "text", "text": text}


def create_exchange(*user_parts, prompt=PROMPT, answer=ANSWER):
    content = [*user_parts, create_text_part(prompt)] if user_parts else prompt
    return [create_message("user", content), create_message("assistant", answer)]


def create_sharegpt_turns(prompt):
    return [{"from": "human", "value": prompt}, {"from": "gpt", "value": ANSWER}]


def serialize_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read_record(directory, rows, **settings):
    [record] = get_records(read(write(directory, {"chat.json": rows}, ["a.jpg"]), **settings)).values()
    return record


QUESTION, REPLY = create_exchange(prompt=f"<image>{PROMPT}")
IMAGE_URL_PART = {"type": "image_url", "image_url": {"url": "a.jpg", "detail": "low"}}
GEMINI_CONTENTS = [
    {
        "role": "user",
        "parts": [{"fileData": {"mimeType": "image/jpeg", "fileUri": "a.jpg"}}, {"text": PROMPT}],
    },
    {"role": "model", "parts": [{"text": ANSWER}]},
]
LAYOUTS = {
    "llava": {"id": "7", "image": "a.jpg", "conversations": create_sharegpt_turns(f"<image>\n{PROMPT}")},
    "llama-factory": {"messages": [QUESTION, REPLY], "images": ["a.jpg"]},
    "llama-factory v1": {
        "messages": [
            create_message(
                "user", [{"type": "image_url", "value": "a.jpg"}, {"type": "text", "value": PROMPT}]
            ),
            create_message("assistant", [{"type": "text", "value": ANSWER}], loss_weight=1.0),
        ]
    },
    "llama-factory preference": {
        "conversations": [{"from": "human", "value": f"<image>{PROMPT}"}],
        "rejected": {"from": "gpt", "value": "A cat."},
        "chosen": {"from": "gpt", "value": ANSWER},
        "images": ["a.jpg"],
    },
    "alpaca": {"instruction": f"<image>{PROMPT}", "input": "", "output": ANSWER, "images": ["a.jpg"]},
    "ms-swift query": {"query": PROMPT, "response": ANSWER, "history": [], "images": ["a.jpg"]},
    "ms-swift image objects": {"query": PROMPT, "response": ANSWER, "images": [{"path": "a.jpg"}]},
    "ms-swift img tag": {"query": f"<img>a.jpg</img>{PROMPT}", "response": ANSWER},
    "ms-swift pairs": {
        "conversation": [{"human": PROMPT, "assistant": ANSWER}],
        "images": [{"path": "a.jpg"}],
    },
    "qwen-vl": {"id": "7", "conversations": create_sharegpt_turns(f"Picture 1: <img>a.jpg</img>\n{PROMPT}")},
    "qwen2-vl": {"messages": create_exchange({"type": "image", "image": "a.jpg"})},
    "qwen2-vl tokens": {
        "image": "a.jpg",
        "conversations": create_sharegpt_turns(f"<|vision_start|><|image_pad|><|vision_end|>{PROMPT}"),
    },
    "bare message list": create_exchange({"type": "image", "path": "a.jpg"}),
    "trl": {"images": ["a.jpg"], "messages": create_exchange({"type": "image", "index": 0, "text": None})},
    "trl completion": {"images": ["a.jpg"], "prompt": [QUESTION], "completion": [REPLY]},
    "trl string completion": {"image": "a.jpg", "prompt": [QUESTION], "completion": ANSWER},
    "trl string prompt": {"image": "a.jpg", "prompt": PROMPT, "completion": [REPLY]},
    "trl preference": {
        "images": ["a.jpg"],
        "prompt": [QUESTION],
        "rejected": [create_message("assistant", "A cat.")],
        "chosen": [REPLY],
    },
    "openai": {"messages": create_exchange(IMAGE_URL_PART)},
    "openai with tools": {"messages": create_exchange(IMAGE_URL_PART), "tools": [{"type": "function"}]},
    "openai separate image": {
        "messages": [create_message("user", PROMPT), create_message("user", [IMAGE_URL_PART]), REPLY]
    },
    "openai responses": {"input": create_exchange({"type": "input_image", "image_url": "a.jpg"})},
    "openai batch request": {
        "url": "/v1/chat/completions",
        "body": {"messages": create_exchange(IMAGE_URL_PART)},
    },
    "anthropic": {"messages": create_exchange({"type": "image", "source": {"type": "url", "url": "a.jpg"}})},
    "gemini": {"contents": GEMINI_CONTENTS},
    "ollama": {"messages": [create_message("user", PROMPT, images=["a.jpg"]), REPLY]},
    "cauldron": {"images": ["a.jpg"], "texts": [{"user": PROMPT, "assistant": ANSWER, "source": "x"}]},
    "paligemma": {"image": "a.jpg", "prefix": PROMPT, "suffix": ANSWER},
    "role columns": {"image": "a.jpg", "user": PROMPT, "assistant": ANSWER},
    "plain": {"image": "a.jpg", "prompt": PROMPT, "response": ANSWER},
    "other key names": {
        "pic": "a.jpg",
        "dialog": [{"who": "User", "says": PROMPT}, {"who": "Bot", "says": ANSWER}],
    },
    "other keys with metadata": {
        "image": "a.jpg",
        "turns": [
            {"speaker": "user", "utt": PROMPT, "lang": "en", "turn": 0},
            {"speaker": "assistant", "utt": ANSWER, "lang": "en", "turn": 1},
        ],
    },
    "datasets sequence": {"image": "a.jpg", "chat": {"from": ["human", "gpt"], "value": [PROMPT, ANSWER]}},
    "role keys": {"image": "a.jpg", "turns": [{"user": PROMPT}, {"assistant": ANSWER}]},
    "role tuples": {"image": "a.jpg", "messages": [["user", PROMPT], ["assistant", ANSWER]]},
    "markdown image": {"messages": create_exchange(prompt=f"![photo](a.jpg) {PROMPT}")},
    "caption column": {"image": "a.jpg", "caption": [QUESTION, REPLY]},
    "bedrock": {"messages": create_exchange({"image": {"source": {"s3Location": {"uri": "a.jpg"}}}})},
    "mixed content keys": {"image": "a.jpg", "messages": [QUESTION, {"role": "assistant", "text": ANSWER}]},
    "question list": {"image": "a.jpg", "qa": [{"question": PROMPT, "answer": ANSWER}]},
    "serialized": {"image": "a.jpg", "turns": json.dumps([QUESTION, REPLY])},
}
CONTAINERS = {
    "list": lambda row: [row, row],
    "lines": lambda row: serialize_lines(row, row),
    "wrapper": lambda row: {"version": 1, "data": [row, row]},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_chat_layout_is_read_in_every_container(tmp_path, layout):
    for name, create_contents in CONTAINERS.items():
        record = read_record(tmp_path, create_contents(LAYOUTS[layout]))
        assert record.image == str(tmp_path / "a.jpg"), name
        assert (record.texts, record.prompts, record.histories) == ((ANSWER,) * 2, (PROMPT,) * 2, ()), name
    assert get_records(read(tmp_path / "chat.json"))["a"] == record


@pytest.mark.parametrize("serialize", [json.dumps, repr])
def test_chat_in_a_csv_cell_is_parsed(tmp_path, serialize):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["images", "messages"], [serialize(["a.jpg"]), serialize([QUESTION, REPLY])]]
        )
    record = get_records(read(tmp_path))["a"]
    assert (record.texts, record.prompts) == ((ANSWER,), (PROMPT,))


@pytest.mark.parametrize(
    "row",
    [
        {"image": "a.jpg", "messages": [create_message("system", SYSTEM), QUESTION, REPLY]},
        {
            "image": "a.jpg",
            "messages": [create_message("developer", [create_text_part(SYSTEM)]), QUESTION, REPLY],
        },
        {"image": "a.jpg", "system": SYSTEM, "conversations": create_sharegpt_turns(PROMPT)},
        {"image": "a.jpg", "system": SYSTEM, "instruction": PROMPT, "output": ANSWER},
        {"image": "a.jpg", "prompt": [create_message("system", SYSTEM), QUESTION], "completion": [REPLY]},
        {"systemInstruction": {"role": "user", "parts": [{"text": SYSTEM}]}, "contents": GEMINI_CONTENTS},
    ],
)
def test_system_message_is_kept(tmp_path, row):
    record = read_record(tmp_path, serialize_lines(row))
    assert record.chat_prompts == (ChatPrompt(PROMPT, (SYSTEM_MESSAGE,)),)
    assert read_record(tmp_path, [row], prompt="Caption it.").chat_prompts == (
        ChatPrompt("Caption it.", (SYSTEM_MESSAGE,)),
    )


def test_system_message_in_a_file_reaches_the_model(cli, tmp_path, without_java):
    model = tiny_vlm.write_model(tmp_path / "model", "idefics3")
    tiny.create_image("red").save(tmp_path / "a.png")
    losses = []
    for system_prompt in ("the grass is green", "the water is blue"):
        messages = [create_message("system", system_prompt), *create_exchange(prompt="a", answer="red")]
        write(tmp_path, {"test.jsonl": {"image": "a.png", "messages": messages}})
        result = cli("evaluate", model, "--data", tmp_path / "test.jsonl", "--max_new_tokens", 2, "--json")
        assert result.code == 0, result.err
        losses.append(json.loads(result.out)["loss"])
    assert losses[0] != pytest.approx(losses[1])


def test_system_message_changes_only_the_prompts_fingerprint(tmp_path):
    row = LAYOUTS["llava"]
    corpora = [
        read(write(tmp_path, {"a.json": [row | {"system": text}]})) for text in ("", SYSTEM, "Be long.")
    ]
    assert len({corpus.fingerprint for corpus in corpora}) == 1
    assert len({corpus.prompts_fingerprint for corpus in corpora}) == 3


@pytest.mark.parametrize("suffix", ["json", "parquet"])
def test_each_text_of_an_image_keeps_its_own_history(tmp_path, suffix):
    image = "a.jpg" if suffix == "json" else {"bytes": make_image_bytes(), "path": "a.jpg"}
    conversations = [
        create_exchange(answer="One."),
        [create_message("system", SYSTEM), *create_exchange(answer="Two.\nThree.")],
        create_exchange(answer="Four."),
    ]
    rows = [{"images": [image], "dialog": messages} for messages in conversations]
    if suffix == "json":
        write(tmp_path, {"a.json": rows})
    else:
        pq.write_table(
            pa.Table.from_pylist([*rows, {"images": [], "dialog": conversations[0]}]), tmp_path / "a.parquet"
        )
    [record] = get_records(read(tmp_path, line_breaks="split")).values()
    assert record.texts == ("One.", "Two.", "Three.", "Four.")
    assert record.histories == ((), (SYSTEM_MESSAGE,), (SYSTEM_MESSAGE,), ())
    assert record.prompts == (PROMPT,) * 4


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [*create_exchange(prompt="Hi", answer="Hello"), QUESTION, REPLY]},
        {"prompt": [*create_exchange(prompt="Hi", answer="Hello"), QUESTION], "completion": [REPLY]},
        {"history": [["Hi", "Hello"]], "query": PROMPT, "response": ANSWER},
    ],
)
def test_turns_before_the_image_are_history(tmp_path, row):
    record = read_record(tmp_path, [row | {"image": "a.jpg"}])
    assert record.texts == (ANSWER,)
    assert record.chat_prompts == (
        ChatPrompt(PROMPT, (Message("user", "Hi"), Message("assistant", "Hello"))),
    )


def test_answer_with_zero_weight_is_history(tmp_path):
    messages = [QUESTION, create_message("assistant", "A cat.", weight=0), *create_exchange(prompt="Sure?")]
    record = read_record(tmp_path, [{"image": "a.jpg", "messages": messages}])
    assert record.texts == (ANSWER,)
    assert record.histories == ((Message("user", PROMPT, has_image=True), Message("assistant", "A cat.")),)


def test_alpaca_input_follows_the_instruction(tmp_path):
    row = {"image": "a.jpg", "instruction": PROMPT, "input": "One word.", "output": ANSWER}
    assert read_record(tmp_path, [row]).prompts == (f"{PROMPT}\nOne word.",)


def test_base64_image_is_read_and_its_id_does_not_depend_on_the_cache(tmp_path, monkeypatch):
    url = "data:image/png;base64," + base64.b64encode(make_image_bytes(5)).decode()
    write(
        tmp_path,
        {"data/a.jsonl": {"messages": create_exchange({"type": "image_url", "image_url": {"url": url}})}},
    )
    fingerprints = set()
    for cache_name in ("one", "two"):
        monkeypatch.setenv("PARACAP_CACHE", str(tmp_path / cache_name))
        corpus = read(tmp_path / "data")
        [record] = get_records(corpus).values()
        assert Path(record.image).read_bytes() == make_image_bytes(5)
        fingerprints.add(corpus.fingerprint)
    assert len(fingerprints) == 1


def test_text_only_conversations_and_later_answers_are_counted(tmp_path, caplog):
    rows = [
        {"id": 1, "messages": [QUESTION, REPLY]},
        {
            "images": ["a.jpg"],
            "messages": [QUESTION, REPLY, *create_exchange(prompt="Why?", answer="It barks.")],
        },
        {"images": ["a.jpg"], "messages": create_exchange(prompt="Its colour?", answer="Brown.")},
    ]
    record = read_record(tmp_path, rows)
    assert (record.texts, record.prompts) == ((ANSWER, "Brown."), (PROMPT, "Its colour?"))
    assert "1 conversations with no image" in caplog.text and "1 conversations' turns after" in caplog.text


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (
            [{"image": "a.jpg", "captions": [{"text": "1", "by": "human"}, {"text": "2", "by": "model"}]}],
            ["1", "2"],
        ),
        (
            {
                "data": [
                    {"image": "a.jpg", "text": "1", "by": "human"},
                    {"image": "a.jpg", "text": "2", "by": "ai"},
                ]
            },
            ["1", "2"],
        ),
        ({"data": [{"image": "a.jpg", "question": PROMPT, "answer": "1"}]}, ["1"]),
        ([{"image": "a.jpg", "alt": "1", "meta": {"by": "model", "version": "2"}}], ["1"]),
        ({"a": {"caption": "1", "tags": "x"}, "b": {"tags": "y"}}, ["1"]),
        ({"7": LAYOUTS["llava"]}, [ANSWER]),
    ],
    ids=["caption authors", "row authors", "wrapped questions", "metadata", "kohya", "keyed conversations"],
)
def test_rows_that_resemble_turns_or_wrappers_are_read_as_rows(tmp_path, contents, expected):
    assert get_texts(read(write(tmp_path, {"meta.json": contents}, ["a.jpg"]))) == {"a": expected}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"image": "a.jpg", "messages": [QUESTION, create_message("curator", "Hm."), REPLY]},
            "role 'curator'",
        ),
        (
            {"image": "a.jpg", "english": [QUESTION, REPLY], "german": [QUESTION, REPLY]},
            "'english', 'german'",
        ),
        ({"messages": create_exchange(IMAGE_URL_PART, {"type": "image", "image": "b.jpg"})}, "2 images"),
        ({"before": "a.jpg", "after": "b.jpg", "messages": [QUESTION, REPLY]}, "Choose with --image_column"),
        ({"id": 1, "messages": [QUESTION, REPLY]}, "none of its 1 conversations names an image"),
        ({"image": "a.jpg", "conversations": [[PROMPT, ANSWER]]}, "have no roles"),
        ({"image": "a.jpg", "text": PROMPT, "answer": ANSWER}, "'text', 'answer'"),
        ({"image": "a.jpg", "prompt": PROMPT, "label": ANSWER}, "'prompt', 'label'"),
    ],
)
def test_ambiguous_row_is_rejected(tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        read(write(tmp_path, {"a.jsonl": row}) / "a.jsonl")
