import json
from hashlib import sha1

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants

from data_scripts.coco import Coco
from paracap.common.errors import UserError
from paracap.data.images import read_image_bytes
from tests.data.sources.making import get_ids, get_texts, make_image_bytes, make_tar, read, to_bytes, write

REVISION = "a" * 40


def publish(server, files, **card):
    files = {name: to_bytes(content) for name, content in files.items()}
    siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
    info = {"id": "me/pets", "sha": REVISION, "siblings": siblings, "cardData": card}
    tree = []
    for name, data in files.items():
        headers = {"ETag": sha1(data).hexdigest(), "X-Repo-Commit": REVISION}
        server.routes[f"/datasets/me/pets/resolve/{REVISION}/{name}"] = (200, headers, data)
        tree.append({"type": "file", "path": name, "size": len(data), "oid": headers["ETag"]})
    server.routes["/api/datasets/me/pets"] = to_bytes(info)
    server.routes[f"/api/datasets/me/pets/tree/{REVISION}"] = to_bytes(tree)


def shard(number):
    return make_tar({f"{number}.png": make_image_bytes(number), f"{number}.txt": f"About {number}"})


def test_shards_are_downloaded_once_and_code_never(server, monkeypatch):
    publish(
        server, {"data/train-0.tar": shard(1), "data/dev-0.tar": shard(2), "pets.py": "1 / 0"}, license="mit"
    )
    corpus = read("me/pets")
    assert get_ids(corpus) == {"train": ["1"], "validation": ["2"]}
    assert (corpus.name, corpus.dataset, corpus.license) == ("pets", "me/pets", "mit")
    assert read("hf://datasets/me/pets").fingerprint == corpus.fingerprint
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read("me/pets").fingerprint == corpus.fingerprint
    assert sorted(path.rpartition("/")[2] for path in server.asked if "resolve" in path) == [
        "dev-0.tar",
        "train-0.tar",
    ]


def test_very_large_timeouts_are_clamped(server, monkeypatch):
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setattr(constants, name, 10**9)
    publish(server, {"train.tar": shard(1)})
    assert get_texts(read("me/pets")) == {"1": ["About 1"]}


def test_the_card_chooses_files_and_splits(server):
    cats = [{"split": "train", "path": "cats/a*"}, {"split": "validation", "path": ["cats/b*"]}]
    configs = [{"config_name": "cats", "data_files": cats}, {"config_name": "dogs", "data_dir": "dogs"}]
    publish(server, {"cats/a.tar": shard(1), "cats/b.tar": shard(2), "dogs/a.tar": shard(3)}, configs=configs)
    assert get_ids(read("me/pets:cats")) == {"train": ["1"], "validation": ["2"]}
    assert get_ids(read("me/pets:dogs")) == {"train": ["3"]}
    with pytest.raises(UserError, match="It has: cats, dogs"):
        read("me/pets")


def test_an_imagefolder_on_the_hub(server):
    publish(
        server,
        {"test/metadata.jsonl": {"file_name": "a.png", "text": "One"}, "test/a.png": make_image_bytes()},
    )
    corpus = read("me/pets")
    assert get_texts(corpus) == {"a": ["One"]}
    assert read_image_bytes(corpus.splits["test"][0].image) == make_image_bytes()


def test_error_for_an_unknown_id_mentions_paths_and_the_hub(server):
    server.routes["/api/datasets/me/nothing"] = (404, {"X-Error-Code": "RepoNotFound"}, b"")
    with pytest.raises(UserError, match="neither a file or directory here nor a dataset on the Hub"):
        read("me/nothing")


@pytest.mark.parametrize(
    ("source", "hint"),
    [("data/potos", "photos"), ("./dta/photos", "data"), ("dta/a.csv", "data"), ("flicker8k", "flickr8k")],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch, server, source, hint):
    monkeypatch.chdir(write(tmp_path, {"data/photos/a.txt": "One"}))
    with pytest.raises(UserError, match=f"no file or directory.*Did you mean '{hint}'"):
        read(source)
    assert server.asked == []


def test_the_hub_copy_of_coco_that_an_error_offers_is_read_by_its_urls(cli, server, tmp_path):
    row = {
        "filename": "COCO_val2014_000000000042.jpg",
        "sentences": ["One", "Two"],
        "split": "restval",
        "cocoid": 42,
    }
    pq.write_table(
        pa.Table.from_pylist([row | {"url": f"{server.url}/{row['filename']}"}]), tmp_path / "t.parquet"
    )
    publish(server, {"data/restval-00000-of-00001.parquet": (tmp_path / "t.parquet").read_bytes()})
    found = json.loads(cli("data", "me/pets", *Coco.HUB_COPY.split()[1:], "--json").out)["splits"]["train"]
    assert (found["remote_images"], found["texts"]) == (1, 2)


@pytest.mark.parametrize("private", [True, False])
def test_private_dataset_is_not_marked_public(server, private):
    publish(server, {"train-0.tar": shard(1)})
    info = json.loads(server.routes["/api/datasets/me/pets"])
    server.routes["/api/datasets/me/pets"] = to_bytes(info | {"private": private})
    assert read("me/pets").public is not private
