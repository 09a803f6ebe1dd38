"""Florence-2: BART, whose encoder reads the image with the prompt. Its prompts name tasks."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig

from paracap.models.backend import Features
from paracap.models.vision_language.decoder_batch import DecoderBatch, EmbeddedPrompt, create_prompt_segment
from paracap.models.vision_language.family import Family
from paracap.models.vocabulary import Vocabulary, get_eos_token_ids

# The sentences that the model was trained on, which its processor substitutes for the task tokens.
TASKS = {
    "<CAPTION>": "What does the image describe?",
    "<DETAILED_CAPTION>": "Describe in detail what is shown in the image.",
    "<MORE_DETAILED_CAPTION>": "Describe with a paragraph what is shown in the image.",
    "<OCR>": "What is the text in the image?",
}


class Florence(Family):
    TITLE = "Florence-2"
    PROMPTS: ClassVar[Mapping[str | None, str]] = {
        None: "<DETAILED_CAPTION>",
        "paragraph": "<MORE_DETAILED_CAPTION>",
        "alt-text": "<CAPTION>",
    }
    SUPPORTS_PACKING = False

    def build_vocabulary(self, generation_config: GenerationConfig) -> Vocabulary:
        start_token_id, eos_token_ids = (
            self.language_model.config.decoder_start_token_id,
            get_eos_token_ids(generation_config, self.tokenizer),
        )
        return Vocabulary(
            self.tokenizer, start_token_id, eos_token_ids, prefix_token_ids=(self.tokenizer.bos_token_id,)
        )

    def embed_prompt(self, features: Features, prompt: str) -> EmbeddedPrompt:
        embed = self.language_model.get_input_embeddings()
        prompt_embeds = embed(self.tokenize(TASKS.get(prompt, prompt), split_special_tokens=True))
        embeds = torch.cat([features["vectors"].to(prompt_embeds.dtype), prompt_embeds])
        start_token_id = torch.tensor([self.language_model.config.decoder_start_token_id], device=self.device)
        return EmbeddedPrompt(
            create_prompt_segment(embed(start_token_id)),
            self.language_model.encoder(inputs_embeds=embeds[None])[0][0],
        )

    def count_prompt_tokens(self, features: Features, prompt: str) -> int:
        """Return the length of the encoder's input, which has a position table of its own."""
        prompt_ids = self.tokenize(TASKS.get(prompt, prompt), split_special_tokens=True)
        return len(features["vectors"]) + len(prompt_ids)

    @property
    def max_prompt_tokens(self) -> int:
        return self.max_position_embeddings

    def compute_hidden_states(self, batch: DecoderBatch, cache: Cache | None) -> Tensor:
        return self.language_model.decoder(
            inputs_embeds=batch.embeds,
            attention_mask=batch.build_attention_mask(),
            encoder_hidden_states=batch.encoder_hidden_states,
            encoder_attention_mask=batch.encoder_attention_mask,
            cache=cache,
            use_cache=cache is not None,
        )[0]
