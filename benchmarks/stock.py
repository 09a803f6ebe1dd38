"""What a careful user would write with transformers alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoImageProcessor,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    VisionEncoderDecoderModel,
)


class Stock:
    def __init__(self, directory: Path, dtype: torch.dtype = torch.float32):
        self.model: Any = VisionEncoderDecoderModel.from_pretrained(directory, dtype=dtype)
        self.model.to("cuda" if torch.cuda.is_available() else "cpu")
        self.processor = AutoImageProcessor.from_pretrained(directory)
        self.tokenizer: Any = AutoTokenizer.from_pretrained(directory)

    def load_pixels(self, paths: Sequence[Any]) -> torch.Tensor:
        return self.processor(
            [Image.open(path).convert("RGB") for path in paths], return_tensors="pt"
        ).pixel_values

    def caption(self, paths: Sequence[Path], **settings: Any) -> list[list[int]]:
        """One batch. Each text's tokens, to its end."""
        pixels = self.load_pixels(paths).to(self.model.device, self.model.dtype)
        return _decode_answers(self.model, self.tokenizer, self.model.generate(pixels, **settings)[:, 1:])

    def collate(self, pairs: Sequence[tuple[str, str]]) -> dict[str, torch.Tensor]:
        """Padded to the batch's longest text."""
        paths, texts = zip(*pairs, strict=True)
        end = self.model.generation_config.eos_token_id
        rows = [
            torch.tensor([*ids, end])
            for ids in self.tokenizer(list(texts), add_special_tokens=False).input_ids
        ]
        return {
            "pixel_values": self.load_pixels(paths),
            "labels": pad_sequence(rows, batch_first=True, padding_value=-100),
        }

    def build_trainer(
        self, pairs: Any, *, frozen: bool, callbacks: list[Any], **arguments: Any
    ) -> Seq2SeqTrainer:
        self.model.encoder.requires_grad_(not frozen)
        on_gpu = torch.cuda.is_available()
        args = Seq2SeqTrainingArguments(
            save_strategy="no",
            disable_tqdm=True,
            remove_unused_columns=False,
            use_cpu=not on_gpu,
            dataloader_num_workers=8 * on_gpu,
            # This process was spawned, so its workers would be too, each with a copy of the model.
            dataloader_multiprocessing_context="fork" if on_gpu else None,
            **arguments,
        )
        args._n_gpu = int(on_gpu)
        return Seq2SeqTrainer(self.model, args, self.collate, pairs, callbacks=callbacks)


class StockChat:
    """A vision-language model, on one tile."""

    def __init__(self, directory: Path, dtype: torch.dtype):
        self.model: Any = AutoModelForImageTextToText.from_pretrained(directory, dtype=dtype)
        self.model.to("cuda" if torch.cuda.is_available() else "cpu")
        self.processor: Any = AutoProcessor.from_pretrained(
            directory, do_image_splitting=False, padding_side="left"
        )

    def caption(self, paths: Sequence[Path], prompts: Sequence[str], **settings: Any) -> list[list[int]]:
        chats = [
            [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": p}]}] for p in prompts
        ]
        inputs = self.processor(
            text=self.processor.apply_chat_template(chats, add_generation_prompt=True),
            images=[[Image.open(path).convert("RGB")] for path in paths],
            padding=True,
            return_tensors="pt",
        ).to(self.model.device, self.model.dtype)
        tokens = self.model.generate(**inputs, **settings)[:, inputs["input_ids"].shape[1] :]
        return _decode_answers(self.model, self.processor.tokenizer, tokens)


def _decode_answers(model: Any, tokenizer: Any, tokens: torch.Tensor) -> list[list[int]]:
    tokenizer.batch_decode(tokens, skip_special_tokens=True)  # Part of the work, though ids are compared.
    end = model.generation_config.eos_token_id
    return [row[: row.index(end) + 1] if end in row else row for row in tokens.tolist()]
