"""Saving and loading an encoder-decoder model, as a VisionEncoderDecoderModel where that is equivalent."""

import re
from copy import deepcopy
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import VisionEncoderDecoderConfig, VisionEncoderDecoderModel

from paracap.common.errors import UserError
from paracap.models.encoder_decoder.model import FORMAT_VERSION, CaptionConfig, CaptionModel
from paracap.models.lora import (
    get_adapter_weights,
    get_plain_weights,
    load_trained_weights,
    restore_weights,
    save_adapter,
)
from paracap.models.storage.model_files import ModelFiles
from paracap.models.storage.reading import read_config, translate_load_errors
from paracap.models.storage.weights import load_pretrained
from paracap.models.vocabulary import Vocabulary


def save_model(model: CaptionModel, vocabulary: Vocabulary, directory: Path, *, merge: bool = True) -> None:
    """Write the weights and config. Without `merge`, any LoRA weights are a PEFT adapter beside them."""
    config = deepcopy(model.config)
    for component in (config.encoder, config.decoder):
        component.name_or_path = ""  # It would put a path on this machine into config.json.
    with torch.device("meta"):
        plain = _create_stock_model(config, vocabulary) if config.stock else CaptionModel(config)
    plain.load_state_dict(_to_stored_names(get_plain_weights(model, merge=merge), config), assign=True)
    plain.tie_weights()
    plain.save_pretrained(directory)
    if not merge and (adapter := get_adapter_weights(model)):
        save_adapter(model, _to_stored_names(adapter, config), directory)


def restore_checkpoint(model: CaptionModel, checkpoint: Path) -> None:
    with translate_load_errors(checkpoint):
        saved = load_model(ModelFiles(str(checkpoint), checkpoint), read_config(checkpoint)).state_dict()
    for name, weight in load_trained_weights(checkpoint).items():
        saved[re.sub(r"^enc_to_dec_proj\.", "bridge.", name)] = weight
    restore_weights(model, saved)


def _to_stored_names(weights: dict[str, Tensor], config: CaptionConfig) -> dict[str, Tensor]:
    bridge_name = "enc_to_dec_proj." if config.stock else "bridge."
    return {re.sub(r"^bridge\.", bridge_name, name): weight for name, weight in weights.items()}


def load_model(
    files: ModelFiles, config: CaptionConfig | VisionEncoderDecoderConfig, dtype: torch.dtype = torch.float32
) -> CaptionModel:
    """Load through `from_pretrained`, which alone reverts the renaming of weights in `save_pretrained`."""
    if getattr(config, "format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise UserError(f"'{files.base_directory}' was saved by a later paracap. Upgrade to open it.")
    model_class = CaptionModel if isinstance(config, CaptionConfig) else VisionEncoderDecoderModel
    if dtype != torch.float32 and (file := files.base_directory / "model.safetensors").is_file():
        # Read and cast a weight at a time. A mapped file would be held whole, beside its cast copy.
        with safe_open(file, "pt", backend="pread") as stored:
            slices = {name: stored.get_slice(name) for name in stored.keys()}  # noqa: SIM118
            model = load_pretrained(model_class, files, config, dtype, slices)
    else:
        model = load_pretrained(model_class, files, config, dtype)
    return model if isinstance(model, CaptionModel) else _from_stock(model)


def _create_stock_model(config: CaptionConfig, vocabulary: Vocabulary) -> VisionEncoderDecoderModel:
    stock = VisionEncoderDecoderConfig(encoder=config.encoder, decoder=config.decoder)
    stock.decoder_start_token_id = vocabulary.decoder_start_token_id
    stock.eos_token_id, stock.pad_token_id = vocabulary.eos_token_id, vocabulary.pad_token_id
    return VisionEncoderDecoderModel(stock)


def _from_stock(stock: VisionEncoderDecoderModel) -> CaptionModel:
    config = CaptionConfig(stock=True, feature_width=stock.encoder.config.hidden_size)
    model = CaptionModel(config, stock.encoder, stock.decoder)
    model.bridge = getattr(stock, "enc_to_dec_proj", model.bridge)
    return model.eval()
