"""What a run depended on beyond its recipe: software, hardware, checkpoints and data."""

import hashlib
import platform
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from paracap import runs
from paracap.common import distributed
from paracap.common.checksums import compute_checksum
from paracap.common.locations import PACKAGE
from paracap.config.model import NEW
from paracap.config.recipe import Recipe
from paracap.data import leakage
from paracap.data.image_files import compute_partial_hash, get_file_size
from paracap.data.records import Stream
from paracap.models.storage.model_files import resolve_model_files
from paracap.models.storage.snapshots import locate_model
from paracap.training.continuation import MUTABLE_KEYS
from paracap.training.plan import Plan
from paracap.training.rewards import OBJECT_SCORES

LIBRARIES = ("paracap", "torch", "transformers", "tokenizers", "datasets", "accelerate", "pillow", "numpy")


def describe_environment(plan: Plan) -> dict[str, Any]:
    recipe = plan.recipe
    models = {"encoder": recipe.encoder, "decoder": recipe.decoder, "start_from": recipe.start_from}
    has_object_reward = any(weight for name, weight in recipe.rewards.items() if name in OBJECT_SCORES)
    trains_on_objects = has_object_reward and Path(recipe.objects or "").is_file()
    return {
        "format_version": runs.FORMAT_VERSION,
        "versions": {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES},
        "commit": _get_commit(),
        "hardware": describe_hardware(),
        "models": {key: _describe_model(name) for key, name in models.items() if name},
        "data_fingerprint": plan.corpus.fingerprint,
        "prompts_fingerprint": plan.corpus.prompts_fingerprint,
        "objects_fingerprint": compute_checksum(Path(str(recipe.objects))) if trains_on_objects else None,
        "also_evaluate_fingerprints": [scoring.corpus.fingerprint for scoring in plan.scorings[1:]],
        "chosen_keys": sorted(Recipe.model_fields.keys() - recipe.inherited - MUTABLE_KEYS),
        "public_data": plan.corpus.public and _has_only_public_data(recipe.start_from),
    }


def _has_only_public_data(model: str | None) -> bool:
    """A model passes its images' fingerprints on to any that starts from it."""
    if not model or not (locate_model(model) / leakage.FILE_NAME).exists():
        return True
    run = Path(model).parent
    return runs.is_run(run) and bool(runs.read_json(run / runs.ENVIRONMENT).get("public_data"))


def compute_image_digests(plan: Plan) -> np.ndarray:
    """Return four bytes for each local image, and 0 for any other. The data's fingerprint has only names."""
    splits = [plan.train, *(split for _, split in plan.held_out)]
    paths = (str(record.image) for split in splits if not isinstance(split, Stream) for record in split)
    digests = (
        compute_partial_hash(path, size)[:4] if (size := get_file_size(path)) else bytes(4) for path in paths
    )
    return np.frombuffer(b"".join(digests), "<u4")


def _describe_model(name: str) -> str:
    """Identify a model by its weights and, if it is an adapter, by those of its base too."""
    files = None if name.startswith(NEW) else resolve_model_files(name)
    if files and files.base_name != name:
        return f"{_describe_weights(name)}, on {_describe_weights(files.base_name)}"
    return _describe_weights(name)


def _describe_weights(name: str) -> str:
    """Return a Hub id with its commit as it is, and for a directory a digest of its weights."""
    if not Path(name).is_dir():
        return name
    digest = xxhash.xxh3_128()
    for path in sorted(path for path in Path(name).iterdir() if path.suffix in (".safetensors", ".bin")):
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return f"folder with weights {digest.hexdigest()}"


def _get_commit() -> str | None:
    if not (PACKAGE.parent / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "-C", str(PACKAGE), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None


def describe_hardware() -> dict[str, Any]:
    is_cuda = distributed.get_device().type == "cuda"
    cpu_name = torch.cpu.get_capabilities().get("cpu_name", "CPU")
    return {
        "device": torch.cuda.get_device_name() if is_cuda else cpu_name,
        "processes": distributed.get_world_size(),
        "threads": torch.get_num_threads(),
        "system": f"{platform.system()} {platform.machine()}",
    }
