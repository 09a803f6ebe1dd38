"""`paracap caption --data TABLE`: one output row for each input row, with its columns."""

import datetime
import json
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from paracap.common.errors import UserError
from paracap.config.data import SourceSettings
from paracap.data.sources import open_corpus
from paracap.inference import sources
from tests import tiny, tiny_vlm
from tests.cli.rows import edit_row, read_column, read_rows, write_rows
from tests.cli.stub_model import format_caption

ROWS = [
    {"media_id": "007", "image": "images/a.png", "title": "Report", "model": "-5", "alt": ""},
    {"media_id": "502", "image": "images/b.png", "title": "Contact", "model": "X1", "alt": "Given"},
    {"media_id": "503", "image": "images/a.png", "title": "Investors", "model": "X2", "alt": ""},
]
COMMAND = ["caption", "first", "--data", "cms.csv", "--prompt", "For {title}"]
each_format = pytest.mark.parametrize("output", ["out.csv", "out.jsonl", "out.parquet"])


def format_row_caption(row):
    return format_caption(row["image"], prompt=f"For {row['title']}")


@each_format
def test_each_input_row_gets_an_output_row_that_reads_back(cli, stub, tmp_path, output):
    rows = [row | {"caption": "Old", "text": "Other", "question": "Unused"} for row in ROWS]
    write_rows("cms.csv", rows)
    path = f"elsewhere/{output}"
    assert cli(*COMMAND, "--output", path).code == 0

    for row, written in zip(rows, read_rows(path), strict=True):
        renamed = {f"source_{key}" if key in ("model", "caption") else key: cell for key, cell in row.items()}
        assert written.items() >= (renamed | {"caption": format_row_caption(row), "model": "first"}).items()
    records = [record for split in open_corpus(path, SourceSettings()).splits.values() for record in split]
    assert {(r.image, *pair) for r in records for pair in zip(r.prompts, r.texts, strict=True)} == {
        (str(tmp_path / row["image"]), f"For {row['title']}", format_row_caption(row)) for row in rows
    }


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl", "out.parquet", "other/out.csv", "cms.csv"])
def test_output_column_fills_only_empty_cells(cli, stub, output):
    write_rows("cms.csv", ROWS)
    for _ in range(2):
        assert cli(*COMMAND, "--output", output, "--output_column", "alt").code == 0
    for row, written in zip(ROWS, read_rows(output), strict=True):
        assert list(written.items())[:5] == list(
            (row | {"alt": row["alt"] or format_row_caption(row)}).items()
        )
    assert len(stub.captioned) == 2
    assert "model-labelled: 2," in cli("data", output, "--text_column", "alt", "--records").err

    edit_row("cms.csv", 2, title="Shareholders")
    assert cli(*COMMAND, "--output", output, "--output_column", "alt").code == 0
    assert read_column(output, "alt")[1:] == [
        "Given",
        format_caption("images/a.png", prompt="For Shareholders"),
    ]
    assert len(stub.captioned) == 3


def test_output_column_ignores_case_and_allows_json_rows_without_it(cli, stub):
    write_rows("in.jsonl", [{"image": "images/gone.png"}, {"image": "images/a.png", "Alt": "Given"}])
    command = ["caption", "first", "--data", "in.jsonl", "--output", "out.jsonl", "--output_column", "alt"]
    assert cli(*command).code == 1
    Path("images/gone.png").write_text("found")
    assert cli(*command).code == 0
    assert read_column("out.jsonl", "Alt") == [format_caption("images/gone.png"), "Given"]


def test_output_column_follows_text_that_is_typed_into_the_input(cli, stub):
    write_rows("cms.csv", ROWS)
    cli(*COMMAND, "--output", "out.csv", "--output_column", "alt")
    edit_row("cms.csv", 0, alt="Typed later")
    edit_row("cms.csv", 1, alt="")
    cli(*COMMAND, "--output", "out.csv", "--output_column", "alt")
    assert read_column("out.csv", "alt") == ["Typed later", *map(format_row_caption, ROWS[1:])]


@each_format
@pytest.mark.parametrize("has_id", [True, False])
def test_corrected_input_updates_its_own_row_after_the_output_was_sorted(cli, stub, output, has_id):
    rows = [{key: cell for key, cell in row.items() if has_id or key != "media_id"} for row in ROWS]
    write_rows("cms.csv", rows)
    cli(*COMMAND, "--output", output)
    edit_row(output, 0, caption="Typed", **{"media_id": "7"} if has_id else {})  # As Excel saves "007".
    edit_row(output, 1, title="Typed title")
    write_rows(output, read_rows(output)[::-1])
    rows[1]["title"], rows[2]["title"] = "Contact us", "Shareholders"
    write_rows("cms.csv", rows)

    result = cli(*COMMAND, "--output", output)

    assert read_column(output) == [format_row_caption(rows[2]), format_row_caption(rows[1]), "Typed"]
    assert read_column(output, "title") == ["Shareholders", "Typed title", "Report"]
    assert "request changed: 2." in result.err


def test_inserted_removed_and_repointed_input_rows(cli, stub):
    write_rows("cms.csv", ROWS)
    cli(*COMMAND, "--output", "out.csv")
    edit_row("out.csv", 0, caption="Typed")
    rows = [ROWS[1] | {"image": "images/c.png"}, ROWS[0] | {"media_id": "new"}, ROWS[2]]
    write_rows("cms.csv", rows)
    result = cli(*COMMAND, "--output", "out.csv")
    assert read_column("out.csv", "media_id") == ["007", "502", "new", "503"]
    assert read_column("out.csv") == ["Typed", *map(format_row_caption, rows)]
    assert "no longer in the input table: 1." in result.err


@each_format
def test_invalid_rows_fail_alone_and_are_retried(cli, stub, output):
    write_rows("cms.csv", [ROWS[0] | {"title": " "}, ROWS[1], ROWS[2] | {"image": ""}])
    result = cli(*COMMAND, "--output", output)
    assert result.code == 1 and read_column(output) == ["", format_row_caption(ROWS[1]), ""]
    first, _, last = read_column(output, "error")
    assert "cms.csv, line 2" in first and "{title}, which is empty" in first
    assert "cms.csv, line 4: No image is named" in last
    assert cli("data", output, "--records").code == 0

    write_rows("cms.csv", ROWS)
    assert cli(*COMMAND, "--output", output).code == 0
    assert read_column(output) == list(map(format_row_caption, ROWS)) and not any(
        read_column(output, "error")
    )


def test_empty_prompt_cell_fails_alone_in_shards_and_is_refused_in_training(cli, trained, tmp_path):
    tiny.create_image("red").save(tmp_path / "a.png")
    image = {"bytes": (tmp_path / "a.png").read_bytes(), "path": None}
    rows = [{"id": "1", "image": image, "title": None}, {"id": "2", "image": image, "title": "Hat"}]
    write_rows(tmp_path / "shard.parquet", rows)
    options = ["--prompt", "Sell {title}", "--max_new_tokens", 2, "--min_new_tokens", 2, "--json"]
    result = cli(
        "caption", tiny_vlm.write_model(tmp_path / "model"), "--data", tmp_path / "shard.parquet", *options
    )
    first, second = map(json.loads, result.out.splitlines())
    assert "#train/1: The prompt takes {title}, which is empty" in first["error"] and second["caption"]

    write_rows(tmp_path / "shop.csv", [{"image": "a.png", "title": "", "caption": "A hat."}])
    with pytest.raises(UserError, match=r"line 2: The prompt takes \{title\}, which is empty"):
        open_corpus(str(tmp_path / "shop.csv"), SourceSettings(prompt="Sell {title}"))


def test_overlong_prompt_cell_fails_alone_by_line(cli, photos):
    titles = ["the " * 2000 if index == 17 else "the" for index in range(40)]
    write_rows("cms.csv", [{"image": "photos/red.png", "title": title} for title in titles])
    options = ["--prompt", "{title}", "--max_new_tokens", 2, "--min_new_tokens", 2, "--output", "out.csv"]
    result = cli("caption", tiny_vlm.write_model(Path("model")), "--data", "cms.csv", *options)
    assert result.code == 1 and "Images captioned: 39. Failed: 1." in result.err
    assert [index for index, text in enumerate(read_column("out.csv")) if not text] == [17]
    assert read_column("out.csv", "error")[17].startswith("cms.csv, line 19: ")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--output", "cms.csv"], "fill a table's column with --output_column"),
        (["--output_column", "alt"], "needs --output"),
        (["--output", "out.csv", "--output_column", "image"], "is the image column"),
        (["--output", "out.csv", "--prompt", "{titel}"], "Did you mean 'title'"),
        (["--sidecar"], "several prompts"),
    ],
)
def test_invalid_options_are_refused_with_the_table_unchanged(cli, stub, options, message):
    write_rows("cms.csv", ROWS)
    result = cli(*COMMAND, *options)
    assert result.code == 1 and message in result.err
    assert read_rows("cms.csv") == ROWS and not Path("out.csv").exists()


def test_parquet_columns_keep_their_types(cli, stub):
    table = pa.table(
        {
            "path": ["images/a.png", "images/b.png"],
            "count": pa.array([1, None], pa.int16()),
            "day": [datetime.date(2020, 1, 2), None],
            "tags": pa.array([[("key", 1.5)], []], pa.map_(pa.string(), pa.float32())),
        }
    )
    parquet.write_table(table, "in.parquet")
    for model in ("first", "second"):
        assert cli("caption", model, "--data", "in.parquet", "--output", "out.parquet").code == 0
        assert parquet.read_table("out.parquet", columns=table.column_names).equals(table)

    write_rows(
        "in.jsonl",
        [
            {"image": "images/a.png", "size": 1, "price": 2},
            {"image": "images/b.png", "size": "L", "price": 2.5},
        ],
    )
    assert cli("caption", "first", "--data", "in.jsonl", "--output", "mixed.parquet").code == 0
    assert [(row["size"], row["price"]) for row in read_rows("mixed.parquet")] == [("1", 2.0), ("L", 2.5)]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_continuing_does_not_hold_the_rows_in_memory(cli, stub, monkeypatch, suffix):
    monkeypatch.setattr(sources, "LOCATOR_BATCH_SIZE", 10)
    monkeypatch.setattr("paracap.common.text_files.CHUNK_SIZE", 1 << 14)
    rows = [{"id": str(index), "image": "images/a.png", "notes": "x" * 20_000} for index in range(300)]
    command = ["caption", "first", "--data", f"in.{suffix}", "--output", f"out.{suffix}"]
    write_rows(f"in.{suffix}", rows[1:])
    cli(*command)
    write_rows(f"in.{suffix}", rows)
    tracemalloc.start()
    try:
        assert cli(*command).code == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert read_column(f"out.{suffix}", "id") == [row["id"] for row in rows]
    assert peak < Path(f"in.{suffix}").stat().st_size / 2
