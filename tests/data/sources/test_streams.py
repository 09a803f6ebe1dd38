import pickle
import tracemalloc
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from paracap.common.errors import UserError
from paracap.data.records import Stream
from tests.data.sources.making import get_ids, get_records, get_texts, make_image_bytes, make_tar, read, write


def write_parquet(path, numbers, text="About", name="{}.png", **columns):
    images = [{"bytes": make_image_bytes(number), "path": name and name.format(number)} for number in numbers]
    table = pa.table({"image": images, "caption": [f"{text} {number}" for number in numbers], **columns})
    pq.write_table(table, path, row_group_size=16)


def test_rows_of_one_image_are_one_record_however_far_apart(tmp_path):
    write_parquet(tmp_path / "0.parquet", range(100), "First")
    write_parquet(tmp_path / "1.parquet", range(99, -1, -1), "Second")
    corpus = read(tmp_path)
    assert get_texts(corpus) == {
        str(number): [f"First {number}", f"Second {number}"] for number in range(100)
    }
    assert all(record.image == make_image_bytes(int(id)) for id, record in get_records(corpus).items())
    assert corpus.made_splits == {"validation", "test"}
    assert all(
        isinstance(split, Stream) and len(split) == len(list(split)) for split in corpus.splits.values()
    )
    assert sum(map(len, corpus.splits.values())) == 100


@pytest.mark.parametrize("name", ["same.png", None])
def test_different_images_are_not_joined_by_their_name(tmp_path, name):
    write_parquet(tmp_path / "test.parquet", range(5), name=name)
    assert list(get_texts(read(tmp_path)).values()) == [[f"About {number}"] for number in range(5)]


def test_splits_come_from_a_column_or_from_file_names(tmp_path):
    write_parquet(tmp_path / "train-00000-of-00001.parquet", [1, 2], split=["train", "test"])
    write_parquet(tmp_path / "val-00000-of-00001.parquet", [3])
    assert get_ids(read(tmp_path)) == {"train": ["1"], "validation": ["3"], "test": ["2"]}


def test_shuffling_depends_on_the_seed_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("paracap.data.sources.streams.BUFFER_RECORDS", 10)
    write_parquet(tmp_path / "test.parquet", range(100))
    stream = read(tmp_path).splits["test"]
    first = list(stream.iter_shuffled(1))
    assert first == list(pickle.loads(pickle.dumps(stream)).iter_shuffled(1)) != list(stream.iter_shuffled(2))
    assert sorted(first, key=lambda record: int(record.id)) == list(stream) != first


def test_a_changed_shard_is_read_again(tmp_path):
    write_parquet(tmp_path / "test.parquet", [1])
    before = read(tmp_path)
    write_parquet(tmp_path / "test.parquet", [1], "Changed")
    assert get_texts(read(tmp_path)) == {"1": ["Changed 1"]}
    assert read(tmp_path).fingerprint != before.fingerprint


def test_memory_does_not_grow_with_the_images(tmp_path, monkeypatch):
    monkeypatch.setattr("paracap.data.sources.streams.BUFFER_BYTES", 1 << 20)
    images = [Random(number).randbytes(20_000) for number in range(1000)]
    pq.write_table(pa.table({"jpg": images, "txt": ["Noise"] * 1000}), tmp_path / "test.parquet")
    tracemalloc.start()
    count = sum(1 for _ in read(tmp_path).splits["test"].iter_shuffled(0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1000
    assert peak < 5 << 20


def test_webdataset(tmp_path, caplog):
    first = {
        "a.jpg": make_image_bytes(1),
        "b.png": make_image_bytes(2),
        "a.txt": "One\n",
        "b.json": {"caption": ["Two", "2"]},
    }
    second = {
        "c.jpg": make_image_bytes(3),
        "c.txt": "Three",
        "c.json": {"caption": "Stale"},
        "d.jpg": make_image_bytes(4),
    }
    corpus = read(write(tmp_path, {"train-0.tar": make_tar(first), "val-0.tar": make_tar(second)}))
    assert get_texts(corpus) == {"a": ["One"], "b": ["Two", "2"], "c": ["Three"]}
    assert get_ids(corpus) == {"train": ["a", "b"], "validation": ["c"]}
    assert get_records(corpus)["b"].image == make_image_bytes(2)
    assert "Skipped 1 rows with no text" in caplog.text


def test_directories_inside_a_tar_file_name_splits(tmp_path):
    files = {
        "train/a.jpg": make_image_bytes(1),
        "train/a.txt": "One",
        "val/b.jpg": make_image_bytes(2),
        "val/b.txt": "Two",
    }
    assert get_ids(read(write(tmp_path, {"all.tar": make_tar(files)}))) == {
        "train": ["a"],
        "validation": ["b"],
    }


@pytest.mark.parametrize("length", [2048, 2100, 2570])
def test_a_truncated_shard_is_rejected(tmp_path, length):
    whole = make_tar(
        {"a.jpg": make_image_bytes(1), "a.txt": "One", "b.jpg": make_image_bytes(2), "b.txt": "Two"}
    )
    with pytest.raises(UserError, match="download it again"):
        read(write(tmp_path, {"0.tar": whole[:length]}))


def test_a_key_that_is_used_again_starts_another_sample(tmp_path):
    samples = [{f"{n % 2}.png": make_image_bytes(n), f"{n % 2}.txt": f"About {n}"} for n in range(4)]
    shard = b"".join(make_tar(sample)[:2048] for sample in samples) + bytes(1024)
    found = get_records(read(write(tmp_path, {"0.tar": shard}))).values()
    assert {record.texts[0]: record.image for record in found} == {
        f"About {n}": make_image_bytes(n) for n in range(4)
    }
    with pytest.raises(UserError, match="key 0 twice"):
        read(write(tmp_path, {"0.tar": make_tar(samples[0])[:2048] + make_tar(samples[2])}))


def test_a_members_suffix_may_have_two_parts_and_its_key_may_have_dots(tmp_path):
    files = {
        "a.input.png": make_image_bytes(1),
        "a.outputs.txt": "One",
        "my.dog.png": make_image_bytes(2),
        "my.dog.txt": "Two",
    }
    assert get_texts(read(write(tmp_path, {"0.tar": make_tar(files)}))) == {"a": ["One"], "my.dog": ["Two"]}


def test_a_sample_with_two_images_or_texts_needs_a_column_option(tmp_path):
    files = {
        "a.rgb.png": make_image_bytes(1),
        "a.mask.png": make_image_bytes(2),
        "a.en.txt": "One",
        "a.de.txt": "Eins",
    }
    write(tmp_path, {"0.tar": make_tar(files)})
    with pytest.raises(UserError, match=r"'rgb\.png', 'mask\.png'. Choose with --image_column"):
        read(tmp_path)
    with pytest.raises(UserError, match=r"'en\.txt', 'de\.txt'. Choose with --text_column"):
        read(tmp_path, image_column="rgb.png")
    [record] = get_records(read(tmp_path, image_column="rgb.png", text_column="de.txt")).values()
    assert (record.image, record.texts) == (make_image_bytes(1), ("Eins",))
