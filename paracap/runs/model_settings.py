"""paracap.json: the settings that a vision-language model's own files cannot hold. Imports no torch."""

import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel

from paracap.common.errors import UserError
from paracap.common.files import write_json

FORMAT_VERSION = 1
FILE = "paracap.json"
CHANGES = "changes.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
IMAGE_CONFIG, PROCESSOR_CONFIG = "preprocessor_config.json", "processor_config.json"
OWN_DECODING_KEYS = ("trigram_penalty", "guidance_scale")
IMAGE_PROCESSOR_FILES = (IMAGE_CONFIG, PROCESSOR_CONFIG, "video_preprocessor_config.json")
CHAT_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
)
PROCESSOR_FILES = (*IMAGE_PROCESSOR_FILES, *CHAT_TEMPLATE_FILES, *TOKENIZER_FILES)


class Base(BaseModel):
    """The model that a training checkpoint's weights change."""

    name: str
    max_image_tiles: int | None
    lora_scale: float = 0.0
    """Only in LoRA checkpoints of 0.3.0, which have no adapter_config.json."""


class SavedSettings(BaseModel):
    format_version: int = FORMAT_VERSION
    prompt: str | None = None
    system_prompt: str | None = None
    style: Literal["paragraph", "alt-text"] | None = None
    decoding: dict[str, Any] = {}
    base: Base | None = None

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Return the settings in `directory`, or the defaults if it has no paracap.json."""
        if not (path := directory / FILE).is_file():
            return cls()
        try:
            stored = json.loads(path.read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise UserError(f"'{directory}' was saved by a later paracap. Upgrade to open it.")
            return cls.model_validate(stored)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged: {' '.join(str(error).split())}") from None

    def write(self, directory: Path) -> None:
        write_json(directory / FILE, {key: value for key, value in self.model_dump().items() if value})
