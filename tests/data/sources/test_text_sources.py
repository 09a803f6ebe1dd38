import re
import shlex

import pytest

from paracap.common.errors import UserError
from paracap.data.image_files import find_missing_images
from paracap.data.images import read_image_bytes
from tests.data.sources.making import (
    get_ids,
    get_records,
    get_texts,
    make_image_bytes,
    make_tar,
    make_zip,
    read,
    write,
)


def make_table(*names):
    return "file_name,text\n" + "".join(f"{name},About {name}\n" for name in names)


def test_text_files_describe_their_images(tmp_path, caplog):
    files = {
        "a.txt": "\ufeffOne.\r\n\r\nTwo.",
        "b.png.TXT": "Bee.",
        "captions/c.txt": "Sea.",
        "lone.txt": "No.",
    }
    write(tmp_path, files, ["a.JPG", "b.png", "images/c.webp", "bare.jpg", "._a.jpg", "__MACOSX/a.jpg"])
    assert get_texts(read(tmp_path)) == {"a": ["One.\n\nTwo."], "b": ["Bee."], "c": ["Sea."]}
    assert "Skipped 1 images with no text file" in caplog.text
    assert "Skipped 1 text files with no image" in caplog.text


def test_directories_name_splits_and_equal_names_get_distinct_ids(tmp_path):
    names = ["train/1", "train/2", "Val/1", "test/cats/1"]
    write(tmp_path, {f"{name}.txt": name for name in names}, [f"{name}.jpg" for name in names])
    corpus = read(tmp_path)
    assert get_ids(corpus) == {
        "train": ["train/1.jpg", "2"],
        "validation": ["Val/1.jpg"],
        "test": ["test/cats/1.jpg"],
    }
    assert not corpus.made_splits
    assert get_ids(read(tmp_path / "test")) == {"test": ["1"]}


def test_imagefolder(tmp_path):
    files = {
        "train/metadata.csv": make_table("1.jpg", "2.jpg"),
        "validation/metadata.csv": make_table("1.jpg"),
    }
    write(
        tmp_path,
        {**files, "other.csv": make_table("3.jpg")},
        ["train/1.jpg", "train/2.jpg", "validation/1.jpg"],
    )
    assert get_ids(read(tmp_path)) == {"train": ["train/1.jpg", "2"], "validation": ["validation/1.jpg"]}


def test_one_table_follows_its_images_directories_if_they_divide_the_data(tmp_path):
    write(tmp_path, {"a.csv": make_table("train/a.jpg", "val/b.jpg"), "b.csv": make_table("/home/dev/a.jpg")})
    assert get_ids(read(tmp_path / "a.csv")) == {"train": ["a"], "validation": ["b"]}
    assert get_ids(read(tmp_path / "b.csv")) == {"train": ["a"]}


def test_a_table_per_split_finds_that_splits_images(tmp_path):
    write(
        tmp_path,
        {"train.csv": make_table("1.jpg"), "my_val.csv": make_table("1.jpg")},
        ["train/1.jpg", "val/1.jpg"],
    )
    splits = read(tmp_path).splits
    assert splits["train"][0].image == str(tmp_path / "train/1.jpg")
    assert splits["validation"][0].image == str(tmp_path / "val/1.jpg")


@pytest.mark.parametrize("other", ["captions (copy).csv", "test.csv", "old/captions.csv"])
def test_two_tables_of_the_same_images_are_not_mixed(tmp_path, other):
    write(tmp_path, {"captions.csv": make_table("a.jpg"), other: make_table("a.jpg")}, ["a.jpg"])
    with pytest.raises(UserError, match=r"both describe a\.jpg"):
        read(tmp_path)


def test_a_missing_image_is_not_replaced_by_a_file_of_the_same_name(tmp_path):
    write(tmp_path, {"a.csv": make_table("cats/1.jpg")}, ["dogs/1.jpg", "1.jpg"])
    assert get_records(read(tmp_path))["1"].image == str(tmp_path / "cats/1.jpg")


def test_a_name_that_fits_two_files_is_refused(tmp_path):
    write(tmp_path, {"a.csv": make_table("1.jpg"), "b.csv": make_table("cats/1.jpg", "dogs/1.jpg")})
    write(tmp_path, {}, ["cats/1.jpg", "dogs/1.jpg"])
    with pytest.raises(UserError, match="could be"):
        read(tmp_path / "a.csv")
    with pytest.raises(UserError, match="common parent"):
        read(tmp_path / "b.csv", image_dir=str(tmp_path / "cats"))


def test_image_dir_and_relative_sources_give_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(
        write(tmp_path, {"notes/mine.csv": make_table("caf\u00e9.jpg")}, ["photos/Cafe\u0301.JPG"])
    )
    corpus = read("notes/mine.csv", image_dir="photos")
    assert corpus.name == "mine"
    assert corpus.splits["train"][0].image == str(tmp_path / "photos/Cafe\u0301.JPG")


def test_fingerprint_follows_the_texts_and_not_the_path(tmp_path):
    contents = {
        "here": make_table("a.jpg"),
        "there": make_table("a.jpg"),
        "edited": make_table("a.jpg") + "a.jpg,More",
    }
    here, there, edited = (read(write(tmp_path / name, {"a.csv": text})) for name, text in contents.items())
    assert here.fingerprint == there.fingerprint != edited.fingerprint


def test_symlink_cycle_is_not_followed(tmp_path):
    write(tmp_path, {"sub/a.txt": "One"}, ["sub/a.jpg"])
    (tmp_path / "sub/up").symlink_to(tmp_path)
    assert get_texts(read(tmp_path)) == {"a": ["One"]}


def test_a_directory_without_captions_says_what_to_add(tmp_path):
    with pytest.raises(UserError, match=r"(?s)Found no captions.*No text column among 'image', 'words'"):
        read(write(tmp_path, {"a.csv": "image,words\na.jpg,One"}, ["a.jpg"]))


@pytest.mark.parametrize("name", ["mine.zip", "mine.tar", "mine.tar.gz"])
def test_an_archive_is_read_like_its_directory(tmp_path, name):
    files = {
        "mine/captions.csv": make_table("a.png"),
        "mine/a.png": make_image_bytes(),
        "__MACOSX/mine/._a.csv": b"\0",
    }
    packed = (
        make_zip(files) if name.endswith("zip") else make_tar(files, "w:gz" if name.endswith("gz") else "w")
    )
    corpus = read(write(tmp_path, {name: packed}) / name)
    assert (corpus.name, get_texts(corpus)) == ("mine", {"a": ["About a.png"]})
    assert read_image_bytes(get_records(corpus)["a"].image) == make_image_bytes()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.zip", make_zip({"../out.csv": "x"}), "outside its directory"),
        ("a.tgz", make_tar({"../out.csv": "x"}, "w:gz"), "outside its directory"),
        ("a.zip", make_zip({"a.csv": make_table("a.jpg")})[:-30], "download it again"),
    ],
    ids=["zip", "tar", "cut short"],
)
def test_a_bad_archive_is_refused_and_leaves_nothing(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setenv("PARACAP_CACHE", str(tmp_path / "cache"))
    with pytest.raises(UserError, match=message):
        read(write(tmp_path, {name: content}) / name)
    assert not list(tmp_path.rglob("*.csv"))


BUILDER = """
import datasets
from PIL import Image

class Mine(datasets.GeneratorBasedBuilder):
    def _info(self):
        return datasets.DatasetInfo(features=FEATURES, license="mit")

    def _split_generators(self, dl_manager):
        return [datasets.SplitGenerator(name, {"name": name}) for name in ("train", "dev")]

    def _generate_examples(self, name):
        for number in range(2):
            yield number, {"image": IMAGE, "caption": f"{name} {number}"}
"""


@pytest.mark.parametrize(
    ("features", "image"),
    [
        ("None", "name + '.png'"),
        (
            "datasets.Features(image=datasets.Image(), caption=datasets.Value('string'))",
            "Image.new('L', (len(name), 2))",
        ),
    ],
    ids=["paths", "pixels"],
)
def test_a_builder_runs_only_when_it_is_named(tmp_path, features, image):
    script = BUILDER.replace("FEATURES", features).replace("IMAGE", image)
    corpus = read(write(tmp_path, {"mine.py": script}, ["train.png", "dev.png"]) / "mine.py")
    assert list(get_texts(corpus).values()) == [["train 0", "train 1"], ["dev 0", "dev 1"]]
    assert (list(corpus.splits), corpus.license) == (["train", "validation"], "mit")
    assert not find_missing_images(get_records(corpus).values())
    with pytest.raises(UserError, match="Found no captions"):
        read(tmp_path)


def test_a_failing_builder_is_named(tmp_path):
    with pytest.raises(UserError, match=r"mine\.py failed: ZeroDivisionError"):
        read(write(tmp_path, {"mine.py": "1 / 0"}) / "mine.py")


SIDECARS = {"a.txt": "Sidecar a", "b.txt": "Sidecar b"}


@pytest.mark.parametrize(
    ("files", "choices"),
    [
        (SIDECARS | {"my index.csv": make_table("a.jpg")}, {"Sidecar a", "About a.jpg"}),
        (SIDECARS | {"README.txt": "a.jpg, retake"}, {"Sidecar a", "retake"}),
        (
            {"metadata.csv": make_table("a.jpg"), "mine.csv": "image,text\na.jpg,Mine"},
            {"About a.jpg", "Mine"},
        ),
        (SIDECARS | {"a.caption": "Sentence"}, {"Sidecar a", "Sentence"}),
        (SIDECARS | {"a.jpg.txt": "Longer name"}, {"Sidecar a", "Longer name"}),
        ({"new.csv": make_table("a.jpg"), "old/x.csv": "image,text\n../a.jpg,Old"}, {"About a.jpg", "Old"}),
        (SIDECARS | {"Flickr8k.token.txt": "a.jpg#0\tOfficial"}, {"Sidecar a", "Official"}),
    ],
)
def test_two_sources_stop_and_each_choice_that_is_offered_works(cli, tmp_path, files, choices):
    result = cli("data", write(tmp_path, files, ["a.jpg", "b.jpg"]), "--records")
    assert (result.code, result.out) == (1, "") and "both describe" in result.err

    offered = result.err.partition("Choose with ")[2].strip().removesuffix(".").split(" or ")
    printed = [cli("data", tmp_path, "--records", *shlex.split(option)).out for option in offered]
    assert {re.search(r'"id": "a", "texts": \["(.*?)"', out)[1] for out in printed} == choices


def test_sources_that_agree_are_no_conflict(tmp_path, caplog):
    files = SIDECARS | {
        "a.caption": "Sidecar  a\n",
        "b.caption": "",
        "out.csv": "path,caption\na.jpg,Sidecar a",
    }
    assert get_texts(read(write(tmp_path, files, ["a.jpg", "b.jpg"]))) == {
        "a": ["Sidecar a"],
        "b": ["Sidecar b"],
    }
    assert "Not read: out.csv" in caplog.text


@pytest.mark.parametrize("column", ["key", "other"])
def test_downloaded_files_come_before_their_urls(tmp_path, server, column):
    prefix = "photo" if column == "key" else ""  # With no key, the file is found by the URL's own name.
    rows = "".join(f"{server.url}/{prefix}{n}.jpg?w=9,About {n},{n}\n" for n in range(3))
    write(tmp_path, {"all.csv": f"url,caption,{column}\n{rows}"}, ["files/0.jpg", "files/1.jpg"])
    for source in (tmp_path, tmp_path / "all.csv"):
        images = {record.texts[0]: record.image for record in get_records(read(source)).values()}
        assert [images[f"About {n}"] for n in range(2)] == [
            str(tmp_path / f"files/{n}.jpg") for n in range(2)
        ]
        assert images["About 2"].startswith(server.url)


def test_a_url_does_not_take_an_unrelated_file(tmp_path, server):
    rows = "".join(f"{server.url}/{directory}/image.jpg,About {directory}\n" for directory in "ab")
    corpus = read(write(tmp_path, {"all.csv": f"url,caption\n{rows}"}, ["image.jpg"]))
    assert all(record.image.startswith(server.url) for record in get_records(corpus).values())


def test_skipped_files_are_counted_by_cause(tmp_path, caplog):
    read(write(tmp_path / "one", SIDECARS | {"c.txt": "Raw", "c.NEF": b""}, ["a.jpg", "b.heic"]))
    assert "Skipped 1 images in formats" in caplog.text and "no image" not in caplog.text
    read(write(tmp_path / "two", {"a.csv": make_table("a.jpg")}, ["a.jpg", "b.jpg"]))
    assert "Skipped 1 images that no row names" in caplog.text


@pytest.mark.parametrize("name", ["test1", "dev"])
@pytest.mark.parametrize("source", ["", "a.csv"])
def test_a_sources_own_name_is_not_a_split(tmp_path, name, source):
    images = [f"{number}.jpg" for number in range(5)]
    files = (
        {"a.csv": make_table(*images)}
        if source
        else {image.replace("jpg", "txt"): "Text" for image in images}
    )
    assert list(read(write(tmp_path / name, files, images) / source).splits) == [
        "train",
        "validation",
        "test",
    ]


def test_duplicate_files_share_a_split_and_do_not_change_other_splits(tmp_path):
    originals = {
        f"{n}.{suffix}": data
        for n in range(60)
        for suffix, data in (("png", make_image_bytes(n)), ("txt", "Text"))
    }
    before = get_ids(read(write(tmp_path, originals)))
    after = get_ids(
        read(write(tmp_path, {name.replace(".", " copy."): data for name, data in originals.items()}))
    )
    assert {split: set(names) for split, names in after.items()} == {
        split: {*names, *(f"{name} copy" for name in names)} for split, names in before.items()
    }


def test_text_files_match_across_case_and_accents_but_an_exact_name_wins(tmp_path):
    files = {"img_1.txt": "One", "caf\u00e9.txt": "Two", "x.txt": "Small"}
    write(tmp_path, files, ["IMG_1.JPG", "cafe\u0301.jpg", "x.jpg", "X.jpg"])
    assert get_texts(read(tmp_path)) == {"IMG_1": ["One"], "cafe\u0301": ["Two"], "x": ["Small"]}


def test_line_breaks_are_kept_joined_or_split(tmp_path, caplog):
    write(tmp_path, {"a.txt": "Title\r\nsize: big\r\n\r\n\r\nA long,\r\nwrapped line. \r\n"}, ["a.jpg"])
    assert get_texts(read(tmp_path)) == {"a": ["Title\nsize: big\n\nA long, wrapped line."]}
    assert "--line_breaks split" in caplog.text
    assert get_texts(read(tmp_path, line_breaks="join")) == {"a": ["Title size: big A long, wrapped line."]}
    assert get_texts(read(tmp_path, line_breaks="split")) == {
        "a": ["Title", "size: big", "A long,", "wrapped line."]
    }
