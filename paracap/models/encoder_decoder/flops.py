"""The cost of training an encoder-decoder model end to end, from its configs alone."""

import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from paracap.config.model import ArchitectureSettings
from paracap.models.encoder_decoder.building import build_caption_config
from paracap.models.encoder_decoder.encoders import get_encoder_class, is_detector, run_encoder

TOKENS_PER_WORD = 1.2


def count_training_flops(settings: ArchitectureSettings, word_count: float) -> float:
    """Count the forward and backward FLOPs for one image and `word_count` words, on the meta device."""
    config = build_caption_config(settings)
    if is_detector(config.encoder):  # Building one may download its backbone.
        return 0
    image_size = settings.image_size or getattr(config.encoder, "image_size", 224)
    with torch.device("meta"):
        encoder = get_encoder_class(config.encoder).from_config(config.encoder).eval()
        decoder = AutoModelForCausalLM.from_config(config.decoder)
        with FlopCounterMode(display=False) as counter:
            vectors, _ = run_encoder(
                encoder, torch.empty(1, 3, image_size, image_size), regions=config.regions
            )
    vector_count = min(vectors.shape[1], (config.pool or vectors.shape[1]) ** 2)
    weight_count = decoder.num_parameters()
    # Each image vector passes through the whole decoder as a prefix, or else only its K and V projections.
    kv_weight_count = 2 * getattr(config.decoder, "num_hidden_layers", 1) * config.decoder.hidden_size**2
    decoder_flops = 2 * (
        TOKENS_PER_WORD * word_count * weight_count
        + vector_count * (weight_count if config.prefix else kv_weight_count)
    )
    return 3 * (counter.get_total_flops() + decoder_flops)
