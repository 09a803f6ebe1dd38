"""Writing PEFT adapters and editing a checkpoint's JSON files."""

import json

import peft
import torch
import transformers as hf

TARGETS = ["q_proj", "v_proj"]


def write_adapter(directory, base, config=None, *, vocabulary_size=None):
    """Save an adapter with random weights, and return the unmerged PEFT model."""
    model = hf.AutoModelForImageTextToText.from_pretrained(base)
    if vocabulary_size:
        model.resize_token_embeddings(vocabulary_size, mean_resizing=False)
    torch.manual_seed(1)
    model = peft.get_peft_model(model, config or peft.LoraConfig(r=2, target_modules=TARGETS))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(0.1 * torch.randn_like(weight))
    model.save_pretrained(directory, save_embedding_layers=bool(vocabulary_size))
    return model.eval()


def update_json(path, **changes):
    """Set keys in a JSON object. A value of None removes its key."""
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
