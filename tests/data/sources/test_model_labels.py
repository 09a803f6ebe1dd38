"""A corpus names the models that wrote its texts, and no others."""

import pytest

from paracap.common.cell_hashes import hash_values
from paracap.data.job_rows import Stamp
from paracap.data.sidecars import SidecarLog
from tests.data.sources.making import make_image_bytes, make_tar, read, write

CAPTION = "A dog."
STAMP = Stamp(caption=hash_values(CAPTION))
JOB_ROW = {"path": "a.png", "caption": CAPTION, "model": "teacher", "relative_to": ".", "stamp": str(STAMP)}


def test_a_job_output_that_is_read_names_its_model(tmp_path):
    write(tmp_path, {"captions.jsonl": JOB_ROW}, ["a.png"])
    assert read(tmp_path).teachers == ("teacher",)


@pytest.mark.parametrize("shard_count", [1, 4])
def test_a_job_output_beside_shards_is_not_counted(tmp_path, shard_count):
    shards = {
        f"{index}.tar": make_tar({f"{index}.png": make_image_bytes(index), f"{index}.txt": "Typed."})
        for index in range(shard_count)
    }
    write(tmp_path, shards | {"captions.jsonl": JOB_ROW})
    assert read(tmp_path).teachers == ()


def test_sidecars_name_their_model_only_if_they_are_read(tmp_path):
    write(
        tmp_path,
        {"a.txt": CAPTION, "typed.csv": "image,caption\nb.png,B\nc.png,C\n"},
        ["a.png", "b.png", "c.png"],
    )
    SidecarLog().add(tmp_path / "a.txt", STAMP, "teacher")
    assert read(tmp_path).teachers == ()
    (tmp_path / "typed.csv").unlink()
    assert read(tmp_path).teachers == ("teacher",)
