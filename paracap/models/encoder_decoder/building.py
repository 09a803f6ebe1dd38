"""Building and validating the encoder-decoder model that a recipe describes."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    set_seed,
)

from paracap.common.errors import UserError, format_suggestion
from paracap.config.model import NEW, ArchitectureSettings
from paracap.models.encoder_decoder.backend import EncoderDecoderBackend
from paracap.models.encoder_decoder.encoders import (
    get_encoder_class,
    get_position_parameters,
    is_detector,
    run_encoder,
)
from paracap.models.encoder_decoder.model import CaptionConfig, CaptionModel, pool_features
from paracap.models.encoder_decoder.preprocessor import Preprocessor
from paracap.models.encoder_decoder.recurrent import RecurrentConfig
from paracap.models.storage.reading import read_config, read_tokenizer, translate_load_errors
from paracap.models.storage.snapshots import locate_model
from paracap.models.vocabulary import Vocabulary


@dataclass(frozen=True)
class BuildResult:
    backend: EncoderDecoderBackend
    new_weights: frozenset[str]
    """The names of the parameters that no checkpoint supplied."""


def build_encoder_decoder(settings: ArchitectureSettings, texts: Iterable[str], seed: int) -> BuildResult:
    """Build the model. `texts` is read only to train the tokenizer of a new decoder."""
    encoder_name, decoder_name = str(settings.encoder), str(settings.decoder)
    config = build_caption_config(settings)
    vocabulary = _build_vocabulary(decoder_name, config.decoder, texts, settings.vocab_size)
    config.decoder_start_token_id = vocabulary.decoder_start_token_id
    with translate_load_errors(encoder_name):
        directory = None if encoder_name.startswith(NEW) else locate_model(encoder_name, weights=False)
        preprocessor = Preprocessor.from_encoder(directory, config.encoder, settings.image_size)

    set_seed(seed)
    encoder, new_encoder_names = _load_component(
        encoder_name, get_encoder_class(config.encoder), config.encoder
    )
    decoder, new_decoder_names = _load_component(decoder_name, AutoModelForCausalLM, config.decoder)
    if decoder_name.startswith(NEW) and not isinstance(config.decoder, RecurrentConfig):
        _initialize_embeddings(decoder, settings.embedding_std)
    if config.summary:  # Match the scale of the token embeddings, to which the summary is added.
        config.summary_scale = round(2 * decoder.get_input_embeddings().weight.std().item(), 3)
    _measure_features(config, encoder, preprocessor, encoder_name)
    model = CaptionModel(config, encoder, decoder)
    if not settings.encoder_positions:
        _remove_positions(model, encoder_name)

    generation_config = GenerationConfig(
        decoder_start_token_id=vocabulary.decoder_start_token_id,
        eos_token_id=vocabulary.eos_token_id,
        pad_token_id=vocabulary.pad_token_id,
    )
    new = {f"encoder.{name}" for name in new_encoder_names} | {
        f"decoder.{name}" for name in new_decoder_names
    }
    new |= {name for name, _ in model.bridge.named_parameters("bridge")}
    return BuildResult(
        EncoderDecoderBackend(model, preprocessor, vocabulary, generation_config), frozenset(new)
    )


def build_caption_config(settings: ArchitectureSettings) -> CaptionConfig:
    """Return the config without downloading weights. Raises `UserError` for an invalid combination."""
    encoder = _load_config(str(settings.encoder), settings.encoder_config, sub_config="vision_config")
    decoder = _load_config(str(settings.decoder), settings.decoder_config)
    if type(encoder) not in MODEL_MAPPING or "pixel_values" not in _list_forward_parameters(
        MODEL_MAPPING, encoder
    ):
        raise UserError(f"'{settings.encoder}' cannot be an encoder: it is not a vision model.")
    if settings.pool and is_detector(encoder):
        raise UserError("'pool' needs a grid, and a detector gives regions. Use 'regions' instead.")
    if isinstance(decoder, RecurrentConfig):
        if settings.bridge == "prefix" or settings.summary:
            raise UserError(f"'{settings.decoder}' has its own image input. Remove 'bridge' and 'summary'.")
    else:
        _make_causal(decoder, settings)
    return CaptionConfig(
        encoder=encoder,
        decoder=decoder,
        prefix=settings.bridge == "prefix",
        summary=settings.summary,
        pool=settings.pool,
        regions=settings.regions,
    )


def _list_forward_parameters(mapping: Any, config: PreTrainedConfig) -> Collection[str]:
    return signature(mapping[type(config)].forward).parameters


def _load_config(name: str, changes: Mapping[str, Any], sub_config: str = "") -> Any:
    if name.startswith(NEW):
        types = {model_type.removeprefix("paracap-"): model_type for model_type in CONFIG_MAPPING.keys()}  # noqa: SIM118
        if (model_type := name.removeprefix(NEW)) not in types:
            raise UserError(f"'{name}' is not a type of model.{format_suggestion(model_type, types)}")
        config = AutoConfig.for_model(types[model_type])
    else:
        with translate_load_errors(name):
            config = read_config(locate_model(name, weights=False))
    config = getattr(config, sub_config, config)
    for key in changes:
        if not hasattr(config, key):
            raise UserError(
                f"The config of '{name}' has no '{key}'.{format_suggestion(key, config.to_dict())}"
            )
    # Construct a new config, so that its derived attributes reflect `changes`.
    values = {} if name.startswith(NEW) else config.to_dict()
    try:
        return type(config)(**values | dict(changes)) if changes else config
    except (StrictDataclassError, ValueError) as error:
        raise UserError(f"In the config of '{name}': {' '.join(str(error).split())}") from None


def _make_causal(config: Any, settings: ArchitectureSettings) -> None:
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(
            f"'{settings.decoder}' cannot be a decoder: {config.model_type} has no causal LM class in "
            "transformers. BERT, RoBERTa and GPT-2 have one."
        )
    if str(settings.decoder).startswith(NEW):
        config.tie_word_embeddings = settings.decoder_config.get("tie_word_embeddings", False)
    if hasattr(config, "is_decoder"):
        config.is_decoder = True
    if settings.bridge == "cross-attention":
        if "encoder_hidden_states" not in _list_forward_parameters(MODEL_FOR_CAUSAL_LM_MAPPING, config):
            raise UserError(
                f"'{settings.decoder}' has no cross-attention, so it would never see the image. "
                "Set 'bridge: prefix'."
            )
        config.add_cross_attention = True
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # The same function, as one operation.


def _build_vocabulary(name: str, config: Any, texts: Iterable[str], size: int) -> Vocabulary:
    if not name.startswith(NEW):
        with translate_load_errors(name):
            return Vocabulary.from_tokenizer(read_tokenizer(locate_model(name, weights=False)))
    vocabulary = Vocabulary.train_bpe(texts, size)
    config.vocab_size = len(vocabulary.tokenizer)
    config.bos_token_id, config.eos_token_id = vocabulary.decoder_start_token_id, vocabulary.eos_token_id
    if hasattr(config, "sentence_end_ids"):
        pieces = enumerate(vocabulary.pieces)
        config.sentence_end_ids = [token for token, piece in pieces if re.search(r"""[.!?]["')]*$""", piece)]
    return vocabulary


def _load_component(name: str, auto_class: Any, config: PreTrainedConfig) -> tuple[Any, set[str]]:
    """Return the encoder or decoder in fp32, and the names of its newly initialized parameters."""
    directory = None if name.startswith(NEW) else locate_model(name)
    with translate_load_errors(name):
        if directory is None:
            model = auto_class.from_config(config, dtype=torch.float32)
            return model, set(dict(model.named_parameters()))
        model, loading_info = auto_class.from_pretrained(
            directory,
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
        )
    if loading_info["mismatched_keys"]:
        key = min(loading_info["mismatched_keys"])[0]
        raise UserError(f"The weights of '{name}' do not fit its changed config: '{key}' has another shape.")
    if set(dict(model.named_parameters())) <= set(loading_info["missing_keys"]):
        raise UserError(f"'{name}' holds no weights for a {type(model).__name__}.")
    return model, set(loading_info["missing_keys"])


def _initialize_embeddings(decoder: Any, std: float) -> None:
    """With transformers' default `std` of 0.02, the first layer's output dominates the token embeddings."""
    if not decoder.config.tie_word_embeddings:  # As an output layer, they would be too large.
        for module in decoder.modules():
            if isinstance(module, torch.nn.Embedding):
                module.weight.detach().normal_(std=std)


@torch.no_grad()
def _measure_features(config: CaptionConfig, encoder: Any, preprocessor: Preprocessor, name: str) -> None:
    try:
        features = pool_features(
            *run_encoder(encoder.eval(), preprocessor.dummy_pixel_values[None], regions=config.regions),
            config,
        )
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"'{name}' cannot read images of {preprocessor.image_size} pixels a side: {error}"
        ) from None
    _, config.feature_count, config.feature_width = features.shape
    is_custom = config.prefix or config.summary or config.pool or is_detector(config.encoder)
    is_same_width = getattr(config.encoder, "hidden_size", None) == config.feature_width
    config.stock = is_same_width and not is_custom and not isinstance(config.decoder, RecurrentConfig)


def _remove_positions(model: CaptionModel, name: str) -> None:
    if not (positions := get_position_parameters(model.encoder)):
        raise UserError(f"'{name}' has no position embeddings for 'encoder_positions: false' to remove.")
    model.config.encoder.positions_removed = True
    for weight in positions:
        weight.detach().zero_()
