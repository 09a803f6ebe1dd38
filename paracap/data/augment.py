"""Random augmentation of a training image, reproducible after a resume."""

import math
from random import Random

from PIL import Image, ImageEnhance, ImageOps

from paracap.config.data import AugmentationSettings

MAX_STRETCH = 4 / 3


def augment_image(
    image: Image.Image, settings: AugmentationSettings, *, seed: int, epoch: int, id: str
) -> Image.Image:
    """Return an augmented copy of `image`, determined by `seed`, `epoch` and `id`."""
    random = Random(f"{seed}/{epoch}/{id}")
    if settings.random_crop < 1:
        image = _crop(image, random.uniform(settings.random_crop, 1), random)
    if settings.random_flip and random.random() < 0.5:
        image = ImageOps.mirror(image)
    if jitter := settings.color_jitter:
        for quality in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
            image = quality(image).enhance(random.uniform(1 - jitter, 1 + jitter))
    return image


def _crop(image: Image.Image, area: float, random: Random) -> Image.Image:
    """Crop to the fraction `area` of the image, with nearly its original aspect ratio."""
    stretch = min(MAX_STRETCH, 1 / area) ** random.uniform(-1, 1)  # Any more and a side would not fit.
    width = min(image.width, math.ceil(image.width * math.sqrt(area * stretch)))
    height = min(image.height, math.ceil(image.height * math.sqrt(area / stretch)))
    left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
    return image.crop((left, top, left + width, top + height))
