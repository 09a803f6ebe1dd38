"""Write the LoRA weights of a chain of runs as one PEFT adapter for the first run's base model."""

import shutil
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig

from paracap import runs
from paracap.common.files import write_json
from paracap.data import leakage
from paracap.models.lora import load_trained_weights
from paracap.runs.model_settings import IMAGE_CONFIG, SavedSettings
from paracap.runs.record import Results
from paracap.training.checkpoints import get_checkpoint_directory


def concatenate_adapters(checkpoints: Sequence[Path]) -> dict[str, Tensor]:
    """Return LoRA weights, under PEFT's names, whose product is the sum of the checkpoints' updates."""
    factors = defaultdict(list)
    for checkpoint in checkpoints:
        base = SavedSettings.read(checkpoint).base
        assert base, f"{checkpoint} is not a LoRA checkpoint."
        if not (scale := base.lora_scale):  # Only checkpoints of format 2 record it there.
            config = LoraConfig.from_pretrained(str(checkpoint))
            scale = config.lora_alpha / config.r
        for name, weight in load_trained_weights(checkpoint).items():
            factors[name].append(weight * scale if ".lora_B." in name else weight)
    return {
        f"base_model.model.{name.replace('.default.', '.')}": torch.cat(parts, int(".lora_B." in name)).half()
        for name, parts in factors.items()
    }


def export_adapter(run_directories: Sequence[Path], output_directory: Path) -> None:
    checkpoints = [
        get_checkpoint_directory(run, Results.read(run).training.best_step) for run in run_directories
    ]
    weights, model_directory = concatenate_adapters(checkpoints), run_directories[-1] / runs.MODEL
    layers = sorted({name.removeprefix("base_model.model.").partition(".lora_")[0] for name in weights})
    rank = next(len(weight) for name, weight in weights.items() if ".lora_A." in name)
    base = SavedSettings.read(checkpoints[0]).base
    assert base
    base_name, _, revision = base.name.partition("@")
    patterns = {".".join(r"\d+" if part.isdigit() else part for part in layer.split(".")) for layer in layers}
    LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules="|".join(sorted(patterns)),
        base_model_name_or_path=base_name,
        revision=revision or None,
        inference_mode=True,
    ).save_pretrained(str(output_directory))
    save_file(weights, output_directory / "adapter_model.safetensors", metadata={"format": "pt"})

    # Greedy and unpenalized, so that plain transformers writes the same text.
    trained = GenerationConfig.from_pretrained(model_directory)
    token_ids = {key: getattr(trained, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    write_json(output_directory / "generation_config.json", token_ids | {"no_repeat_ngram_size": 0})

    for name in (IMAGE_CONFIG, leakage.FILE_NAME):
        shutil.copyfile(model_directory / name, output_directory / name)
    SavedSettings(style="paragraph").write(output_directory)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("run_directories", nargs="+", type=Path, help="in the order of training")
    parser.add_argument("--output_directory", type=Path, required=True)
    args = parser.parse_args()
    export_adapter(args.run_directories, args.output_directory)


if __name__ == "__main__":
    main()
