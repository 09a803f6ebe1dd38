"""The checkpoints whose `model_type` is "llava"."""

from collections.abc import Sequence
from math import isqrt
from typing import Any

from PIL import Image

from paracap.models.backend import Features, ImageInputs
from paracap.models.image_processing import check_aspect_ratio
from paracap.models.vision_language.chat import ChatFamily
from paracap.models.vision_language.family import TILE_SIZE

ROW_SEPARATOR, IMAGE_END = "[IMG_BREAK]", "[IMG_END]"


class Llava(ChatFamily):
    """LLaVA 1.5 and Interleave: one square image, projected into the prompt."""

    TITLE = "LLaVA"


class Pixtral(ChatFamily):
    """Images keep their aspect ratio, and a separator token follows each row of patches."""

    TITLE = "Pixtral"

    @property
    def patch_size(self) -> int:
        return self.model.config.vision_config.patch_size

    def get_tile_settings(self, processor: Any, tiles: int) -> dict[str, Any]:
        return {"size": {"longest_edge": min(isqrt(tiles * TILE_SIZE**2), processor.size["longest_edge"])}}

    def prepare(self, processor: Any, image: Image.Image) -> ImageInputs:
        check_aspect_ratio(image, processor.size["longest_edge"])  # The short side would round to 0.
        inputs = processor(image, patch_size=self.patch_size, return_tensors="pt")
        return {"pixel_values": inputs["pixel_values"], "image_sizes": inputs["image_sizes"]}

    def encode(self, inputs: Sequence[ImageInputs]) -> list[Features]:
        return [
            {
                "vectors": self.model.model.get_image_features(**image).pooler_output[0],
                "grid": image["image_sizes"][0] // self.patch_size,
            }
            for image in inputs
        ]

    def expand_image_token(self, features: Features) -> str:
        row_count, column_count = features["grid"].tolist()
        return ROW_SEPARATOR.join([self.image_token * column_count] * row_count) + IMAGE_END
