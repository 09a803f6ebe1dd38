"""Resolving a model name to the directories of its base checkpoint and its PEFT adapters."""

import json
from dataclasses import dataclass
from pathlib import Path

from paracap.common.errors import UserError
from paracap.models.storage.snapshots import find_weight_files, has_files, locate_model, pin_revision
from paracap.runs import model_settings
from paracap.runs.model_settings import ADAPTER_CONFIG, SavedSettings


@dataclass(frozen=True)
class ModelFiles:
    base_name: str
    base_directory: Path
    """Holds config.json. The weights of a Hub model are present only after `locate_model(base_name)`."""
    adapter_directories: tuple[Path, ...] = ()
    """In the order in which the adapters are merged into the base weights."""

    def find_directory(self, *patterns: str) -> Path:
        """Return the last adapter directory with a file that matches a pattern, or else the base's."""
        for directory in reversed(self.adapter_directories):
            if has_files(directory, *patterns):
                return directory
        return self.base_directory

    def read_settings(self) -> SavedSettings:
        return SavedSettings.read(self.find_directory(model_settings.FILE))


def resolve_model_files(name: str) -> ModelFiles:
    """Follow `base_model_name_or_path` from the directory or Hub id `name` to a complete checkpoint."""
    adapters: tuple[Path, ...] = ()
    directory = locate_model(name, weights=False)
    while (directory / ADAPTER_CONFIG).is_file():
        if directory in adapters:
            raise UserError(
                f"base_model_name_or_path in {adapters[0] / ADAPTER_CONFIG} leads back to the adapter. "
                "Set it to the model that the adapter was trained on."
            )
        adapters = (locate_model(name), *adapters)
        if (directory / "config.json").is_file() and find_weight_files(directory):
            break
        name = read_base_name(directory)
        try:
            name = pin_revision(name)
        except UserError as error:
            raise UserError(
                f"Cannot find the base model of the adapter in '{directory}'. Correct "
                f"base_model_name_or_path in its {ADAPTER_CONFIG}. {error}"
            ) from None
        directory = locate_model(name, weights=False)
    return ModelFiles(name, directory, adapters)


def read_base_name(adapter_directory: Path) -> str:
    """Return a directory, relative to the working directory or the adapter's parent, or else a Hub id."""
    path = adapter_directory / ADAPTER_CONFIG
    try:
        config = json.loads(path.read_bytes())
        name, revision = config.get("base_model_name_or_path"), config.get("revision")
    except (ValueError, AttributeError) as error:
        raise UserError(f"{path} is damaged: {error}") from None
    if not (name and isinstance(name, str)):
        raise UserError(
            f"Set base_model_name_or_path in {path} to the model that the adapter was trained on."
        )
    for parent in (Path(), adapter_directory.parent):
        if (directory := parent / Path(name).expanduser()).is_dir():
            return str(directory)
    return f"{name}@{revision}" if revision else name
