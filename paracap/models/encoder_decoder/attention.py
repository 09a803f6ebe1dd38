"""An encoder-decoder model's cross-attention over its encoder's patch grid."""

from math import isqrt
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from paracap.models.backend import Box
from paracap.models.encoder_decoder.decoder import DecoderInputs
from paracap.models.encoder_decoder.encoders import is_detector
from paracap.models.encoder_decoder.lstm_attention import AttentionLSTMDecoder
from paracap.models.encoder_decoder.model import CaptionModel
from paracap.models.encoder_decoder.preprocessor import Preprocessor
from paracap.models.encoder_decoder.recurrent import RecurrentDecoder


def get_attention_error(model: CaptionModel) -> str | None:
    config = model.config
    if config.prefix:
        return "This model reads the image as a prefix, so it has no cross-attention to show."
    if isinstance(model.decoder, RecurrentDecoder) and not isinstance(model.decoder, AttentionLSTMDecoder):
        return "This model reads the image as one vector, so it has no attention to show."
    if is_detector(config.encoder) or config.pool == 1:
        return "This model's encoder has no patch grid to draw attention on."
    return None


def compute_attention_maps(model: CaptionModel, image_embeds: Tensor, input_ids: Tensor) -> Tensor:
    """Return (tokens, rows, columns), averaged over the decoder's layers and heads."""
    is_lstm = isinstance(model.decoder, AttentionLSTMDecoder)
    compute = _compute_lstm_attention if is_lstm else _compute_cross_attention
    weights = compute(model.text_decoder, image_embeds, input_ids).float().cpu()
    side = isqrt(weights.shape[1])
    return weights[:, -(side**2) :].unflatten(1, (side, side))  # Class tokens come before the grid.


def _compute_cross_attention(decoder: Any, image_embeds: Tensor, input_ids: Tensor) -> Tensor:
    """Return (tokens, vectors). Only eager attention outputs its weights."""
    lm = decoder.lm
    implementation = lm.config._attn_implementation
    lm.set_attn_implementation("eager")
    try:
        output = lm(
            **decoder.build_inputs(image_embeds, input_ids, 0), output_attentions=True, use_cache=False
        )
    finally:
        lm.set_attn_implementation(implementation)
    return torch.cat(output.cross_attentions).mean((0, 1))


def _compute_lstm_attention(decoder: Any, image_embeds: Tensor, input_ids: Tensor) -> Tensor:
    steps: list[Tensor] = []
    with decoder.attention.register_forward_hook(lambda _, __, weights: steps.append(weights[0, :, 0])):
        decoder.compute_logits(image_embeds, DecoderInputs(input_ids, input_ids >= 0, input_ids.new_zeros(1)))
    return torch.stack(steps)


def find_crop_box(preprocessor: Preprocessor, image: Image.Image) -> Box:
    """Return the box that preprocessing keeps, by preprocessing an image whose red is x and green is y."""
    vertical = Image.linear_gradient("L")
    gradient = Image.merge("RGB", (vertical.transpose(Image.Transpose.TRANSPOSE), vertical, vertical)).resize(
        image.size
    )
    black, white = (preprocessor(Image.new("RGB", (64, 64), color)) for color in ("black", "white"))
    x, y, _ = (preprocessor(gradient) - black) / (white - black)
    (left, right), (top, bottom) = _extrapolate_edges(x[0]), _extrapolate_edges(y[:, 0])
    return left, top, right, bottom


def _extrapolate_edges(centers: Tensor) -> tuple[float, float]:
    first, last = centers[0].item(), centers[-1].item()
    half_pixel = (last - first) / (len(centers) - 1) / 2
    return max(first - half_pixel, 0), min(last + half_pixel, 1)
