"""Small data, and small checkpoints of the real architectures, for tests that train."""

import json
import re

import torch
import transformers as hf
import yaml
from PIL import Image, ImageDraw
from pyarrow import Table, parquet
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

TEXTS = {
    "red": "a red box sits here. it is small.",
    "green": "the grass is green.",
    "blue": "some blue water lies under a bridge.",
    "yellow": "two yellow birds sing. they fly.",
}
SIDE = 32
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
RECIPE = {
    "encoder": "new:vit",
    "encoder_config": {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    | {"num_attention_heads": 2, "image_size": SIDE, "patch_size": 8},
    "decoder": "new:gpt2",
    "decoder_config": {"n_layer": 1, "n_embd": 32, "n_head": 2, "n_positions": 128, **NO_DROPOUT},
    "precision": "fp32",
    "global_batch_size": 4,
    "num_train_epochs": 2,
    "learning_rate": 5e-3,
    "max_target_length": 40,
    "logging_steps": 1,
}


def create_image(color, number=0):
    """Return an image of one color, with a dot whose position depends on `number`."""
    image = Image.new("RGB", (48, 40), color)
    x, y = 4 + 6 * (number % 6), 4 + 6 * (number // 6 % 5)
    ImageDraw.Draw(image).ellipse((x, y, x + 9, y + 9), fill="white")
    return image


def write_data(directory, train=12, validation=4, test=5, texts=1):
    """Write single-color images, each with its color's text, and return their JSON Lines file."""
    directory.mkdir(parents=True, exist_ok=True)
    rows = []
    for split in ["train"] * train + ["validation"] * validation + ["test"] * test:
        number = len(rows)
        color = list(TEXTS)[number % len(TEXTS)]
        create_image(color, number).save(directory / f"{number:03}.png")
        extra = [f"picture {number} is {'very ' * k}{color}." for k in range(texts - 1)]
        rows.append({"image": f"{number:03}.png", "text": [TEXTS[color], *extra], "split": split})
    (directory / "pictures.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return directory / "pictures.jsonl"


def write_recipe(directory, **keys):
    """A recipe that trains in a second, into `folder / "run"`. Its data is made unless it is given."""
    keys.setdefault("output_dir", str(directory / "run"))
    keys["data"] = str(keys.get("data") or write_data(directory / "data"))
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "tiny.yaml").write_text(yaml.safe_dump(RECIPE | keys))
    return directory / "tiny.yaml"


def get_start_from_keys(model):
    """Keys that replace the recipe's new encoder and decoder with a saved model."""
    cleared = {"encoder": None, "decoder": None, "encoder_config": {}, "decoder_config": {}}
    return cleared | {"start_from": str(model)}


SMALL = {
    **dict.fromkeys(
        ["hidden_size", "intermediate_size", "d_model", "encoder_ffn_dim", "decoder_ffn_dim"], 32
    ),
    **dict.fromkeys(["num_hidden_layers", "encoder_layers", "decoder_layers"], 1),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **{"n_embd": 32, "n_layer": 1, "n_head": 2, "embedding_size": 16, "attention_size": 16},
    **{"image_size": SIDE, "patch_size": 8, "num_queries": 6},
}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
SPECIAL = {
    "swin": {"embed_dim": 12, "depths": [1, 1], "num_heads": [2, 2], "window_size": 4, "patch_size": 4},
    "convnext": {**STAGES, "num_stages": 2, "patch_size": 4},
    "resnet": STAGES,
    **{
        f"paracap-{model_class}lstm": {"hidden_size": 64, "embedding_size": 32}
        for model_class in ("", "attention-", "hierarchical-")
    },
    "detr": {"backbone_config": {"model_type": "resnet", "embedding_size": 8, **STAGES}},
    "vit": {"hidden_size": 24},  # Another width than the decoders', so that the bridge projects.
}


def get_small_config(model_type):
    """Config keys that shrink an architecture and switch off its dropout."""
    defaults = hf.CONFIG_MAPPING[model_type].default_config_fields()
    if "vision_config" in defaults:
        sub_configs = {
            "vision_config": f"{model_type}_vision_model",
            "text_config": f"{model_type}_text_model",
        }
        return {key: get_small_config(model_class) for key, model_class in sub_configs.items()}
    dropouts = {key: 0.0 for key, value in defaults.items() if "drop" in key and isinstance(value, float)}
    return {key: SMALL[key] for key in SMALL if key in defaults} | dropouts | SPECIAL.get(model_type, {})


def infer_model_type(name):
    """Return the model type in a checkpoint's name, or else the one in its config on the Hub."""
    repo = name.partition("@")[0]
    words = re.split(r"[-_.]", repo.split("/")[-1].lower())
    aliases = {"distilgpt2": "gpt2", "smollm2": "llama", "siglip2": "siglip"}  # But for its NaFlex models.
    model_types = [aliases.get(word, word) for word in words if aliases.get(word, word) in hf.CONFIG_MAPPING]
    return model_types[0] if model_types else hf.AutoConfig.from_pretrained(repo).model_type


def write_encoder(directory, model_type):
    """Saved as such checkpoints are published: with a classifier, a detector's heads or a text tower."""
    config = hf.AutoConfig.for_model(model_type, **get_small_config(model_type))
    config.architectures = []
    model_class = hf.AutoModelForImageClassification
    if hasattr(config, "vision_config"):
        model_class = hf.AutoModel
    elif hasattr(config, "num_queries"):
        model_class = hf.AutoModelForObjectDetection
    torch.manual_seed(0)
    model_class.from_config(config).save_pretrained(directory)
    hf.ViTImageProcessorPil(size={"height": SIDE, "width": SIDE}).save_pretrained(directory)
    return str(directory)


def write_decoder(directory, model_type, dtype=torch.float32):
    tokenizer = (
        create_wordpiece_tokenizer()
        if model_type in ("bert", "distilbert")
        else _create_byte_level_tokenizer(model_type)
    )
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    config = hf.AutoConfig.for_model(
        model_type, vocab_size=len(tokenizer), **ids, **get_small_config(model_type)
    )
    model_class = hf.AutoModelForMaskedLM if "bert" in model_type else hf.AutoModelForCausalLM
    torch.manual_seed(0)
    model_class.from_config(config).to(dtype).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def _create_byte_level_tokenizer(model_type):
    specials = ["<s>", "<pad>", "</s>"] if model_type in ("roberta", "trocr") else ["<|endoftext|>"]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=specials, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(TEXTS.values(), trainer)
    pad = {"pad_token": "<pad>"} if "<pad>" in specials else {}
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=specials[0], eos_token=specials[-1], **pad
    )


def create_wordpiece_tokenizer():
    letters = [chr(code) for code in range(33, 127)]
    words = sorted({word for text in TEXTS.values() for word in re.findall(r"\w\w+", text)})
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters), *words]
    return hf.BertTokenizer(vocab={name: token for token, name in enumerate(names)})


def read_losses(run):
    """The training loss at each step of a finished run."""
    return [entry["loss"] for entry in json.loads((run / "history.json").read_text()) if "loss" in entry]


def write_shards(directory, table):
    """The data of `write_data` as Parquet shards, which stream."""
    rows = [json.loads(line) for line in table.read_text().splitlines()]
    directory.mkdir()
    for split in ("train", "validation", "test"):
        images = [
            {
                "image": {"bytes": (table.parent / row["image"]).read_bytes(), "path": row["image"]},
                "text": row["text"],
            }
            for row in rows
            if row["split"] == split
        ]
        for shard in range(2):
            parquet.write_table(
                Table.from_pylist(images[shard::2]), directory / f"{split}-0000{shard}-of-00002.parquet"
            )
    return directory


def encode_pixels(backend, pixels):
    """Return an encoder-decoder model's features for a batch of pixel values."""
    return backend.encode([{"pixel_values": image} for image in pixels])


def project_images(backend, pixels):
    """Return the image embeddings that an encoder-decoder model's decoder receives."""
    features = encode_pixels(backend, pixels)
    return backend.model.project_features(
        *(torch.stack([one[name] for one in features]) for name in ("parts", "whole"))
    )


def compute_hidden_states(backend, pixels):
    return torch.stack([one["parts"] for one in encode_pixels(backend, pixels)])
