"""An encoder's image processor, with a fixed output shape."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.vit.image_processing_pil_vit import ViTImageProcessorPil

from paracap.models.image_processing import limit_processor_input, load_image_processor


@dataclass(frozen=True)
class Preprocessor:
    processor: Any

    @classmethod
    def load(cls, directory: Path) -> Preprocessor:
        return cls(load_image_processor(directory))

    @classmethod
    def create_square(cls, image_size: int, mean: Any = (0.5,) * 3, std: Any = (0.5,) * 3) -> Preprocessor:
        size, resample = {"height": image_size, "width": image_size}, Image.Resampling.BICUBIC
        return cls(
            ViTImageProcessorPil(size=size, image_mean=list(mean), image_std=list(std), resample=resample)
        )

    @classmethod
    def from_encoder(
        cls, directory: Path | None, config: PreTrainedConfig, image_size: int | None
    ) -> Preprocessor:
        """Use the encoder's processor, unless `image_size` is given or its output shape varies."""
        if directory is None:
            return cls.create_square(image_size or getattr(config, "image_size", 224))
        if timm := getattr(config, "pretrained_cfg", None):
            return cls.create_square(image_size or timm["input_size"][-1], timm["mean"], timm["std"])
        default = cls.load(directory)
        if (
            image_size is None
            and default(Image.new("RGB", (64, 48))).shape == default(Image.new("RGB", (48, 64))).shape
        ):
            return default
        return cls.create_square(
            image_size or default.image_size, default.processor.image_mean, default.processor.image_std
        )

    def __call__(self, image: Image.Image) -> Tensor:
        """Return the pixel values, (channels, height, width)."""
        image = limit_processor_input(self.processor, image)
        return self.processor(image, return_tensors="pt", input_data_format=None)["pixel_values"][0]

    @cached_property
    def dummy_pixel_values(self) -> Tensor:
        return self(Image.new("RGB", (64, 64), "grey"))

    @property
    def image_size(self) -> int:
        return max(self.dummy_pixel_values.shape[1:])
