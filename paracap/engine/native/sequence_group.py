"""The sequences of images that have equal settings, and so share logits processors and a sampler."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paracap.common.messages import Prompt
from paracap.config.decoding import Decoding
from paracap.engine.native.logits_processors import apply_guidance, build_logits_processors
from paracap.engine.native.sampler import BeamSearchSampler, IndependentSampler
from paracap.engine.native.styles import Style
from paracap.engine.protocol import Caption, SamplingParams
from paracap.models.backend import Backend, Features


class SequenceGroup:
    """Each image has a row for each beam or sample. Guidance adds a copy of all rows, without the images."""

    def __init__(
        self,
        backend: Backend,
        features: Sequence[Features],
        decoding: Decoding,
        prompts: Sequence[Prompt],
        sampling: SamplingParams,
    ):
        vocabulary, device = backend.vocabulary, backend.device
        self.backend, self.decoding, self.image_count = backend, decoding, len(features)
        self.max_new_tokens, self.has_beams = decoding.max_new_tokens or 0, decoding.num_beams > 1
        self.rows_per_image = decoding.num_beams if self.has_beams else sampling.n
        self.style = Style(backend, decoding) if backend.prompting.style and sampling.apply_style else None
        self.constraint = self.style.logits_processor if self.style else None
        processors = build_logits_processors(backend, decoding, sampling)
        sampler_class = BeamSearchSampler if self.has_beams else IndependentSampler
        self.sampler = sampler_class(
            len(features), self.rows_per_image, decoding, vocabulary.eos_token_ids, processors
        )
        if sampling.seed is not None:
            self.sampler.generator = torch.Generator(device).manual_seed(sampling.seed % 2**62)
        self.copy_count = 1 if decoding.guidance_scale == 1 else 2
        unconditional = map(backend.get_unconditional_features, features if self.copy_count == 2 else ())
        self._inputs = list(zip([*features, *unconditional], list(prompts) * self.copy_count, strict=True))
        self.tokens = torch.full(
            (len(features) * self.rows_per_image, 1), vocabulary.decoder_start_token_id, device=device
        )
        self.input_ids = [vocabulary.decoder_start_token_id] * len(self.tokens) * self.copy_count
        """The model's next input for each row. Empty once the group has ended."""
        self.error: Exception | None = None

    def is_active(self, image_index: int) -> bool:
        return image_index in self.sampler.active

    def get_active_inputs(self) -> list[tuple[Features, Prompt]]:
        """Return the features and prompt of each active image, and then those of its unconditional copy."""
        return [one for index, one in enumerate(self._inputs) if self.is_active(index % self.image_count)]

    def abort(self, image_index: int) -> None:
        """Drop an image's rows after the next step, or end the group now if no other image is active."""
        self.sampler.aborted.add(image_index)
        if self.sampler.aborted.issuperset(self.sampler.active):
            self.input_ids = []

    def fail(self, error: Exception) -> None:
        self.error, self.input_ids = error, []

    def sample(self, logits: Tensor) -> list[list[int]]:
        """Append a token to each sequence. Return the indices of the rows that continue, by image."""
        scores, *unconditional = logits.float().chunk(self.copy_count)
        if self.constraint:
            scores = self.constraint(self.tokens, scores)
        if unconditional:
            scores = apply_guidance(scores, unconditional[0], self.decoding.guidance_scale)
        rows, next_tokens = self.sampler.sample(self.tokens, scores)
        row_count, kept = len(self.tokens), [row for image in rows for row in image]
        tokens = self.tokens if kept == list(range(row_count)) else self.tokens[kept]
        self.tokens = torch.cat([tokens, tokens.new_tensor(next_tokens)[:, None]], dim=1)
        self.input_ids = next_tokens * self.copy_count
        return [
            [row + copy * row_count for row in image] for copy in range(self.copy_count) for image in rows
        ]

    def get_captions(self, image_index: int) -> list[Caption]:
        """Return an image's captions so far. Beam search has an empty one until a beam has ended."""
        sequences, decode = self.sampler.sequences[image_index] or [[]], self.backend.vocabulary.decode
        captions = [Caption(list(tokens), decode(tokens), self._is_finished(tokens)) for tokens in sequences]
        if not self.style:
            return captions
        return [self.style.format_caption(caption, self.is_active(image_index)) for caption in captions]

    def get_stable_prefix(self, text: str) -> str:
        """Return the part of an active image's `text` that its final text is certain to start with."""
        if self.style:
            return text
        return "" if self.has_beams else self.backend.vocabulary.get_stable_prefix(text)

    def _is_finished(self, tokens: list[int]) -> bool:
        """`forced_eos_token_id` also ends a text that is truncated at `max_new_tokens`."""
        if (
            self.backend.generation_config.forced_eos_token_id is not None
            and len(tokens) == self.max_new_tokens
        ):
            return False
        return bool(tokens) and tokens[-1] in self.backend.vocabulary.eos_token_ids
