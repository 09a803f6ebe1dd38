"""Converting the inputs that `Captioner` accepts to an iterable of images."""

import sys
from collections.abc import Iterable
from os import PathLike
from typing import Any

from PIL import Image

from paracap.common.errors import UserError
from paracap.config.data import UnlabelledSource
from paracap.data.images import ImageLike
from paracap.data.sources.columns import Row, find_columns

Images = ImageLike | Iterable[ImageLike]


def unpack_images(images: Any) -> tuple[Iterable[ImageLike], Iterable[Row] | None]:
    """Return the images, and their rows if `images` is a dataset. A 4-D array is a batch."""
    if isinstance(images, str | PathLike | bytes | Image.Image) or getattr(images, "ndim", None) in (2, 3):
        return [images], None
    datasets = sys.modules.get("datasets")  # If it is not imported, `images` cannot be a dataset.
    if datasets and isinstance(images, datasets.Dataset | datasets.IterableDataset):
        return _unpack_dataset(images, datasets.Image)
    if isinstance(images, dict):
        raise UserError(
            f"Give images or a dataset's split, not a mapping. This has: {', '.join(map(str, images))}."
        )
    return images, None


def _unpack_dataset(dataset: Any, image_feature: type) -> tuple[Iterable[ImageLike], Iterable[Row]]:
    """Return undecoded images, so that they are decoded like files and a corrupt one fails alone."""
    image_columns = [
        name for name, kind in (dataset.features or {}).items() if isinstance(kind, image_feature)
    ]
    names = tuple(image_columns or dataset.column_names or next(iter(dataset)))
    column = names[0] if len(image_columns) == 1 else find_columns(names, UnlabelledSource()).image
    plain = dataset.with_format(None)
    plain = plain.cast_column(column, image_feature(decode=False)) if image_columns else plain
    cells = (row[column] for row in plain.select_columns([column]))
    images: Any = (
        cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell for cell in cells
    )
    return images, plain.remove_columns(image_columns)
