"""SmolVLM and Idefics3: a grid of square tiles, then the whole image as one more."""

from math import isqrt
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from paracap.models.backend import Features, ImageInputs
from paracap.models.vision_language.chat import ChatFamily

BOUNDARY_TOKEN, GLOBAL_IMAGE_TOKEN = "<fake_token_around_image>", "<global-img>"
MAX_GRID_SIZE = 4  # Tiles per edge, the maximum in pretraining.


class Idefics(ChatFamily):
    TITLE = "SmolVLM and Idefics3"

    @property
    def vision(self) -> nn.ModuleList:
        return nn.ModuleList([self.model.model.vision_model, self.model.model.connector])

    @property
    def language_model(self) -> Any:
        return self.model.model.text_model

    def get_tile_settings(self, processor: Any, tiles: int) -> dict[str, Any]:
        if (grid := min(isqrt(tiles - 1), MAX_GRID_SIZE)) < 2:
            return {"do_image_splitting": False}
        side = grid * processor.max_image_size["longest_edge"]
        return {"do_image_splitting": True, "size": {"longest_edge": side}}

    def get_approximate_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Skip the resize to 2,048 pixels that precedes the downscale to a single tile."""
        return {} if settings["do_image_splitting"] else {"do_resize": False}

    def get_image_size(self, processor: Any) -> int:
        return (processor.size if processor.do_image_splitting else processor.max_image_size)["longest_edge"]

    def prepare(self, processor: Any, image: Image.Image) -> ImageInputs:
        """Every tile is a full square, so none needs a mask."""
        tiles = processor(image, return_row_col_info=True, do_pad=False, return_tensors="pt")
        grid = torch.tensor([tiles["rows"][0][0], tiles["cols"][0][0]])
        return {"pixel_values": tiles["pixel_values"][0], "grid": grid}

    def encode_tiles(self, pixels: Tensor) -> Tensor:
        tower, connector = self.vision
        return connector(tower(pixels).last_hidden_state)

    def expand_image_token(self, features: Features) -> str:
        rows, columns = features["grid"].tolist()
        tile = self.image_token * (len(features["vectors"]) // (rows * columns + 1))
        lines = (
            "".join(f"{BOUNDARY_TOKEN}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            + "\n"
            for row in range(rows)
        )
        global_image = f"{BOUNDARY_TOKEN}{GLOBAL_IMAGE_TOKEN}{tile}{BOUNDARY_TOKEN}"
        return f"{''.join(lines)}\n{global_image}" if rows else global_image
