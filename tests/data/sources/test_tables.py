import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from paracap.common.errors import UserError
from tests.data.sources.making import get_ids, get_records, get_texts, make_zip, read, write

A, B, C = 'A café, with "red" chairs.', "Two chairs.", "A dog; it is wet."
QUOTED = '"A café, with ""red"" chairs."'
CLEAN = f"image,caption\nimg/007.jpg,{QUOTED}\nimg/007.jpg,{B}\nimg/b.png,{C}\n"
ROWS = [{"image": "img/007.jpg", "caption": [A, B]}, {"image": "img/b.png", "caption": C}]
LINES = "\n".join(map(json.dumps, ROWS))
TABS = f"img/007.jpg\t{A}\nimg/007.jpg\t{B}\nimg/b.png\t{C}\n"
CELLS = [["image", "caption"], ["img/007.jpg", A], ["img/007.jpg", B], ["img/b.png", C]]


def make_workbook(merged=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    book.save(file := io.BytesIO())
    return file.getvalue()


def make_annotation(text):
    texts = text if isinstance(text, list) else [text]
    return {"result": [{"type": "textarea", "from_name": "words", "value": {"text": texts}}]}


FORMS = {
    "clean.csv": CLEAN,
    "bom-crlf.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "no-bom-utf-16.csv": CLEAN.encode("utf-16-le"),
    "unicode-text.txt": ("image\ttext\n" + TABS).encode("utf-16"),
    "book.xlsx": make_workbook(Sheet1=[["Spring"], [], *CELLS], Notes=[["Taken in May"]]),
    "merged.xlsx": make_workbook(["A1:B2", "A4:A5", "F3:F9", "A20:A21"], Sheet1=[["Spring"], [], *CELLS]),
    "text-first.tsv": "".join(f"{text}\t{image}\n" for image, text in CELLS[1:]),
    "rows.jsonlines": LINES,
    "label-studio.json": [
        {"id": n, "data": {"image": row["image"]}, "predictions": [make_annotation("A guess.")]}
        | {
            "annotations": [
                make_annotation(row["caption"]),
                make_annotation("Skipped.") | {"was_cancelled": True},
            ]
        }
        for n, row in enumerate(ROWS)
    ],
    "code-fence.csv": f"```csv\n{CLEAN}```\n",
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": f'sep=;\nimage;caption\nimg/007.jpg;{QUOTED}\nimg/007.jpg;{B}\nimg/b.png;"{C}"',
    "header.csv": CLEAN.replace("image,caption", " File Name , CAPTION "),
    "title.csv": "My photos, spring,\n,\n" + CLEAN.replace("\n", ",\n,,\n\n"),
    "backslashes.csv": CLEAN.replace("img/", ".\\img\\"),
    "other-computer.csv": CLEAN.replace("img/", "C:\\Users\\me\\img\\"),
    "bare-names.csv": CLEAN.replace("img/", ""),
    "ids.csv": CLEAN.replace("img/", "").replace(".jpg", "").replace(".png", ""),
    "line-break.csv": CLEAN.replace(", with", ",\r\n  with"),
    "spaces.csv": CLEAN.replace("g,", "g, "),
    "control.csv": CLEAN.replace(B, f"\x1b[32m{B}\x1b[0m\x00"),
    "mac-accents.csv": CLEAN.replace("é", "e\u0301"),
    "joined.csv": CLEAN.replace("img/b", "\ufeffimage,caption\nimg/b"),
    "wide.csv": f"image,caption_1,caption_2\nimg/007.jpg,{QUOTED},{B}\nimg/b.png,{C}",
    "twice.csv": f"image,caption,caption\nimg/007.jpg,{QUOTED},{B}\nimg/b.png,{C},",
    "pandas.csv": f""",image,captions\n0,img/007.jpg,"['{QUOTED[1:-1]}', '{B}']"\n1,img/b.png,['{C}']""",
    "numpy.csv": f"""image,captions\nimg/007.jpg,"['{QUOTED[1:-1]}'\n '{B}']"\nimg/b.png,['{C}']""",
    "plain.tsv": "image\ttext\n" + TABS,
    "no-header.txt": TABS,
    "numbered.txt": TABS.replace("\t", "#0\t"),
    "rows.jsonl": "\ufeff" + LINES + "\n\n",
    "lines.json": LINES,
    "list.json": ROWS,
    "wrapped.json": {"version": 1, "name": "mine", "data": ROWS},
    "mapping.json": {row["image"]: row["caption"] for row in ROWS},
    "objects.jsonl": LINES.replace(json.dumps(C), json.dumps([{"text": C}])),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_table_gives_the_same_records(tmp_path, name):
    write(tmp_path, {name: FORMS[name]}, ["img/007.jpg", "img/b.png"])
    for source in (tmp_path / name, tmp_path):
        corpus = read(source)
        assert get_texts(corpus) == {"007": [A, B], "b": [C]}
        assert get_records(corpus)["007"].image == str(tmp_path / "img/007.jpg")


FAULTS = [
    ("a.csv", "image,caption\na.jpg,One, two", "line 2: more cells than the header"),
    ("a.csv", 'image,caption\na.jpg,"One\nb.jpg,Two', "line 2: a quoted cell is not closed"),
    ("a.csv", 'image,caption\na.jpg,"One\nb.jpg,Two"\n', "line 2: a quoted cell is not closed"),
    ("a.csv", "image,caption\na.jpg,One\n,Two", "line 3: No image is named"),
    ("a.csv", "image,caption\n1.00009E+09,One", "spreadsheet has rounded"),
    ("a.csv", "image,caption,split\na.jpg,One,tset", "line 2: 'tset' is not a split"),
    ("a.csv", "image,caption,split\na.jpg,One,", "line 2: The split is empty"),
    ("a.csv", "Title\nimage,words\na.jpg,One", "line 2: No text column among 'image', 'words'"),
    ("a.csv", "image,caption,text\na.jpg,One,Two", "Choose with --text_column"),
    ("a.csv", "image,caption\na.jpg,一只棕色的狗在草地上".encode("gbk"), "Save it as UTF-8"),
    ("a.csv", "image,caption\na.jpg,Собака бежит по траве".encode("cp1251"), "Save it as UTF-8"),
    ("a.csv", "image,caption\na.jpg,Café\n".encode() + "b.jpg,Café".encode("cp1252"), "line 3: byte 0xe9"),
    ("a.json", [{"image": ["a.jpg", "b.jpg"], "text": "One"}], "This row has 2 images"),
    ("a.csv", "image,caption\n", "no rows"),
    ("a.csv", "image,caption\na.jpg,\n", "no image with a text"),
    ("a.csv", "x" * 200_000, "holds no table"),
    ("a.jsonl", LINES + '\n{"image": "c.jpg", ', "line 3: not valid JSON"),
    ("a.jsonl", LINES + '\n{"image": "c.jpg"}', "line 3: No text column"),
    ("a.jsonl", LINES + '\n{"image": "c.jpg", "text": 3}', "line 3: The text is 3"),
    ("a.jsonl", LINES + '\n{"image": "c.jpg", "text": "C", "split": "test"}', "Some rows name a split"),
    ("a.json", {"train": ROWS, "holdout": ROWS}, "'holdout' is not a split"),
    ("a.json", [1, 2], "item 1: expected"),
    ("a.json", '{"a.jpg": "One", "a.jpg": "Two"}', "'a.jpg' twice"),
    ("a.json", {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1}]}, "caption"),
    ("a.xlsx", b"PK", "Save it again"),
    ("a.parquet", b"PAR1 cut short", "download it again"),
]


@pytest.mark.parametrize(("name", "content", "message"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_faulty_table_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(write(tmp_path, {name: content}) / name)


def test_quotes_in_a_script_written_tsv_are_text(tmp_path):
    write(tmp_path, {"a.tsv": 'image\ttext\na.jpg\t"Stop" is on a sign.\nb.jpg\tA 12" pan.'})
    assert get_texts(read(tmp_path)) == {"a": ['"Stop" is on a sign.'], "b": ['A 12" pan.']}


def test_columns_can_be_named(tmp_path):
    write(tmp_path, {"a.csv": "Bild,Satz,caption,Teil\na.jpg,Eins,no,Dev\nb.jpg,Zwei,no,TRAIN"})
    corpus = read(tmp_path, image_column="bild", text_column="Satz", split_column="Teil")
    assert get_texts(corpus) == {"a": ["Eins"], "b": ["Zwei"]}
    assert get_ids(corpus) == {"train": ["b"], "validation": ["a"]}
    with pytest.raises(UserError, match="Did you mean 'Satz'"):
        read(tmp_path, image_column="Bild", text_column="Saz")


def test_numbers_in_json_name_image_files(tmp_path):
    write(
        tmp_path, {"a.json": [{"image_id": 12, "text": "One"}, {"image_id": 12.0, "text": "Two"}]}, ["12.JPG"]
    )
    [record] = get_records(read(tmp_path)).values()
    assert (record.id, record.image, record.texts) == ("12", str(tmp_path / "12.JPG"), ("One", "Two"))


def test_json_may_group_rows_by_split(tmp_path):
    write(tmp_path, {"a.json": {"train": ROWS[:1], "val": ROWS[1:]}})
    assert get_ids(read(tmp_path)) == {"train": ["007"], "validation": ["b"]}


def test_parquet_of_urls_is_an_index_and_fetches_nothing(tmp_path, server):
    pq.write_table(pa.table({"URL": ["https://example.test/a.jpg"], "TEXT": ["One"]}), tmp_path / "a.parquet")
    assert read(tmp_path).splits["train"][0].image == "https://example.test/a.jpg"
    assert server.asked == []


@pytest.mark.parametrize(
    ("encoding", "caption"),
    [("cp1250", "Żółty kot"), ("cp1250", "Kočka"), ("cp1251", "Я"), ("cp1252", "Crème"), ("cp1254", "Dağ")],
)
def test_code_page_is_never_guessed_and_can_be_named(tmp_path, encoding, caption):
    files = {"a.csv": f"image,caption\na.jpg,A dog.\nb.jpg,{caption}\n".encode(encoding)}
    with pytest.raises(UserError, match=r"a\.csv, line 3: byte 0x.*--encoding"):
        read(write(tmp_path, files))
    assert get_texts(read(tmp_path, encoding=encoding)) == {"a": ["A dog."], "b": [caption]}


def test_encoding_option_applies_only_to_files_that_are_not_unicode(tmp_path):
    files = {"a.txt": "Café".encode("cp1252"), "b.txt": "Café", "c.txt": "Café".encode("utf-16")}
    write(tmp_path, files, ["a.jpg", "b.jpg", "c.jpg"])
    assert get_texts(read(tmp_path, encoding="cp1252")) == {name: ["Café"] for name in "abc"}


@pytest.mark.parametrize("encoding", ["ansi-ish", "base64"])
def test_unknown_encoding_is_rejected(cli, tmp_path, encoding):
    assert "Python text encoding" in cli("data", tmp_path, "--encoding", encoding).err


def test_sheets_are_splits_or_need_text_from(tmp_path):
    old, new = [["id", "caption"], [12, "Old"]], [["id", "caption"], [13, "New"]]
    write(
        tmp_path,
        {
            "a/splits.xlsx": make_workbook(Train=old, val=new),
            "b/drafts.xlsx": make_workbook(May=old, June=new),
        },
    )
    assert get_ids(read(tmp_path / "a")) == {"train": ["12"], "validation": ["13"]}
    with pytest.raises(UserError, match="--text_from May or --text_from June"):
        read(tmp_path / "b")
    for source in ("b", "b/drafts.xlsx"):
        assert get_texts(read(tmp_path / source, text_from="June")) == {"13": ["New"]}


def test_a_caption_that_is_merged_down_several_rows_describes_each_of_their_images(tmp_path):
    rows = [["image", "caption"], ["front.jpg", B], ["back.jpg"], ["dog.jpg", C]]
    write(tmp_path, {"a.xlsx": make_workbook(["B2:B3"], Sheet1=rows)})
    assert get_texts(read(tmp_path)) == {"front": [B], "back": [B], "dog": [C]}


def test_a_libreoffice_workbook_is_read(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(f"<table:table-row>{''.join(map(cell.format, row))}</table:table-row>" for row in CELLS)
    parts = {
        "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
        "META-INF/manifest.xml": "<manifest:manifest/>",
        "content.xml": f'<table:table table:name="Sheet1">{rows}</table:table>',
    }
    assert get_texts(read(write(tmp_path, {"a.ods": make_zip(parts)}))) == {"007": [A, B], "b": [C]}


def test_text_then_url_needs_no_header_and_keeps_its_quotes(tmp_path, server):
    write(tmp_path, {"a.tsv": f'" dots , on red\t{server.url}/1?w=3\na 12 " pan\t{server.url}/2'})
    found = {record.image: record.texts for record in get_records(read(tmp_path)).values()}
    assert found == {f"{server.url}/1?w=3": ('" dots , on red',), f"{server.url}/2": ('a 12 " pan',)}
