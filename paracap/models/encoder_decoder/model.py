"""The model that joins an encoder, a bridge and a decoder."""

from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.configuration_utils import SubConfigSpec

from paracap.models.dropout import NO_DROPOUT, InputDropout
from paracap.models.encoder_decoder.bridge import Bridge, pool_grid
from paracap.models.encoder_decoder.decoder import Decoder, DecoderInputs
from paracap.models.encoder_decoder.encoders import get_encoder_class
from paracap.models.encoder_decoder.gpt2 import GPT2Decoder
from paracap.models.encoder_decoder.language_model import LanguageModelDecoder, get_position_offset
from paracap.models.encoder_decoder.recurrent import RecurrentDecoder
from paracap.models.fast.attention import register_sequence_major_hooks

FORMAT_VERSION = 1


class CaptionConfig(PreTrainedConfig):
    model_type = "paracap"
    sub_configs_defaults = {  # noqa: RUF012
        "encoder": SubConfigSpec(config_class=AutoConfig, model_type="vit"),
        "decoder": SubConfigSpec(config_class=AutoConfig, model_type="gpt2"),
    }

    encoder: Any = None
    decoder: Any = None
    stock: bool = False  # Whether VisionEncoderDecoderModel computes the same.
    prefix: bool = False
    summary: bool = False
    summary_scale: float = 1.0
    pool: int | None = None
    regions: int = 50
    feature_count: int = 1
    feature_width: int = 768
    decoder_start_token_id: int = 0
    format_version: int = FORMAT_VERSION


def pool_features(hidden_states: Tensor, pooled_output: Tensor, config: CaptionConfig) -> Tensor:
    """Return the bridge's input, (images, vectors, width): any summary vector, then the pooled grid."""
    hidden_states = pool_grid(hidden_states, config.pool) if config.pool else hidden_states
    return torch.cat([pooled_output[:, None], hidden_states], dim=1) if config.summary else hidden_states


class CaptionModel(PreTrainedModel):
    config: CaptionConfig
    main_input_name = "pixel_values"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    cuda_graphs = False

    def __init__(self, config: CaptionConfig, encoder: Any = None, decoder: Any = None):
        super().__init__(config)
        if encoder and decoder:
            # Not through the config's constructor, which would reset `_attn_implementation` and so the mask.
            config.encoder, config.decoder = encoder.config, decoder.config
        self.encoder = encoder or get_encoder_class(config.encoder).from_config(config.encoder)
        self.decoder = decoder or AutoModelForCausalLM.from_config(config.decoder)
        self.bridge = self._build_bridge()
        register_sequence_major_hooks(self.encoder)
        self.post_init()

    def _build_bridge(self) -> nn.Module:
        config, width = self.config, self.config.decoder.hidden_size
        if config.prefix:
            width = self.decoder.get_input_embeddings().embedding_dim
        width = getattr(config.decoder, "cross_attention_hidden_size", None) or width
        if config.stock:  # As VisionEncoderDecoderModel's `enc_to_dec_proj`.
            return nn.Identity() if config.feature_width == width else nn.Linear(config.feature_width, width)
        return Bridge(config, width)

    @property
    def text_decoder(self) -> Decoder:
        """The decoder, behind the protocol that training and decoding use."""
        if isinstance(self.decoder, RecurrentDecoder):
            return self.decoder
        if self.config.decoder.model_type == "gpt2" and not self.config.prefix:
            return GPT2Decoder(self.decoder, self.config.prefix, self.config.summary, self.cuda_graphs)
        return LanguageModelDecoder(self.decoder, self.config.prefix, self.config.summary)

    @property
    def max_output_tokens(self) -> int | None:
        """The maximum text length that the decoder's position embeddings allow."""
        if not (positions := getattr(self.config.decoder, "max_position_embeddings", None)):
            return None
        prefix = self.config.feature_count if self.config.prefix else 0
        return positions - get_position_offset(self.config.decoder) - prefix

    def train(self, mode: bool = True) -> Self:
        """Keep a frozen encoder, and every BatchNorm layer of the encoder, in evaluation mode."""
        super().train(mode)
        if not any(weight.requires_grad for weight in self.encoder.parameters()):
            self.encoder.eval()
        for module in self.encoder.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self

    def forward(
        self,
        hidden_states: Tensor,
        pooled_output: Tensor,
        texts: DecoderInputs,
        dropout: InputDropout = NO_DROPOUT,
    ) -> Tensor:
        """Return the logits at the non-padding tokens of `texts`, given the encoder's outputs."""
        image_embeds, start_token_id = (
            self.project_features(hidden_states, pooled_output, dropout),
            self.config.decoder_start_token_id,
        )
        input_ids = F.pad(
            dropout.mask_tokens(texts.input_ids[:, 1:], start_token_id), (1, 0), value=start_token_id
        )
        return self.text_decoder.compute_logits(image_embeds, texts._replace(input_ids=input_ids))

    def project_features(
        self, hidden_states: Tensor, pooled_output: Tensor, dropout: InputDropout = NO_DROPOUT
    ) -> Tensor:
        """Return the image embeddings that the decoder receives, (images, vectors, width)."""
        features = pool_features(hidden_states, pooled_output, self.config)
        if self.config.stock:
            return self.bridge(dropout.drop_features(dropout.drop_patches(features)[0]))
        # Patch dropout in a prefix would give the text other position ids than it has in generation.
        return self.bridge(features, replace(dropout, patch_dropout=0) if self.config.prefix else dropout)


AutoConfig.register(CaptionConfig.model_type, CaptionConfig)
AutoModel.register(CaptionConfig, CaptionModel)
