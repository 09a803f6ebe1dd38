import numpy as np
import pytest
from PIL import Image, ImageOps

from paracap.config.data import AugmentationSettings
from paracap.data.augment import augment_image

IMAGE = Image.fromarray(np.random.default_rng(0).integers(50, 150, (30, 40, 3), dtype=np.uint8))


def augment_pixels(image=IMAGE, **settings):
    return [
        augment_image(image, AugmentationSettings(**settings), seed=0, epoch=0, id=str(id))
        for id in range(100)
    ]


def test_nothing_changes_by_default():
    assert all(image == IMAGE for image in augment_pixels())


def test_the_result_depends_on_seed_epoch_and_id_alone():
    settings = AugmentationSettings(random_crop=0.5, random_flip=True, color_jitter=0.3)
    keys = [(0, 0, "a"), (1, 0, "a"), (0, 1, "a"), (0, 0, "b")] * 2
    images = [
        augment_image(IMAGE, settings, seed=seed, epoch=epoch, id=id).tobytes() for seed, epoch, id in keys
    ]
    assert images[:4] == images[4:]
    assert len(set(images)) == 4


@pytest.mark.parametrize("size", [(40, 30), (1, 1), (500, 2)])
def test_crop_keeps_its_area_fraction_and_stays_in_bounds(size):
    for crop in augment_pixels(Image.new("L", size, 255), random_crop=0.6):
        assert 0.6 * size[0] * size[1] <= crop.width * crop.height
        assert crop.getextrema() == (255, 255)


def test_random_flip_mirrors_half_of_the_images():
    images = augment_pixels(random_flip=True)
    assert 30 < images.count(ImageOps.mirror(IMAGE)) == 100 - images.count(IMAGE) < 70


def test_jitter_moves_brightness_within_its_limit():
    ratios = [np.mean(image) / np.mean(IMAGE) for image in augment_pixels(color_jitter=0.2)]
    assert 0.77 < min(ratios) < 0.85 < 1.15 < max(ratios) < 1.21
