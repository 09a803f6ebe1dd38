"""The sequence groups of paragraphs that are composed from several answers."""

from collections.abc import Sequence
from dataclasses import replace

from paracap.common.messages import Prompt, to_chat_prompt
from paracap.config.decoding import Decoding
from paracap.engine.native.noun_phrases import find_denied_names
from paracap.engine.native.paragraph_parts import PARTS, TOKEN_LIMITS, compose_sentences, find_doubtful_names
from paracap.engine.native.plain_text import PlainTextLogitsProcessor
from paracap.engine.native.sequence_group import SequenceGroup
from paracap.engine.protocol import Caption, SamplingParams
from paracap.models.backend import Backend, Features

MAX_ANSWER_TOKENS = max(max_tokens for _, max_tokens in TOKEN_LIMITS.values())


def is_composed(backend: Backend, sampling: SamplingParams) -> bool:
    """Return whether a caption is built from several answers. An explicit prompt gets exactly one."""
    is_paragraph = backend.prompting.style == "paragraph" and not backend.prompting.prompt
    return is_paragraph and backend.has_chat_template and sampling.apply_style


class ParagraphGroup:
    """Has a `SequenceGroup` for each question, and the same methods for reading the result."""

    def __init__(
        self,
        backend: Backend,
        features: Sequence[Features],
        decoding: Decoding,
        prompts: Sequence[Prompt],
        sampling: SamplingParams,
    ):
        self.backend, self.features, self.image_count = backend, features, len(features)
        self.max_new_tokens = decoding.max_new_tokens or 0
        self.parts = []
        for index, (question, answer_prefix, form) in enumerate(PARTS):
            min_tokens, max_tokens = TOKEN_LIMITS[form]
            seed = None if sampling.seed is None else sampling.seed + index
            part = SequenceGroup(
                backend,
                features,
                decoding.model_copy(update={"max_new_tokens": min(max_tokens, self.max_new_tokens)}),
                [to_chat_prompt(one)._replace(text=question, answer_prefix=answer_prefix) for one in prompts],
                replace(sampling, seed=seed, apply_style=False),
            )
            part.constraint = PlainTextLogitsProcessor(
                backend.vocabulary, single_sentence=True, target_tokens=max_tokens, min_tokens=min_tokens
            )
            self.parts.append(part)

    @property
    def error(self) -> Exception | None:
        return next((part.error for part in self.parts if part.error), None)

    def is_active(self, image_index: int) -> bool:
        return any(part.is_active(image_index) for part in self.parts)

    def abort(self, image_index: int) -> None:
        for part in self.parts:
            part.abort(image_index)

    def get_captions(self, image_index: int) -> list[Caption]:
        """Return each sample's paragraph. While the image is active, that is at most its first sentence."""
        samples = zip(*(part.get_captions(image_index) for part in self.parts), strict=True)
        return [self._compose_caption(image_index, answers) for answers in samples]

    def get_stable_prefix(self, text: str) -> str:
        return text

    def _compose_caption(self, image_index: int, answers: Sequence[Caption]) -> Caption:
        texts = [" ".join(answer.text.split()) for answer in answers]
        if self.is_active(image_index):
            sentences = [] if self.parts[0].is_active(image_index) else compose_sentences(texts[:1])
            return self._fit_token_limit(sentences, finished=False)
        denied_names = find_denied_names(self.backend, self.features[image_index], find_doubtful_names(texts))
        finished = self.max_new_tokens >= MAX_ANSWER_TOKENS or all(answer.finished for answer in answers)
        return self._fit_token_limit(compose_sentences(texts, denied_names), finished)

    def _fit_token_limit(self, sentences: list[str], finished: bool) -> Caption:
        [tokens] = self.backend.vocabulary.encode([text := " ".join(sentences)])
        if len(tokens) > self.max_new_tokens + 1 and sentences[1:]:
            return self._fit_token_limit(sentences[:-1], finished=False)
        return Caption(tokens, text, finished)
