import json
import re
import socket

import pytest
from PIL import Image

from data_scripts import scenes
from data_scripts.coco import Coco
from data_scripts.docci import Docci
from data_scripts.flickr8k import Flickr8k
from data_scripts.localized_narratives import LocalizedNarratives
from data_scripts.stanford_paragraphs import OFFICIAL_LISTS, StanfordParagraphs
from paracap.common.errors import UserError
from paracap.data.image_files import find_missing_images
from paracap.data.images import read_image, read_image_bytes
from paracap.data.sources.scripts import list_bundled_scripts, load_builder_class, read_file_patterns
from tests.data.sources.making import (
    get_ids,
    get_records,
    get_texts,
    make_image_bytes,
    make_tar,
    make_zip,
    read,
    to_bytes,
    write,
)

VISUAL_GENOME = "cs.stanford.edu/people/rak248/VG_100K"
PARAGRAPHS = [
    {"url": f"https://{VISUAL_GENOME}/{id}.jpg", "image_id": id, "paragraph": text}
    for id, text in [(1, " One.\n More. "), (2, "Two."), (3, "Three."), (1, "Again.")]
]
STANFORD_LISTS = {"train_split.json": [1], "val_split.json": [2], "test_split.json": [3]}
STANFORD_KAGGLE = """Image_name,Paragraph,train,test,url,val
1,"One.\n More.",True,False,,False
2,Two.,False,False,,True
3,Three.,FALSE,TRUE,,FALSE"""
FLICKR = ["1000268201_693b08cb0e", "2_aaaaaaaaaa", "3_bbbbbbbbbb"]
FLICKR_LISTS = {
    f"Flickr_8k.{split}Images.txt": f"{id}.jpg\r\n"
    for split, id in zip(("train", "dev", "test"), FLICKR, strict=True)
}


def make_split_lists(*names):
    return {split: [name] for split, name in zip(("train", "validation", "test"), names, strict=True)}


def make_token_file(*names):
    return "".join(f'{name}.jpg#{number}\t"Text" {number} .\n' for name in names for number in range(2))


def make_karpathy_file(**images):
    sentences = [{"tokens": ["text"], "raw": "Text. "}]
    return {"images": [{"split": split, "sentences": sentences, **image} for split, image in images.items()]}


def make_coco_file(*images):
    annotations = [{"id": 1, "image_id": id, "caption": text} for text in ("A", "B") for id, _ in images]
    return {"images": [{"id": id, "file_name": name} for id, name in images], "annotations": annotations}


def make_narrative(dataset, id):
    return {"dataset_id": dataset, "image_id": str(id), "annotator_id": 7, "caption": "In this picture."}


COCO_KARPATHY = make_karpathy_file(
    restval={"filename": "COCO_val2014_000000000001.jpg", "cocoid": 1},
    val={"filename": "COCO_val2014_000000000002.jpg", "cocoid": 2},
    test={"filename": "COCO_train2014_000000000003.jpg", "cocoid": 3},
)
COCO_2014 = [f"{name[5:-17]}/{name}" for name in (image["filename"] for image in COCO_KARPATHY["images"])]
FLICKR30K_LISTS = {"train.txt": "1000092795", "val.txt": "2", "test.txt": "3"}
FLICKR30K_KAGGLE = "image_name| comment_number| comment\n1000092795.jpg| 0| A , b\n2.jpg| 4   C\n3.jpg| 0| D"
NUMBERS, THIRTY = make_split_lists("1", "2", "3"), make_split_lists("1000092795", "2", "3")

# The files, the images, what to open, and what it is a copy of.
COPIES = {
    "localized narratives": (
        {
            "coco_train_captions.jsonl": make_narrative("mscoco_train2017", 1),
            "coco_val_captions.jsonl": make_narrative("mscoco_val2017", 2),
            "open_images_test_captions.jsonl": make_narrative("open_images", 3),
        },
        ["train2017/000000000001.jpg", "val2017/000000000002.jpg", "test/3.jpg"],
        ("", "localized-narratives", NUMBERS),
    ),
    "stanford": (
        {"paragraphs_v1.json.zip": make_zip({"paragraphs_v1.json": PARAGRAPHS}), **STANFORD_LISTS},
        ["VG_100K/1.jpg", "VG_100K_2/2.jpg", "VG_100K_2/3.jpg"],
        ("", "stanford-paragraphs", NUMBERS),
    ),
    "stanford from Kaggle": (
        {"stanford_df_rectified.csv": STANFORD_KAGGLE},
        [f"stanford_img/content/stanford_images/{id}.jpg" for id in "123"],
        ("stanford_df_rectified.csv", "stanford-paragraphs", NUMBERS),
    ),
    "flickr8k text folder": (
        {
            f"text/{name}": text
            for name, text in {"Flickr8k.token.txt": make_token_file(*FLICKR, "9_c"), **FLICKR_LISTS}.items()
        },
        [f"Flicker8k_Dataset/{id}.jpg" for id in FLICKR],
        ("text", "flickr8k", make_split_lists(*FLICKR)),
    ),
    "flickr8k from Kaggle": (
        {
            "archive/captions.txt": "image,caption\n" + "".join(f"{id}.jpg,A\n" for id in FLICKR),
            **FLICKR_LISTS,
        },
        [f"archive/Images/{id}.jpg" for id in FLICKR],
        ("", "flickr8k", make_split_lists(*FLICKR)),
    ),
    "flickr30k from Kaggle, which holds everything twice": (
        {"f/results.csv": FLICKR30K_KAGGLE, "f/f/results.csv": FLICKR30K_KAGGLE, **FLICKR30K_LISTS},
        [f"{directory}/{id}.jpg" for directory in ("f/f", "f/f/f") for id in FLICKR30K_LISTS.values()],
        ("", "flickr30k", THIRTY),
    ),
    "flickr30k still packed": (
        {
            "flickr30k.tar.gz": make_tar(
                {"results_20130124.token": make_token_file(*FLICKR30K_LISTS.values())}, "w:gz"
            ),
            "flickr30k-images.tar": make_tar(
                {f"i/{id}.jpg": make_image_bytes() for id in FLICKR30K_LISTS.values()}
            ),
            **FLICKR30K_LISTS,
        },
        [],
        ("", "flickr30k", THIRTY),
    ),
    "flickr30k from Karpathy": (
        {
            "dataset_flickr30k.json": make_karpathy_file(
                train={"filename": "1.jpg"}, val={"filename": "2.jpg"}
            )
        },
        ["flickr30k-images/1.jpg", "flickr30k-images/2.jpg"],
        ("", "flickr30k", {"train": ["1"], "validation": ["2"]}),
    ),
    "coco 2014": (
        {
            "annotations/captions_train2014.json": make_coco_file((3, "COCO_train2014_000000000003.jpg")),
            "annotations/captions_val2014.json": make_coco_file((2, "COCO_val2014_000000000002.jpg")),
            "annotations/instances_val2014.json": "never read",
        },
        COCO_2014,
        ("annotations", "coco", {"train": ["3"], "validation": ["2"]}),
    ),
    "coco from Karpathy, beside the official files": (
        {"dataset_coco.json": COCO_KARPATHY, "annotations/captions_val2014.json": "never read"},
        [f"images/{name}" for name in COCO_2014],
        ("", "coco", NUMBERS),
    ),
    "coco from Karpathy, with the images of 2017": (
        {"dataset_coco.json": COCO_KARPATHY},
        [f"train2017/00000000000{id}.jpg" for id in "123"],
        ("", "coco", NUMBERS),
    ),
}


@pytest.mark.parametrize("copy", COPIES)
def test_a_local_copy_is_recognised_with_its_splits_and_images(tmp_path, server, copy):
    files, images, (source, dataset, expected) = COPIES[copy]
    corpus = read(write(tmp_path, files, images) / source)
    assert (corpus.dataset, get_ids(corpus), corpus.made_splits) == (dataset, expected, set())
    assert corpus.license
    assert find_missing_images(get_records(corpus).values()) == []
    assert server.asked == []


def test_irregular_rows_of_real_files_are_read(tmp_path):
    stanford = write(tmp_path / "a", {"paragraphs_v1.json": PARAGRAPHS, **STANFORD_LISTS})
    assert get_texts(read(stanford)) == {"1": ["One. More."], "2": ["Two."], "3": ["Three."]}
    flickr30k = write(tmp_path / "b", {"results.csv": FLICKR30K_KAGGLE})
    assert get_texts(read(flickr30k)) == {"1000092795": ["A , b"], "2": ["C"], "3": ["D"]}
    flickr8k = write(
        tmp_path / "c", {"Flickr8k.token.txt": "2258277193_586949ec62.jpg.1#0\tNo\n" + make_token_file("1")}
    )
    assert get_texts(read(flickr8k)) == {"1": ['"Text" 0 .', '"Text" 1 .']}
    with pytest.raises(UserError, match="holds several datasets"):
        read(tmp_path)


def test_each_script_declares_the_files_that_it_reads():
    for script in list_bundled_scripts().values():
        assert read_file_patterns(script) == load_builder_class(script).FILES != ("*",)


def test_a_missing_split_list_is_rejected(tmp_path):
    with pytest.raises(UserError, match="list for validation and test is missing"):
        read(write(tmp_path, {"paragraphs_v1.json": PARAGRAPHS, "train_split.json": [1]}))


def test_user_captions_txt_is_not_detected_as_flickr(tmp_path):
    corpus = read(write(tmp_path, {"captions.txt": "image,caption\na.jpg,One"}))
    assert (corpus.dataset, corpus.license) == (None, None)


def test_a_data_script_is_an_ordinary_builder(tmp_path):
    copy = write(tmp_path / "copy", {"paragraphs_v1.json": PARAGRAPHS, **STANFORD_LISTS}, ["2.jpg"])
    builder = StanfordParagraphs(data_dir=str(copy), cache_dir=str(tmp_path / "cache"))
    rows = list(builder.as_streaming_dataset("validation"))
    assert rows == [{"id": "2", "image": str(copy / "2.jpg"), "texts": ["Two."]}]


def serve(server, urls, contents):
    server.routes |= {
        url.partition(":/")[2]: to_bytes(data) for url, data in zip(urls, contents, strict=True)
    }


def test_stanford_fetches_annotations_first_and_each_image_once(tmp_path, server):
    lists = {name: json.loads((OFFICIAL_LISTS / name).read_text()) for name in STANFORD_LISTS}
    train, validation, test = (ids[0] for ids in lists.values())
    rows = [
        {"url": f"https://{VISUAL_GENOME}/{n}.jpg", "image_id": n, "paragraph": "Text."}
        for n in (train, validation, test)
    ]
    serve(server, StanfordParagraphs.DOWNLOADS, [make_zip({"paragraphs_v1.json": rows})])
    server.routes[f"/{VISUAL_GENOME}/{validation}.jpg"] = make_image_bytes(2)
    corpus = read("stanford-paragraphs")
    assert (get_ids(corpus), len(server.asked)) == (make_split_lists(*map(str, (train, validation, test))), 1)
    for _ in range(2):
        assert read_image_bytes(
            read("stanford-paragraphs").splits["validation"][0].image
        ) == make_image_bytes(2)
    assert len(server.asked) == 2
    local = read(write(tmp_path, {"paragraphs_v1.json": rows, **lists}))
    assert local.fingerprint == corpus.fingerprint
    assert [len(set(ids)) for ids in lists.values()] == [
        size for (size,) in StanfordParagraphs.SIZES.values()
    ]


def test_a_damaged_download_is_fetched_again_as_the_error_advises(server):
    serve(server, Coco.DOWNLOADS, [b"half a zip"])
    with pytest.raises(UserError, match=r"(?s)download it again.*The Hub has a copy"):
        read("coco")
    serve(server, Coco.DOWNLOADS, [make_zip({"dataset_coco.json": COCO_KARPATHY})])
    assert get_ids(read("coco")) == NUMBERS


def test_a_split_is_official_only_when_whole(tmp_path):
    images = [(n, f"{n}.jpg") for n in range(5000)]
    files = {
        "captions_val2017.json": make_coco_file(*images),
        "captions_train2017.json": make_coco_file((9999, "9999.jpg")),
    }
    corpus = read(write(tmp_path, files))
    assert (corpus.is_official("validation"), corpus.is_official("train"), corpus.public) == (
        True,
        False,
        False,
    )
    assert read(tmp_path / "captions_val2017.json").public


def test_docci_keeps_its_paragraphs_and_leaves_out_its_qualitative_splits(server, caplog):
    splits = ("train", "train", "test", "qual_dev")
    rows = [
        {"split": split, "image_file": f"{n}.jpg", "description": "One.\n\nTwo."}
        for n, split in enumerate(splits)
    ]
    photos = make_tar({f"images/{n}.jpg": make_image_bytes(n) for n in range(4)}, "w:gz")
    serve(server, Docci.DOWNLOADS, ["\n".join(map(json.dumps, rows)), photos])
    corpus = read("docci")
    assert get_texts(corpus) == {str(n): ["One.\n\nTwo."] for n in range(3)} and get_ids(corpus)["test"] == [
        "2"
    ]
    assert (
        read_image_bytes(get_records(corpus)["2"].image) == make_image_bytes(2)
        and "Skipped 1 images of qual_dev" in caplog.text
    )


def test_localized_narratives_by_name_fetches_cocos_photos(server):
    serve(
        server,
        LocalizedNarratives.DOWNLOADS,
        [make_narrative("mscoco_train2017", 1), make_narrative("mscoco_val2017", 2)],
    )
    assert get_records(read("localized-narratives"))["2"].image.endswith("/val2017/000000000002.jpg")


def test_flickr8k_and_coco_by_name(server):
    photos = {f"Flicker8k_Dataset/{id}.jpg": make_image_bytes() for id in FLICKR}
    serve(
        server,
        Flickr8k.DOWNLOADS,
        [make_zip({"Flickr8k.token.txt": make_token_file(*FLICKR), **FLICKR_LISTS}), make_zip(photos)],
    )
    assert read_image_bytes(get_records(read("flickr8k"))[FLICKR[2]].image) == make_image_bytes()
    serve(
        server, Coco.DOWNLOADS, [make_zip({"dataset_coco.json": COCO_KARPATHY, "dataset_flickr8k.json": {}})]
    )
    assert get_records(read("coco"))["3"].image == f"http://images.cocodataset.org/{COCO_2014[2]}"
    with pytest.raises(UserError, match="on request"):
        read("flickr30k")


@pytest.mark.parametrize("listens", [False, True], ids=["closed", "silent"])
def test_a_dead_network_stops_with_a_hint(cli, monkeypatch, listens):
    monkeypatch.setattr("paracap.data.downloading.TIMEOUT", (0.1, 0.1))
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        monkeypatch.setenv("PARACAP_MIRROR", f"http://127.0.0.1:{port.getsockname()[1]}")
        result = cli("data", "stanford-paragraphs")
    assert (result.code, result.out) == (1, "")
    assert "--data DIRECTORY" in result.err
    assert "'scenes'" in result.err


def test_scene_captions_match_their_images_and_are_unique():
    corpus = read("scenes")
    assert {name: len(split) for name, split in corpus.splits.items()} == scenes.COUNTS
    assert len({record.texts for record in get_records(corpus).values()}) == sum(scenes.COUNTS.values())
    for record in corpus.splits["test"]:
        colors_by_position = {
            position: color
            for color, position in re.findall(r"(\w+) \w+ is in the ([\w ]+)", record.texts[0])
        }
        assert record.texts[0].startswith(scenes.OPENINGS[len(colors_by_position)])
        assert list(colors_by_position) == [
            position for position in scenes.POSITIONS if position in colors_by_position
        ]
        cells = read_image(record.image).resize((3, 3), Image.Resampling.NEAREST)
        for cell, position in enumerate(scenes.POSITIONS):
            expected = (
                scenes.COLORS[colors_by_position[position]]
                if position in colors_by_position
                else scenes.BACKGROUND
            )
            assert cells.getpixel((cell % 3, cell // 3)) == pytest.approx(expected, abs=60)


REAL = {
    "coco-100": {"train": (50, 250), "validation": (50, 250)},
    "coco-text": {"validation": (5000, 25014)},
    "coco-text/dataset_coco.first_record.json": {"test": (1, 5)},
    "flickr30k-50": {"train": (34, 170), "validation": (8, 40), "test": (8, 40)},
    "flickr30k-token": {"train": (42, 210), "validation": (3, 15), "test": (5, 25)},
    "flickr8k": {"train": (6000, 30000), "validation": (1000, 5000), "test": (1000, 5000)},
    "flickr8k-joined": {"train": (6000, 6000), "validation": (1000, 1000), "test": (1000, 1000)},
    "flickr8k-kaggle": {"train": (6480, 32400), "validation": (786, 3930), "test": (825, 4125)},
    "stanford-25": {"train": (15, 15), "validation": (5, 5), "test": (5, 5)},
    "stanford-text": {"validation": (2487, 2487), "test": (2489, 2489)},
}


@pytest.mark.parametrize("name", REAL)
def test_real_copies(shared, name):
    splits = read(shared / name).splits.items()
    assert {split: (len(rows), sum(len(row.texts) for row in rows)) for split, rows in splits} == REAL[name]
