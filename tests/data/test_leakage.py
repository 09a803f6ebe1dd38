import numpy as np
import pytest
from PIL import Image

from paracap.common.errors import UserError
from paracap.data.images import read_image
from paracap.data.leakage import FILE_NAME, SeenImages, compute_content_key, get_photo_id
from tests.data.sources.making import read
from tests.image_files import encode_image


def make_photo(seed):
    blobs = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), dtype=np.uint8)
    return Image.fromarray(blobs).resize((400, 300), Image.Resampling.BICUBIC)


def resize_and_compress(image):
    return read_image(encode_image(image.resize((224, 224)), "JPEG", quality=60))


def compute_key(record):
    return compute_content_key(read_image(record.image))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("1084040636_97d9633581", "flickr8k"), ("1084040636", "flickr30k")),
        (("images/667626_18933d713e.jpg", None), ("667626", "flickr30k")),
        (("COCO_val2014_000000391895", None), ("000000391895.jpg", None)),
        (("COCO_train2014_000000000009", None), ("9", "coco")),
    ],
)
def test_one_photo_has_one_id(first, second):
    assert get_photo_id(*first) == get_photo_id(*second) != ""


def test_ordinary_ids_match_only_within_a_dataset():
    seen = SeenImages()
    seen.add_ids(["1", "IMG_0001"])
    seen.add_ids(["9"], "coco")
    assert seen.has_id("9", "coco")
    assert not any(
        seen.has_id(id, dataset) for id in ("1", "IMG_0001", "9") for dataset in (None, "flickr30k")
    )


def test_copies_are_found_after_merging_and_saving(tmp_path):
    seen, other = SeenImages(), SeenImages()
    assert not seen.has_content(compute_content_key(make_photo(0)))
    seen.add_content(compute_content_key(make_photo(seed)) for seed in range(10))
    other.add_content(compute_content_key(make_photo(seed)) for seed in range(10, 20))
    other.add_ids(["1084040636_97d9633581"])
    seen.update(other)
    seen.save(tmp_path)
    assert b"1084040636" not in (tmp_path / FILE_NAME).read_bytes()
    for images in (seen, SeenImages.load(tmp_path)):
        assert images.has_id("1084040636")
        found = [
            seed
            for seed in range(40)
            if images.has_content(compute_content_key(resize_and_compress(make_photo(seed))))
        ]
        assert found == list(range(20))


def test_an_absent_empty_or_damaged_file(tmp_path):
    assert SeenImages.load(tmp_path) is None
    SeenImages().save(tmp_path)
    assert not SeenImages.load(tmp_path).has_content(compute_content_key(make_photo(0)))
    (tmp_path / FILE_NAME).write_bytes(b"damaged")
    with pytest.raises(UserError, match="corrupt"):
        SeenImages.load(tmp_path)


def test_no_held_out_scene_matches_a_training_scene():
    splits, seen = read("scenes").splits, SeenImages()
    seen.add_content(map(compute_key, splits["train"]))
    assert not any(
        seen.has_content(compute_key(record)) for record in [*splits["validation"], *splits["test"]]
    )


def test_the_photos_that_flickr30k_shares_with_flickr8k(shared):
    train, seen = read(shared / "flickr30k-50").splits["train"], SeenImages()
    seen.add_ids((record.id for record in train), "flickr30k")
    seen.add_content(map(compute_key, train))
    test = read(shared / "flickr8k").splits["test"]
    by_id = [record.id for record in test if seen.has_id(record.id, "flickr8k")]
    assert len(by_id) == 4
    assert [record.id for record in test if seen.has_content(compute_key(record))] == by_id
