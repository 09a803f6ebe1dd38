"""Gemma 3: bidirectional attention among image tokens, and sliding-window attention in most layers."""

from typing import Any

from PIL import Image

from paracap.models.backend import Features, ImageInputs
from paracap.models.vision_language.chat import ChatFamily
from paracap.models.vision_language.decoder_batch import DecoderBatch


class Gemma(ChatFamily):
    TITLE = "Gemma 3"
    IMAGE_IS_BIDIRECTIONAL = True

    @property
    def image_token(self) -> str:
        return self.tokenizer.boi_token

    def prepare(self, processor: Any, image: Image.Image) -> ImageInputs:
        return {"pixel_values": processor(image, do_pan_and_scan=False, return_tensors="pt")["pixel_values"]}

    def expand_image_token(self, features: Features) -> str:
        vectors = self.tokenizer.image_token * len(features["vectors"])
        return f"\n\n{self.image_token}{vectors}{self.tokenizer.eoi_token}\n\n"

    def build_decoder_kwargs(self, batch: DecoderBatch) -> dict[str, Any]:
        kwargs = super().build_decoder_kwargs(batch)
        sliding_mask = batch.build_attention_mask(
            bidirectional_image=True, window=self.language_model.config.sliding_window
        )
        masks = {"full_attention": kwargs["attention_mask"], "sliding_attention": sliding_mask}
        return kwargs | {"attention_mask": masks}
