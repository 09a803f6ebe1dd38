"""The limit on unreadable images in a split."""

from collections.abc import Mapping
from math import ceil

from paracap.common.errors import UserError
from paracap.data.image_files import find_missing_images
from paracap.data.records import Split, Stream


def get_max_unreadable(images: int, share: float) -> int:
    return max(min(ceil(images * share), images - 1), 0)


def check_unreadable(problems: Mapping[str, str], *, split: str, images: int, share: float) -> None:
    if len(problems) > get_max_unreadable(images, share):
        examples = "".join(f"\n  {problem}" for problem in list(problems.values())[:3])
        raise UserError(
            f"At least {len(problems):,} of the {images:,} {split} images cannot be read, which is more than "
            f"max_unreadable_share ({share:g}) allows. Repair or remove them, or raise the limit. If "
            f"the images are elsewhere, give --image_dir.{examples}"
        )


def check_missing(split: Split, *, name: str, share: float) -> None:
    """Apply `check_unreadable` to the missing files, before any image is opened."""
    if not isinstance(split, Stream):
        problems = {record.id: f"{record.image!s} does not exist." for record in find_missing_images(split)}
        check_unreadable(problems, split=name, images=len(split), share=share)
