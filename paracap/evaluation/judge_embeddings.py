"""Image and text embeddings. Each is independent of the other inputs in its batch."""

from collections.abc import Iterator, Sequence
from itertools import batched, chain
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoImageProcessor, AutoModel

from paracap.common.errors import UserError
from paracap.engine.sentences import split_sentences
from paracap.models.fast.attention import register_sequence_major_hooks
from paracap.models.fast.inference import apply_inference_kernels
from paracap.models.storage.reading import read_config, read_tokenizer, translate_load_errors
from paracap.models.storage.snapshots import locate_model

BATCH_SIZE = 8  # SigLIP's batches are padded to it, because kernels round differently for other shapes.


class TextEmbedder:
    """A sentence-transformers checkpoint: the mean of its token vectors."""

    max_length = 256  # Tokens.

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype = torch.float32):
        self.directory, self.device = locate_model(name), device
        with translate_load_errors(name):
            config = read_config(self.directory)
            self.model: Any = AutoModel.from_pretrained(self.directory, config=config, dtype=dtype).to(device)
            self.tokenizer = read_tokenizer(self.directory)

    @torch.inference_mode()
    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Return (texts, width). A text longer than `max_length` gets the weighted mean of its windows."""
        windows = [list(self.split_windows(text)) for text in texts]
        distinct = list(dict.fromkeys(window for text_windows in windows for window in text_windows))
        passes = (self._embed_batch(list(group)) for group in batched(distinct, BATCH_SIZE, strict=False))
        vectors = dict(zip(distinct, F.normalize(torch.cat(list(passes)).float().cpu()), strict=True))
        means = []
        for text_windows in windows:
            weights = torch.tensor([max(len(window), 1) for window in text_windows], dtype=torch.float32)
            means.append(weights / weights.sum() @ torch.stack([vectors[window] for window in text_windows]))
        return torch.stack(means)

    def split_windows(self, text: str) -> Iterator[str]:
        """Split `text` into windows that fit the model: at sentence boundaries, or else by halving."""
        text = " ".join(text.lower().split())
        if self._is_within_window(text):
            yield text
            return
        sentences, rest = split_sentences(text)
        window = ""
        for piece in chain.from_iterable(map(self._split_in_halves, filter(None, [*sentences, rest]))):
            if window and not self._is_within_window(f"{window} {piece}"):
                yield window
                window = ""
            window = f"{window} {piece}".strip()
        yield window

    def _split_in_halves(self, text: str) -> Iterator[str]:
        if self._is_within_window(text):
            yield text
            return
        middle = space if (space := text.rfind(" ", 0, len(text) // 2)) > len(text) // 4 else len(text) // 2
        for half in (text[:middle], text[middle:]):
            yield from self._split_in_halves(half.strip())

    def _is_within_window(self, text: str) -> bool:
        input_ids = self.tokenizer(text, split_special_tokens=True, verbose=False)["input_ids"]
        return len(input_ids) <= self.max_length

    def _embed_batch(self, texts: list[str]) -> Tensor:
        tokens = self.tokenizer(texts, padding=True, split_special_tokens=True, return_tensors="pt")
        tokens = tokens.to(self.device)
        return (self.model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)


class Siglip(TextEmbedder):
    """Embeds images and texts in a shared space."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype):
        super().__init__(name, device, dtype)
        config = self.model.config
        if config.model_type != "siglip":
            raise UserError(f"'{name}' is a {config.model_type} model. The judge needs a SigLIP checkpoint.")
        self.max_length = config.text_config.max_position_embeddings
        self.side = config.vision_config.image_size
        with translate_load_errors(name):
            self.processor = AutoImageProcessor.from_pretrained(
                self.directory, backend="pil", trust_remote_code=False
            )
        register_sequence_major_hooks(self.model)
        apply_inference_kernels(self.model, self.model, None, int8=False)

    def preprocess(self, image: Image.Image) -> Tensor:
        """Return pixels of shape (1, channels, height, width). Thread-safe."""
        return self.processor(image, return_tensors="pt")["pixel_values"]

    @torch.inference_mode()
    def embed_image(self, pixels: Tensor) -> Tensor:
        """Return a unit vector of shape (width,)."""
        vector = self.model.vision_model(pixels.to(self.device, self.model.dtype)).pooler_output[0]
        return F.normalize(vector.float().cpu(), dim=0)

    def _embed_batch(self, texts: list[str]) -> Tensor:
        """Embed `texts`, padded to the full window and without a mask, as SigLIP was trained."""
        tokens = self.tokenizer(
            (texts * BATCH_SIZE)[:BATCH_SIZE],
            padding="max_length",
            max_length=self.max_length,
            split_special_tokens=True,
            return_tensors="pt",
        )
        return self.model.text_model(tokens["input_ids"].to(self.device)).pooler_output[: len(texts)]
