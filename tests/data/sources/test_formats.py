"""Layouts that `datasets` and other tools write."""

import bz2
import gzip
import lzma
from compression import zstd

import datasets
import pyarrow as pa
import pytest

from paracap.common.errors import UserError
from paracap.data.images import read_image_bytes
from tests.data.sources.making import get_ids, get_records, get_texts, make_image_bytes, read, write


def create_dataset(*numbers):
    images = [{"bytes": make_image_bytes(number), "path": f"{number}.png"} for number in numbers]
    columns = {"image": images, "text": [f"About {number}" for number in numbers]}
    return datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())


def test_save_to_disk_directory_is_read_without_its_map_cache(tmp_path, caplog):
    datasets.DatasetDict(train=create_dataset(1, 2), validation=create_dataset(3)).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path)["train"].map(lambda row: {"text": "Stale"})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    corpus = read(tmp_path)
    assert get_ids(corpus) == {"train": ["1", "2"], "validation": ["3"]}
    assert get_texts(corpus) == {name: [f"About {name}"] for name in "123"}
    assert get_records(corpus)["2"].image == make_image_bytes(2)
    assert "Not read" not in caplog.text


def test_arrow_table_of_paths_is_read_with_class_label_splits(tmp_path):
    columns = {"file_name": ["a.png", "b.png"], "text": ["One", "Two"], "split": ["train", "val"]}
    datasets.Dataset.from_dict(columns).class_encode_column("split").save_to_disk(tmp_path)
    corpus = read(write(tmp_path, {}, ["a.png", "b.png"]))
    assert get_ids(corpus) == {"train": ["a"], "validation": ["b"]}
    assert read_image_bytes(get_records(corpus)["b"].image) == make_image_bytes(1)


def test_truncated_arrow_file_is_named(tmp_path):
    create_dataset(1).save_to_disk(tmp_path)
    [file] = tmp_path.glob("*.arrow")
    file.write_bytes(file.read_bytes()[:-50])
    with pytest.raises(UserError, match=f"Cannot read .*{file.name}"):
        read(tmp_path)


@pytest.mark.parametrize("create_writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_file_truncated_between_batches_is_rejected(tmp_path, create_writer):
    path = write(tmp_path, {}, ["a.png", "b.png"]) / "data.arrow"
    first, second = (pa.record_batch({"image": [name], "text": ["Text"]}) for name in ("a.png", "b.png"))
    with pa.OSFile(str(path), "wb") as file, create_writer(file, first.schema) as writer:
        writer.write(first)
        first_batch_end = file.tell()
        writer.write(second)
    assert set(get_texts(read(path))) == {"a", "b"}
    path.write_bytes(path.read_bytes()[:first_batch_end])
    with pytest.raises(UserError, match="unexpected end of data"):
        read(path)


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstd)])
def test_compressed_tables_are_read(tmp_path, suffix, module):
    files = {
        f"train.csv.{suffix}": module.compress(b"image,caption\na.png,One\n"),
        f"val.jsonl.{suffix}": module.compress(b'{"image": "b.png", "caption": "Two"}\n'),
    }
    corpus = read(write(tmp_path, files, ["a.png", "b.png"]))
    assert (get_ids(corpus), get_texts(corpus)) == (
        {"train": ["a"], "validation": ["b"]},
        {"a": ["One"], "b": ["Two"]},
    )
    with pytest.raises(UserError, match="Cannot read"):
        read(write(tmp_path, {name: data[:-9] for name, data in files.items()}))


def test_local_dataset_card_selects_subsets_and_splits(tmp_path):
    card = """---
configs:
- {config_name: cats, data_files: [{split: train, path: cats/a*}, {split: validation, path: cats/b*}]}
- {config_name: dogs, data_dir: dogs}
---
"""
    write(tmp_path, {"README.md": card})
    for number, name in enumerate(["cats/a", "cats/b", "dogs/a"]):
        create_dataset(number).to_parquet(tmp_path / f"{name}.parquet")
    assert get_ids(read(f"{tmp_path}:cats")) == {"train": ["0"], "validation": ["1"]}
    assert get_ids(read(f"{tmp_path}:dogs")) == {"train": ["2"]}
    with pytest.raises(UserError, match="It has: cats, dogs"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("image_directory", "text_directory"),
    [
        ("images/", "texts/"),
        ("Photos/", "Descriptions/"),
        ("", "captions/"),
        ("imgs/train/", "long_captions/train/"),
    ],
)
def test_text_files_in_a_parallel_directory_are_read(tmp_path, image_directory, text_directory):
    files = {f"{text_directory}{name}.txt": f"About {name}" for name in "ab"}
    write(tmp_path, files, [f"{image_directory}{name}.png" for name in "ab"])
    assert get_texts(read(tmp_path)) == {"a": ["About a"], "b": ["About b"]}


def test_parallel_directory_with_another_name_needs_text_from(tmp_path):
    write(tmp_path, {"labels/a.txt": "One"}, ["images/a.png", "masks/a.png"])
    with pytest.raises(UserError, match=r"give --text_from labels/\.txt"):
        read(tmp_path)
    [record] = get_records(read(tmp_path, text_from="labels/.txt")).values()
    assert (record.image, record.texts) == (str(tmp_path / "images/a.png"), ("One",))
