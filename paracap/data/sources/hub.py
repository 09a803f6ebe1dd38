"""A dataset on the Hugging Face Hub. Its data files are downloaded once; its code is never run."""

import json
import logging
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
from huggingface_hub import HfApi, constants, errors, metadata_load, snapshot_download, try_to_load_from_cache
from yaml import YAMLError

from paracap.common.errors import UserError
from paracap.common.files import require_space, write_json
from paracap.common.locations import get_cache_directory
from paracap.common.retry import clamp_hub_timeouts
from paracap.data.image_files import is_hidden, is_image_name
from paracap.data.sources.archives import is_archive
from paracap.data.sources.source_directory import SourceDirectory
from paracap.data.sources.splits import ALIASES

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10
FAILURES = (httpx2.HTTPError, OSError, errors.HFValidationError)


class HubCopy(NamedTuple):
    directory: SourceDirectory
    license: str | None
    public: bool


class Listing(NamedTuple):
    revision: str
    card: dict[str, Any]
    sizes: dict[str, int]


def download_from_hub(repo: str, subset: str | None) -> HubCopy:
    clamp_hub_timeouts()
    try:
        revision, card, sizes = _fetch_listing(repo)
        splits = _select_data_files(sorted(sizes), _select_config(card.get("configs") or [], repo, subset))
        _check_space(repo, revision, {name: sizes[name] for name in splits})
        excluded = [escape(name) for name in sizes if name not in splits]
        root = Path(snapshot_download(repo, repo_type="dataset", revision=revision, ignore_patterns=excluded))
    except errors.GatedRepoError as error:
        raise UserError(f"{repo} is gated. Accept its terms on the Hub, then run `hf auth login`.") from error
    except errors.RepositoryNotFoundError as error:
        raise UserError(
            f"'{repo}' is neither a file or directory here nor a dataset on the Hub. "
            "If it is private, run `hf auth login`."
        ) from error
    except FAILURES as error:
        raise UserError(
            f"'{repo}' is not a file or directory here, and asking the Hub for it failed: {error}"
        ) from error
    directory = _create_source_directory(root, splits)
    return HubCopy(
        directory, ", ".join(_to_list(card.get("license") or [])) or None, card.get("private") is False
    )


def open_local_copy(path: Path, subset: str | None) -> SourceDirectory:
    """Return the files of `path` that its dataset card selects, or all of them if it selects no data."""
    directory = SourceDirectory.from_path(path)
    try:
        configs = (metadata_load(path / "README.md") or {}).get("configs") or []
    except (ValueError, OSError, YAMLError) as error:
        raise UserError(f"Cannot read the metadata of {path / 'README.md'}: {error}") from error
    names = [
        directory.get_relative_name(Path(file)) for file in (*directory.files, *(directory.images or ()))
    ]
    splits = _select_data_files(names, _select_config(configs, str(path), subset))
    if not configs or all(map(is_image_name, splits)):
        return directory
    return _create_source_directory(path, splits)


def _create_source_directory(root: Path, splits: dict[str, str | None]) -> SourceDirectory:
    directory = SourceDirectory.from_files(root, (str(root / name) for name in splits))
    directory.splits = {root / name: split for name, split in splits.items()}
    return directory


def _fetch_listing(repo: str) -> Listing:
    """Return the dataset's current file listing or, without a network, the cached one."""
    saved = get_cache_directory("hub") / f"{repo}.json"
    try:
        info = HfApi().dataset_info(repo, files_metadata=True, timeout=TIMEOUT_SECONDS)
    except httpx2.TransportError, errors.OfflineModeIsEnabled:
        if not saved.is_file():
            raise
        logger.warning(f"The Hub cannot be reached; using the copy of {repo} that was downloaded before.")
        return Listing(*json.loads(saved.read_bytes()))
    card = {key: info.card_data.get(key) for key in ("configs", "license")} if info.card_data else {}
    card["private"] = info.private
    listing = Listing(str(info.sha), card, {file.rfilename: file.size or 0 for file in info.siblings or ()})
    write_json(saved, listing)
    return listing


def _select_config(configs: list[dict[str, Any]], repo: str, subset: str | None) -> dict[str, Any]:
    named = {config["config_name"]: config for config in configs}
    if subset is None and len(configs) <= 1:
        return configs[0] if configs else {}
    default = next((name for name, config in named.items() if config.get("default")), "default")
    if (subset or default) not in named:
        raise UserError(f"Choose a subset of {repo}, as {repo}:NAME. It has: {', '.join(named) or 'none'}.")
    return named[subset or default]


def _select_data_files(names: list[str], config: dict[str, Any]) -> dict[str, str | None]:
    """Return the files to download, each with the split that the card gives it."""
    prefix = f"{config['data_dir'].rstrip('/')}/" if config.get("data_dir") else ""
    files: dict[str, str | None] = {}
    for group in _to_list(config.get("data_files", "*")):
        split, patterns = (group["split"], group["path"]) if isinstance(group, dict) else (None, group)
        if split and split.lower() not in ALIASES and len(_to_list(config["data_files"])) > 1:
            logger.warning(f"Skipped the split '{split}', which is not train, validation or test.")
            continue
        globs = [prefix + pattern.replace("**/", "*") for pattern in _to_list(patterns)]
        matched = (name for name in names if any(fnmatchcase(name, glob) for glob in globs))
        files |= dict.fromkeys(matched, ALIASES.get(str(split).lower()))
    # A table's images may be outside its `data_files`.
    if not any(name.endswith((".parquet", ".tar", ".arrow")) for name in files):
        files |= {name: None for name in names if is_image_name(name) or is_archive(Path(name))}
    return {name: split for name, split in files.items() if not name.endswith(".py") and not is_hidden(name)}


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _check_space(repo: str, revision: str, sizes: dict[str, int]) -> None:
    def is_cached(name: str) -> bool:
        return isinstance(try_to_load_from_cache(repo, name, revision=revision, repo_type="dataset"), str)

    if size := sum(size for name, size in sizes.items() if not is_cached(name)):
        cache = Path(constants.HF_HUB_CACHE)
        cache.mkdir(parents=True, exist_ok=True)
        require_space(size, cache, f"Downloading {repo}", "set HF_HOME to a directory on another disk")
        logger.info(f"Downloading {size / 1e6:,.1f} MB of {repo} from the Hub into {cache}")
