"""Teacher forcing with sequence packing: texts with one image and prompt share a row and its prefix."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from paracap.models.vision_language.decoder_batch import DecoderBatch, EmbeddedPrompt, Segment
from paracap.models.vision_language.family import Family


def compute_packed_logits(
    family: Family,
    prompts: Sequence[EmbeddedPrompt],
    labels: Sequence[list[int]],
    mask_tokens: Callable[[Tensor], Tensor],
) -> Tensor:
    """Return the logits at `labels`, (tokens, vocabulary). Texts with the same prompt object are packed."""
    row_by_key: dict[int, int] = {}
    row_prompts: list[EmbeddedPrompt] = []
    row_texts: list[list[Segment]] = []
    row_indices, column_indices = [], []  # Of the hidden state that predicts each label.
    for index, (prompt, text) in enumerate(zip(prompts, labels, strict=True)):
        row = row_by_key.setdefault(id(prompt) if family.SUPPORTS_PACKING else index, len(row_texts))
        if row == len(row_texts):
            row_prompts.append(prompt)
            row_texts.append([])
        start = prompt.length + sum(len(segment.embeds) for segment in row_texts[row])
        row_indices += [row] * len(text)
        column_indices += [prompt.length - 1, *range(start, start + len(text) - 1)]
        input_ids = mask_tokens(torch.tensor(text[:-1], dtype=torch.long, device=family.device))
        row_texts[row].append(create_text_segment(family, prompt, input_ids, index))
    hidden_states = family.compute_hidden_states(DecoderBatch.collate(row_prompts, row_texts), None)
    return family.output_layer(hidden_states[row_indices, column_indices])


def create_text_segment(
    family: Family, prompt: EmbeddedPrompt, input_ids: Tensor, segment_id: int
) -> Segment:
    """Embed `input_ids` at the positions that follow `prompt`."""
    position_ids = prompt.next_position + torch.arange(len(input_ids), device=family.device)[:, None]
    embeds = family.embed(input_ids[None], position_ids[None, :, 0])[0]
    return Segment(embeds, position_ids, torch.full_like(input_ids, segment_id))
