"""Checkpoint directories: a model plus the training state, written and deleted atomically."""

import json
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from safetensors import SafetensorError

from paracap.common.checksums import MANIFEST, compute_checksum
from paracap.common.errors import UserError
from paracap.common.files import PARTIAL, flush, remove, stage_path, write_json
from paracap.data import leakage
from paracap.models.backend import Backend
from paracap.models.loading import load_backend
from paracap.runs.model_settings import ADAPTER_CONFIG, SavedSettings

STATE = "trainer_state.json"
VALIDATION = "predictions-validation.json"


def get_checkpoint_directory(run: Path, step: int) -> Path:
    return run / f"checkpoint-{step}"


def list_steps(run: Path) -> list[int]:
    suffixes = (path.name.removeprefix("checkpoint-") for path in run.glob("checkpoint-*"))
    return sorted(int(suffix) for suffix in suffixes if suffix.isdigit())


def find_last_checkpoint(run: Path) -> Path | None:
    return get_checkpoint_directory(run, steps[-1]) if (steps := list_steps(run)) else None


def save_checkpoint(
    target: Path, backend: Backend, seen: leakage.SeenImages, save_state: Callable[[Path], None]
) -> None:
    """Write the model, `seen` and a manifest. `save_state` writes the files that only resuming needs."""
    if not all(weight.isfinite().all() for weight in backend.model.parameters() if weight.requires_grad):
        raise FloatingPointError
    try:
        with stage_path(target) as directory:
            backend.save_checkpoint(directory)
            seen.save(directory)
            model_files = sorted(path.name for path in directory.iterdir())
            save_state(directory)
            sizes = {path.name: path.stat().st_size for path in directory.iterdir() if path.name != STATE}
            checksums = {name: compute_checksum(directory / name) for name in sizes}
            write_json(directory / MANIFEST, {"model": model_files, "sizes": sizes, "checksums": checksums})
            for path in directory.iterdir():
                flush(path)
            remove(target)  # It exists if training resumed from an earlier checkpoint.
    except (OSError, RuntimeError, SafetensorError) as error:  # Each library reports a full disk differently.
        free_bytes = shutil.disk_usage(target.parent).free
        raise UserError(
            f"Could not write {target}; the disk may be full ({free_bytes / 1e9:.1f} GB free). Earlier "
            f"checkpoints are intact: make room, then run the same command again.\n"
            f"{str(error).splitlines()[0]}"
        ) from None


def find_damaged_file(checkpoint: Path, *, model_only: bool = False) -> str | None:
    """Return the name of the first file that is missing or differs from the manifest."""
    name = MANIFEST
    try:
        manifest = json.loads((checkpoint / MANIFEST).read_bytes())
        for name in manifest["model"] if model_only else manifest["sizes"]:
            recorded = manifest.get("checksums", {}).get(name)  # Format 1 recorded only sizes.
            if (checkpoint / name).stat().st_size != manifest["sizes"][name]:
                return name
            if recorded and recorded != compute_checksum(checkpoint / name):
                return name
        if not model_only:
            name = STATE
            json.loads((checkpoint / STATE).read_bytes())["global_step"]
    except OSError, ValueError, KeyError:
        return name
    return None


def verify_checkpoint(checkpoint: Path) -> None:
    """Raise `UserError` if a file is damaged. Trainer would resume without a missing optimizer state."""
    if name := find_damaged_file(checkpoint):
        raise UserError(
            f"{checkpoint} is damaged: {name} is missing or has changed. Restore it, or move the "
            "checkpoint away to resume from an earlier one."
        )


def export_model(checkpoint: Path, target: Path, base: str | None) -> None:
    """Write the checkpoint's model, with adapters merged, into `target`. `base` is the run's `start_from`."""
    names = json.loads((checkpoint / MANIFEST).read_bytes())["model"]
    if ADAPTER_CONFIG in names or SavedSettings.read(checkpoint).base:
        load_backend(checkpoint, dtype=None, base=base).save(target)
        names = [leakage.FILE_NAME]
    for name in names:
        shutil.copyfile(checkpoint / name, target / name)


def prune_checkpoints(run: Path, kept_steps: Collection[int]) -> None:
    for step in set(list_steps(run)) - set(kept_steps):
        remove(get_checkpoint_directory(run, step).rename(run / f"{PARTIAL}{step}"))
