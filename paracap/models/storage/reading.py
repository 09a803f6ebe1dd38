"""Reading configs and tokenizers with transformers, without remote code and with short errors."""

import json
import os
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig
from transformers.utils import logging

from paracap.common.errors import UserError
from paracap.common.extras import format_install_command
from paracap.common.files import stage_path
from paracap.models.storage.snapshots import has_files

HUB_KERNELS = "USE_HUB_KERNELS"
VOCABULARY_FILES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken", "*.spm")
MAX_ERROR_LENGTH = 400


def read_config(directory: Path) -> Any:
    """Load the config without its attention and experts implementations, which may name Hub kernels."""
    _reject_original_format(directory)
    config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
    config._attn_implementation = config._experts_implementation = None
    return config


def _reject_original_format(directory: Path) -> None:
    """Reject a checkpoint that has a transformers `model_type` but the layout of its authors' own code."""
    config, _ = PreTrainedConfig.get_config_dict(directory)
    if (config.get("text_config") or {}).get("model_type") == "florence2_language":
        family, publisher = "Florence-2", "florence-community"
    elif "mm_vision_tower" in config:
        family, publisher = "LLaVA", "llava-hf"
    else:
        return
    raise ValueError(
        f"it is in {family}'s original format, which needs its authors' code. Use a checkpoint that was "
        f"converted for transformers, such as those that {publisher} publishes on the Hub."
    )


def read_tokenizer(directory: Path, **options: Any) -> Any:
    """Load the tokenizer. With no files, transformers would silently create an empty vocabulary."""
    if not has_files(directory, *VOCABULARY_FILES):
        raise UserError(
            f"'{directory}' has no tokenizer files, such as tokenizer.json. Copy them into it from the "
            "model that it was trained from."
        )
    return AutoTokenizer.from_pretrained(directory, trust_remote_code=False, **options)


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Disable progress bars and load reports, which `check_complete` replaces.

    Also disable Hub kernels, which download and run unpinned code on a GPU, unless the user has set them.
    """
    verbosity, has_user_setting = logging.get_verbosity(), HUB_KERNELS in os.environ
    os.environ.setdefault(HUB_KERNELS, "NO")
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
        if not has_user_setting:
            os.environ.pop(HUB_KERNELS, None)


@contextmanager
def translate_load_errors(name: object) -> Iterator[None]:
    """Silence transformers, and convert its errors about the checkpoint `name` to `UserError`."""
    try:
        with silence_transformers():
            yield
    except ImportError as error:
        extra = f" To get it: {format_install_command('timm')}" if "timm" in str(error) else ""
        raise UserError(f"'{name}' needs a library that is missing.{extra}\n{str(error).strip()}") from None
    except (EOFError, UnpicklingError, RuntimeError) as error:
        is_file_error = "PytorchStreamReader" in str(error) or "EOF" in str(error)
        if isinstance(error, RuntimeError) and not is_file_error:
            raise
        raise UserError(
            f"The weights of '{name}' are corrupt or truncated. Copy or download them again."
        ) from None
    except (OSError, ValueError, SafetensorError, StrictDataclassError) as error:
        raise UserError(f"Could not load '{name}': {summarize_error(error)}") from None


def summarize_error(error: Exception) -> str:
    """Return a library's error message as one short line. Some list every model type or weight name."""
    return textwrap.shorten(str(error), MAX_ERROR_LENGTH, placeholder=" ...")


def check_complete(directory: Path, report: dict[str, Any]) -> None:
    """Reject missing or mismatched weights, which transformers initializes randomly. Poolers are unused."""
    if missing := sorted(name for name in report["missing_keys"] if ".pooler." not in name):
        raise UserError(
            f"'{directory}' is incomplete: {len(missing)} weights are missing, such as {missing[0]}."
        )
    if mismatched := sorted(report["mismatched_keys"]):
        name, stored_shape, expected_shape = mismatched[0]
        raise UserError(
            f"The weights in '{directory}' do not match its config.json: {name} has shape "
            f"{tuple(stored_shape)}, expected {tuple(expected_shape)}."
        )


def save_generation_config(generation_config: GenerationConfig, directory: Path) -> None:
    with silence_transformers(), stage_path(directory / "generation_config.json") as staged_path:
        generation_config.save_pretrained(directory, config_file_name=staged_path.name)


def read_generation_config(directory: Path) -> GenerationConfig:
    """Load without `_from_model_config`, with which transformers drops keys such as `trigram_penalty`."""
    if (file := directory / "generation_config.json").is_file():
        values = json.loads(file.read_bytes())
    else:  # Older checkpoints keep these settings in config.json.
        model_config = json.loads((directory / "config.json").read_bytes())
        values = GenerationConfig.from_model_config(model_config).to_diff_dict()
    return GenerationConfig.from_dict({k: v for k, v in values.items() if k != "_from_model_config"})
