"""The model and the photos that both sides work on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path
from string import ascii_lowercase

from paracap.common.errors import UserError
from paracap.config.data import SourceSettings
from paracap.config.model import ArchitectureSettings
from paracap.data.fetch import fetch
from paracap.data.records import Record, Stream
from paracap.data.sources import open_corpus
from paracap.models.encoder_decoder.building import build_encoder_decoder
from paracap.models.storage.snapshots import locate_model
from paracap.runs import read_json, resolve_model_name

GPT2_VOCABULARY = 50257


@dataclass(frozen=True)
class Materials:
    model: Path
    """A stock VisionEncoderDecoder folder."""
    train: list[Record]
    held_out: list[Record]
    scratch: Path

    @classmethod
    def gather(cls, model: str | None, source: str, scratch: Path) -> Materials:
        splits = open_corpus(source, SourceSettings()).splits
        if not {"train", "validation"} <= set(splits) or isinstance(splits["train"], Stream):
            raise UserError("The benchmark needs image files, with training and validation splits.")
        train, held_out = list(splits["train"]), list(splits["validation"])
        directory = (
            locate_model(resolve_model_name(model))
            if model
            else _create_random_model(train, scratch / "random")
        )
        if read_json(directory / "config.json")["model_type"] != "vision-encoder-decoder":
            raise UserError(f"The stock stack cannot run {model}. Give a model such as vit-gpt2's.")
        return cls(directory, train, held_out, scratch)

    def get_photos(self, count: int, skip: int = 0) -> list[Path]:
        return [fetch(str(record.image)) for record in self.held_out[skip : skip + count]]


def _create_random_model(train: list[Record], directory: Path) -> Path:
    """ViT-base and GPT-2 at full size, with no download. It always writes 64 tokens."""
    pair = ArchitectureSettings(
        encoder="new:vit",
        decoder="new:gpt2",
        decoder_config={"tie_word_embeddings": True},
        vocab_size=GPT2_VOCABULARY,
    )
    backend = build_encoder_decoder(
        pair, pad_vocabulary(text for record in train for text in record.texts), 0
    ).backend
    backend.set_decoding(backend.resolve_decoding(min_new_tokens=64, max_new_tokens=64))
    backend.save(directory)
    return directory


def pad_vocabulary(texts: Iterable[str]) -> Iterator[str]:
    """With made-up words enough to fill GPT-2's vocabulary. A token with no text would escape the checks."""
    words = map("".join, product(ascii_lowercase[:16], repeat=4))
    return chain(texts, (f"{word} {word}" for word in words))
