"""Loading built-in or user-defined `datasets` builders, and reading their rows."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest
lazy import datasets

from paracap.common.errors import UserError
from paracap.common.locations import get_bundled_path, get_cache_directory
from paracap.config.data import SourceSettings
from paracap.data.sources.cells import cache_image, get_embedded_image
from paracap.data.sources.columns import Row, find_chat_columns, find_columns
from paracap.data.sources.index import Entry
from paracap.data.sources.source_directory import SourceDirectory
from paracap.data.sources.splits import parse_split


def list_bundled_scripts() -> dict[str, Path]:
    """Return the script of each built-in dataset, by name."""
    return {
        path.stem.replace("_", "-"): path
        for path in sorted(get_bundled_path("data_scripts").glob("[!_.]*.py"))
    }


@cache
def read_file_patterns(script: Path) -> tuple[str, ...]:
    """Read a builder's `FILES` without running its script, because importing `datasets` takes a second."""
    for node in ast.walk(ast.parse(script.read_bytes())):
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "FILES":
            return ast.literal_eval(node.value)
    return ("*",)


def detect_datasets(directory: SourceDirectory) -> dict[str, list[Path]]:
    """Return the built-in datasets that `directory` has a copy of, each with its annotation files."""
    return {
        name: files
        for name, script in list_bundled_scripts().items()
        if directory.find_files(*read_file_patterns(script))
        and (files := load_builder_class(script).annotations(directory))
    }


@cache
def load_builder_class(script: Path) -> Any:
    """Run `script`, and return the one builder that it defines."""
    name = f"paracap_script_{xxh3_64_hexdigest(bytes(script))}"
    spec = importlib.util.spec_from_file_location(name, script)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # `datasets` looks it up there.
    spec.loader.exec_module(module)
    own = [value for value in vars(module).values() if isinstance(value, type) and value.__module__ == name]
    builders = [cls for cls in own if issubclass(cls, datasets.DatasetBuilder) and not cls.__subclasses__()]
    if len(builders) != 1:
        raise UserError(
            f"{script} must define one datasets.GeneratorBasedBuilder; it defines {len(builders)}."
        )
    return builders[0]


def make_builder(script: Path, **options: Any) -> Any:
    return load_builder_class(script)(
        cache_dir=str(get_cache_directory("builders")), base_path=str(script.parent), **options
    )


def iter_bundled_entries(builder: Any) -> Iterator[Entry]:
    builder.info.features = None  # Encoding every row against them would take longer than reading it.
    for split, rows in builder.as_streaming_dataset().items():
        yield from (Entry(row["id"], row["texts"], str(split), row["id"], row["image"]) for row in rows)


def iter_user_builder_entries(builder: Any, settings: SourceSettings) -> Iterator[Entry]:
    for split, rows in builder.as_streaming_dataset().items():
        for row in rows.decode(False) if rows.features else rows:
            entry = _create_entry(row, settings)
            entry.split = entry.split or parse_split(split)
            yield entry


def _create_entry(row: Row, settings: SourceSettings) -> Entry:
    columns = find_columns(tuple(row), settings, find_chat_columns(row))
    data, _ = get_embedded_image(row[columns.image])
    if data:
        row = {**row, columns.image: str(cache_image(data))}
    entry = columns.create_entry(row)
    entry.id = str(row.get("image_id", row.get("id", "")))
    return entry
