"""The `Backend` of encoder-decoder models."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import GenerationConfig

from paracap.common.errors import UserError
from paracap.common.messages import Prompt
from paracap.config.prompting import NO_PROMPT, Prompting
from paracap.models.backend import (
    NO_CUDA_GRAPHS,
    Backend,
    Box,
    DecodeState,
    Features,
    ImageInputs,
    ModelComponents,
    Targets,
)
from paracap.models.dropout import NO_DROPOUT, InputDropout
from paracap.models.encoder_decoder import attention
from paracap.models.encoder_decoder.decoder import DecoderInputs
from paracap.models.encoder_decoder.encoders import get_position_parameters, is_detector, run_encoder
from paracap.models.encoder_decoder.gpt2 import GPT2Decoder
from paracap.models.encoder_decoder.model import CaptionModel
from paracap.models.encoder_decoder.preprocessor import Preprocessor
from paracap.models.encoder_decoder.saving import restore_checkpoint, save_model
from paracap.models.fast import cpu
from paracap.models.fast.inference import apply_inference_kernels
from paracap.models.storage.reading import save_generation_config, silence_transformers
from paracap.models.vocabulary import Vocabulary

# A larger batch overflows the CPU cache. With AMX, the cost of reading the weights is greater.
CPU_ENCODER_BATCH = 8 if cpu.has_amx() else 2


@dataclass(frozen=True, eq=False)
class EncoderDecoderBackend(Backend):
    model: CaptionModel
    preprocessor: Preprocessor
    vocabulary: Vocabulary
    generation_config: GenerationConfig
    prompting: Prompting = field(default_factory=Prompting)

    def with_prompting(self, changes: Prompting) -> Self:
        """Reject any prompt. `max_image_tiles` has no effect, since an image is always one tile."""
        if changes.prompt or changes.style or changes.system_prompt:
            raise UserError(NO_PROMPT)
        return self

    @property
    def prompt(self) -> None:
        return None

    @property
    def image_size(self) -> int:
        return self.preprocessor.image_size

    @property
    def max_output_tokens(self) -> int | None:
        return self.model.max_output_tokens

    def prepare(self, image: Image.Image) -> ImageInputs:
        return {"pixel_values": self.preprocessor(image)}

    def encode(self, inputs: Sequence[ImageInputs]) -> list[Features]:
        """Return "parts", the last hidden state, (vectors, width), and "whole", the pooled output."""
        pixels, on_cpu = torch.stack([image["pixel_values"] for image in inputs]), self.device.type == "cpu"
        pixels = pixels if on_cpu else pixels.pin_memory().to(self.device, non_blocking=True)
        pixels = pixels.to(self.model.dtype)
        size = CPU_ENCODER_BATCH if on_cpu and not torch.is_grad_enabled() else len(pixels)
        encoder, regions = self.model.encoder, self.model.config.regions
        return [
            {"parts": hidden_states, "whole": pooled_output}
            for chunk in pixels.split(size)
            for hidden_states, pooled_output in zip(
                *run_encoder(encoder, chunk, regions=regions), strict=True
            )
        ]

    def get_encoder_settings(self) -> Any:
        config = self.model.config
        metadata_keys = ("_name_or_path", "architectures", "transformers_version", "dtype")
        encoder = {key: value for key, value in config.encoder.to_dict().items() if key not in metadata_keys}
        return [
            encoder,
            self.preprocessor.processor.to_dict(),
            is_detector(config.encoder) and config.regions,
        ]

    def compute_logits(
        self, features: Sequence[Features], targets: Targets, dropout: InputDropout = NO_DROPOUT
    ) -> Tensor:
        labels, attention_mask = targets.pad(self.device)
        input_ids = F.pad(labels[:, :-1], (1, 0), value=self.vocabulary.decoder_start_token_id)
        texts = DecoderInputs(input_ids, attention_mask, labels.new_tensor(targets.image_indices))
        return self.model(*self._stack_features(features), texts, dropout)

    def prefill(
        self,
        features: Sequence[Features],
        num_beams: int,
        max_new_tokens: int,
        prompts: Sequence[Prompt] = (),
    ) -> DecodeState:
        image_embeds = self.model.project_features(*self._stack_features(features))
        return self.model.text_decoder.prefill(image_embeds, num_beams, max_new_tokens)

    def get_components(self) -> ModelComponents:
        model = self.model
        has_no_positions = getattr(model.config.encoder, "positions_removed", False)  # They stay at zero.
        frozen = get_position_parameters(model.encoder) if has_no_positions else []
        output_layer = model.decoder.get_output_embeddings() or nn.Identity()
        return ModelComponents(model.encoder, model.bridge, model.decoder, output_layer, frozen)

    def optimize_for_inference(self, *, int8: bool, cuda_graphs: bool | None = False) -> None:
        model = self.model
        supports_graphs = model.device.type == "cuda" and isinstance(model.text_decoder, GPT2Decoder)
        if cuda_graphs and not supports_graphs:
            raise UserError(NO_CUDA_GRAPHS)
        model.cuda_graphs = supports_graphs if cuda_graphs is None else cuda_graphs
        apply_inference_kernels(model, model.encoder, self.get_components().output_layer, int8=int8)

    def save(self, directory: Path, *, merge: bool = True) -> None:
        with silence_transformers():
            save_model(self.model, self.vocabulary, directory, merge=merge)
            self.vocabulary.tokenizer.save_pretrained(directory)
            self.preprocessor.processor.save_pretrained(directory)
        self.save_settings(directory)

    def save_settings(self, directory: Path) -> None:
        save_generation_config(self.generation_config, directory)

    def save_checkpoint(self, directory: Path) -> None:
        self.save(directory, merge=False)

    def restore(self, checkpoint: Path) -> None:
        restore_checkpoint(self.model, checkpoint)

    def get_attention_error(self) -> str | None:
        return attention.get_attention_error(self.model)

    def compute_attention_maps(self, image: Image.Image, token_ids: list[int]) -> tuple[Tensor, Box]:
        image_embeds = self.model.project_features(*self._stack_features(self.encode([self.prepare(image)])))
        input_ids = torch.tensor([[self.vocabulary.decoder_start_token_id, *token_ids[:-1]]])
        maps = attention.compute_attention_maps(self.model, image_embeds, input_ids.to(self.device))
        return maps, attention.find_crop_box(self.preprocessor, image)

    def check_length(
        self, key: str, length: int, hint: str = " A smaller 'pool' shortens the prefix."
    ) -> None:
        super().check_length(key, length, hint if self.model.config.prefix else "")

    def _stack_features(self, features: Sequence[Features]) -> tuple[Tensor, Tensor]:
        hidden_states = torch.stack([image["parts"] for image in features]).to(self.model.dtype)
        return hidden_states, torch.stack([image["whole"] for image in features]).to(self.model.dtype)
