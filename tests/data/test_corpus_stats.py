import json

import pytest

from tests.data.sources.making import make_image_bytes, make_tar, write

TABLE = """image,caption,split
a.png,One two three,train
a.png,One two three,train
copy.png,One,train
gone.png,Un café,train
b.png,One two,train
b.png,One two,val
leak.png,One two three four,test
https://example.test/c.png,One,test
"""


@pytest.fixture
def source(tmp_path):
    images = {
        "a.png": make_image_bytes(1),
        "copy.png": make_image_bytes(1),
        "leak.png": make_image_bytes(1),
        "b.png": make_image_bytes(2),
    }
    return write(tmp_path, {"captions.csv": TABLE, **images})


def test_stats_count_missing_and_duplicate_images(cli, source):
    found = json.loads(cli("data", source, "--json").out)
    assert found["splits"]["train"] == {
        "made": False,
        "partial": False,
        "images": 4,
        "texts": 5,
        "words": {"min": 1, "median": 2, "p95": 3, "max": 3},
        "remote_images": 0,
        "missing_images": 1,
        "first_missing": [str(source / "gone.png")],
        "duplicate_images": 1,
        "duplicate_texts": 1,
    }
    assert found["splits"]["test"]["remote_images"] == 1
    assert found["overlap"] == {"train/validation": 1, "train/test": 1, "validation/test": 0}


def test_summary_goes_to_stdout_and_the_detected_format_to_stderr(cli, source):
    result = cli("data", source)
    assert "Recognised captions.csv" in result.err
    assert "train 4 5 1 1 1 / 2 / 3 / 3" in " ".join(result.out.split())
    assert "gone.png" in result.out
    assert "train/validation 1, train/test 1" in result.out


def test_records_print_in_any_locale(cli, source):
    output = cli("data", source, "--records").out
    assert output.isascii()
    assert json.loads(output.splitlines()[2]) == {"split": "train", "id": "gone", "texts": ["Un café"]}


def test_stats_are_computed_for_a_stream(cli, tmp_path):
    shard = make_tar({"a.png": make_image_bytes(), "a.txt": "One"})
    write(tmp_path, {"train.tar": shard, "val.tar": shard})
    assert json.loads(cli("data", tmp_path, "--json").out)["overlap"] == {"train/validation": 1}
