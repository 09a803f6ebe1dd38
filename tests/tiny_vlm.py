"""Tiny checkpoints of each vision-language family, and references that use only transformers."""

import json
import sys
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests import tiny

SIDE = 32
LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA = LAYERS | {"num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 1024}
VIT = LAYERS | {"image_size": SIDE, "patch_size": 8}
SQUARE = {"height": SIDE, "width": SIDE}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


class CheckpointSpec(NamedTuple):
    """The components of a family's checkpoint."""

    config: dict
    tokenizer: hf.PreTrainedTokenizerBase
    image_processor: object
    processor_options: dict
    eos_token_id: int | list[int]


def build_chat_template(start, user, image, end_of_turn, assistant, gap=""):
    """A chat template of the shape that all the families' own have."""
    role_prefixes = {"system": "system\n", "user": user, "assistant": assistant + gap}
    return (
        f"{start}{{% for m in messages %}}{{{{ {role_prefixes!r}[m.role] }}}}"
        f"{{% for p in m.content %}}{{{{ {image!r} if p.type == 'image' else p.text }}}}{{% endfor %}}"
        f"{{{{ {end_of_turn!r} }}}}{{% endfor %}}{{{{ {assistant!r} if add_generation_prompt else '' }}}}"
    )


def create_tokenizer(specials, special_template="$A", **names):
    specials = ["<pad>", "<s>", "</s>", *specials]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=specials, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([f" {text}" for text in tiny.TEXTS.values()], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        special_template, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=names,
    )


def build_idefics_spec(model_type):
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = create_tokenizer(
        ["<image>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>", *grid]
    )
    config = {"text_config": LLAMA | {"model_type": "llama"}, "vision_config": VIT, "scale_factor": 2}
    processor_class = (
        hf.Idefics3ImageProcessorPil if model_type == "idefics3" else hf.SmolVLMImageProcessorPil
    )
    images = processor_class(size={"longest_edge": 2 * SIDE}, max_image_size={"longest_edge": SIDE})
    chat = build_chat_template("<s>", "User:", "<image>", "<end_of_utterance>\n", "Assistant:", " ")
    config |= {"image_token_id": 3, "pad_token_id": 0}
    return CheckpointSpec(
        config, tokenizer, images, {"image_seq_len": 4, "chat_template": chat}, eos_token_id=4
    )


def build_qwen_spec(model_type):
    tokenizer = create_tokenizer(
        ["<|image_pad|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    vision = {"depth": 2, "num_heads": 2, "patch_size": 4, "hidden_size": 32} | {
        "qwen2_vl": {"embed_dim": 32},
        "qwen2_5_vl": {
            "intermediate_size": 32,
            "out_hidden_size": 32,
            "window_size": 16,
            "fullatt_block_indexes": [1],
        },
        "qwen3_vl": {"intermediate_size": 32, "out_hidden_size": 32, "num_position_embeddings": 16}
        | {"deepstack_visual_indexes": [0, 1]},
    }[model_type]
    config = {"text_config": LLAMA | {"rope_parameters": rope}, "vision_config": vision}
    config |= {"image_token_id": 3, "vision_start_token_id": 5, "vision_end_token_id": 6, "video_token_id": 7}
    images = hf.Qwen2VLImageProcessorPil(size={"shortest_edge": 64, "longest_edge": 1600}, patch_size=4)
    chat = build_chat_template(
        "", "user\n", "<|vision_start|><|image_pad|><|vision_end|>", "<|im_end|>\n", "assistant\n"
    )
    return CheckpointSpec(config, tokenizer, images, {"chat_template": chat}, eos_token_id=[2, 4])


def build_gemma_spec(_):
    names = {
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    }
    tokenizer = create_tokenizer([*names.values(), "<end_of_turn>"], "<s> $A", **names)
    text = LLAMA | {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
    config = {"text_config": text, "vision_config": VIT, "mm_tokens_per_image": 4}
    config |= {"image_token_index": 3, "boi_token_index": 4, "eoi_token_index": 5}
    chat = build_chat_template("<s>", "user\n", "<start_of_image>", "<end_of_turn>\n", "model\n")
    images = hf.Gemma3ImageProcessorPil(size=SQUARE)
    return CheckpointSpec(
        config, tokenizer, images, {"image_seq_length": 4, "chat_template": chat}, eos_token_id=[2, 6]
    )


def build_llava_spec(_):
    config = {"text_config": LLAMA | {"model_type": "llama"}, "image_token_index": 3}
    config |= {"vision_config": VIT | {"model_type": "clip_vision_model"}}
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    options["chat_template"] = build_chat_template("", "USER: ", "<image>\n", " ", "ASSISTANT:", " ")
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": SIDE}, crop_size=SQUARE)
    return CheckpointSpec(config, create_tokenizer(["<image>"], "<s> $A"), images, options, eos_token_id=2)


def build_pixtral_spec(_):
    vision = VIT | {"model_type": "pixtral", "head_dim": 16}
    config = {
        "text_config": LLAMA | {"model_type": "mistral"},
        "vision_config": vision,
        "image_token_index": 3,
    }
    config |= {"vision_feature_select_strategy": "full", "vision_feature_layer": -1}
    options = {
        "patch_size": 8,
        "chat_template": build_chat_template("<s>", "[INST]", "[IMG]", "</s>", "[/INST]"),
    }
    images = hf.PixtralImageProcessorPil(size={"longest_edge": SIDE}, patch_size={"height": 8, "width": 8})
    return CheckpointSpec(
        config, create_tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]"]), images, options, eos_token_id=2
    )


def build_blip_spec(_):
    text = LAYERS | NO_DROPOUT | {"encoder_hidden_size": 32, "bos_token_id": 4, "sep_token_id": 3}
    config = {"text_config": text, "vision_config": VIT | {"initializer_range": 0.02}}
    return CheckpointSpec(
        config, tiny.create_wordpiece_tokenizer(), hf.BlipImageProcessorPil(size=SQUARE), {}, eos_token_id=3
    )


def build_git_spec(_):
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": SIDE}, crop_size=SQUARE)
    # GIT's forward takes no token_type_ids.
    tokenizer = hf.BertTokenizer(
        vocab=tiny.create_wordpiece_tokenizer().get_vocab(), model_input_names=["input_ids", "attention_mask"]
    )
    return CheckpointSpec(LAYERS | NO_DROPOUT | {"vision_config": VIT}, tokenizer, images, {}, eos_token_id=3)


def build_florence_spec(_):
    text = {"model_type": "bart", "d_model": 32, "dropout": 0.0, "decoder_start_token_id": 2}
    for component in ("encoder", "decoder"):
        text |= {f"{component}_layers": 1, f"{component}_attention_heads": 2, f"{component}_ffn_dim": 32}
    vision = {"depths": [1], "embed_dim": [16], "num_heads": [2], "num_groups": [2], "window_size": 2}
    vision |= {"patch_size": [7], "patch_stride": [8], "patch_padding": [3], "patch_prenorm": [False]}
    vision |= {"projection_dim": 32, "drop_path_rate": 0.0}
    config = {"text_config": text, "vision_config": vision, "image_token_id": 3}
    images = hf.CLIPImageProcessorPil(size=SQUARE, do_center_crop=False, image_seq_length=17)
    tokenizer = create_tokenizer(["<image>"], "<s> $A </s>", image_token="<image>")
    return CheckpointSpec(config, tokenizer, images, {}, eos_token_id=2)


SPEC_BUILDERS = {
    "idefics3": build_idefics_spec,
    "smolvlm": build_idefics_spec,
    "qwen2_vl": build_qwen_spec,
    "qwen2_5_vl": build_qwen_spec,
    "qwen3_vl": build_qwen_spec,
    "gemma3": build_gemma_spec,
    "llava": build_llava_spec,
    "blip": build_blip_spec,
    "git": build_git_spec,
    "florence2": build_florence_spec,
    "pixtral": build_pixtral_spec,
}
VARIANTS = tuple(SPEC_BUILDERS)
TYPES = tuple(name for name in SPEC_BUILDERS if name != "pixtral")  # Pixtral's `model_type` is "llava".


@cache
def load_pixtral_processor_class():
    """Its module imports one function from the torchvision backend. The Pillow backend has it too."""
    package = "transformers.models.pixtral"
    if not hf.utils.is_torchvision_available():
        sys.modules[f"{package}.image_processing_pixtral"] = import_module(
            f"{package}.image_processing_pil_pixtral"
        )
    return import_module(f"{package}.processing_pixtral").PixtralProcessor


def create_reference_processor(model_type):
    """Return the processor without its video processor, which needs torchvision and num2words."""
    _, tokenizer, images, options, _ = SPEC_BUILDERS[model_type](model_type)
    if model_type == "pixtral":
        return load_pixtral_processor_class()(images, tokenizer, **options)
    processor_class = hf.PROCESSOR_MAPPING[hf.CONFIG_MAPPING[model_type]]
    if "video_processor" not in processor_class.get_attributes():
        return processor_class(images, tokenizer, **options)
    with (
        mock.patch.object(processor_class, "check_argument_for_proper_class"),
        mock.patch("transformers.models.smolvlm.processing_smolvlm.num2words", True),
    ):
        return processor_class(images, tokenizer, SimpleNamespace(num_frames=1, fps=1), **options)


def write_model(directory, model_type="idefics3", dtype=torch.float32):
    """Write a checkpoint whose random weights are large enough for every input to affect the output."""
    keys, tokenizer, images, options, eos_token_id = SPEC_BUILDERS[model_type](model_type)
    ids = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    keys |= {"text_config": ids | keys["text_config"]} if "text_config" in keys else ids
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(model_type if model_type in TYPES else "llava", **keys)
    model = hf.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(std=0.15)
    model.generation_config = hf.GenerationConfig(
        eos_token_id=eos_token_id, pad_token_id=0, decoder_start_token_id=2
    )
    model.to(dtype).save_pretrained(directory)
    processor = create_reference_processor(model_type)
    if "video_processor" not in processor.get_attributes():
        processor.save_pretrained(directory)
    else:
        images.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        if "image_seq_len" in options:
            (directory / "processor_config.json").write_text(
                json.dumps({"image_seq_len": options["image_seq_len"]})
            )
        (directory / "chat_template.json").write_text(json.dumps({"chat_template": options["chat_template"]}))
    return str(directory)


def build_reference_inputs(model_type, image, prompt, answer=None):
    """Build the inputs as the family's documentation does, followed by any `answer` and its EOS token."""
    processor = create_reference_processor(model_type)
    if model_type == "florence2":
        return processor(images=image, text=prompt, return_tensors="pt")
    if model_type in ("blip", "git"):
        inputs = processor(images=image, text=f"{prompt} {answer or ''}", return_tensors="pt")
        tokens = inputs["input_ids"][:, : -1 if model_type == "git" and not answer else None]
        tokens[0, 0] = 4 if model_type == "blip" else tokens[0, 0]
        return {"pixel_values": inputs["pixel_values"], "input_ids": tokens}
    chat = [
        {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": prompt}]}
    ]
    chat += [{"role": "assistant", "content": [{"type": "text", "text": answer}]}] if answer else []
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=not answer, tokenize=True, return_dict=True, return_tensors="pt"
    )
    if answer and model_type == "llava":  # Its template ends a turn with a space, and no end token.
        inputs["input_ids"][0, -1] = 2
    elif answer and model_type != "pixtral":  # What follows the end token is a line break.
        inputs = {k: x[:, :-1] if x.shape == inputs["input_ids"].shape else x for k, x in inputs.items()}
    return inputs


def get_variant(model):
    return "pixtral" if model.config.vision_config.model_type == "pixtral" else model.config.model_type


def generate_reference_tokens(model, image, prompt, **decoding):
    model_type = get_variant(model)
    inputs = build_reference_inputs(model_type, image, prompt)
    prompt_length = {"florence2": 1, "blip": inputs["input_ids"].shape[1] - 1}.get(
        model_type, inputs["input_ids"].shape[1]
    )
    return model.generate(**inputs, **decoding)[0, prompt_length:].tolist()


def compute_reference_loss(model, image, prompt, answer):
    """The mean over the answer's tokens."""
    model_type = get_variant(model)
    if model_type == "florence2":
        labels = create_reference_processor(model_type).tokenizer(answer, return_tensors="pt")["input_ids"]
        return model(**build_reference_inputs(model_type, image, prompt), labels=labels).loss
    inputs = build_reference_inputs(model_type, image, prompt, answer)
    labels = inputs["input_ids"].clone()
    labels[
        :, : build_reference_inputs(model_type, image, prompt)["input_ids"].shape[1] - (model_type == "blip")
    ] = -100
    return model(**inputs, labels=labels).loss


def write_recipe(directory, model_type="idefics3", dtype=torch.float32, **keys):
    """`smolvlm`, on a tiny checkpoint."""
    keys.setdefault("output_dir", str(directory / "run"))
    keys["data"] = str(keys.get("data") or tiny.write_data(directory / "data"))
    keys["start_from"] = keys.get("start_from") or write_model(directory / "base", model_type, dtype)
    defaults = {"precision": "fp32", "num_train_epochs": 2, "learning_rate": 0.01, "max_target_length": 30}
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "tiny.yaml").write_text(
        json.dumps({"extends": "smolvlm", "logging_steps": 1} | defaults | keys)
    )
    return directory / "tiny.yaml"
