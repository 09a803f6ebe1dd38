"""Object labels of images, from COCO's instance annotations or a mapping of ids to names."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paracap.common.errors import UserError
from paracap.common.text_files import read_text
from paracap.data.records import Record
from paracap.data.sources.cells import parse_object_names
from paracap.data.sources.index import Entry
from paracap.evaluation.image_index import ImageIndex


class ObjectLists:
    def __init__(self, objects: str | None, instance_files: Sequence[Path]):
        """The file `objects` replaces the data's own labels: its column, or its `instance_files`."""
        self.is_explicit = bool(objects)
        self.files = [Path(objects).expanduser()] if objects else instance_files
        self._indexes = {file: _read_index(file) for file in self.files if objects}

    def find_labels(self, name: str, id_: str, column: tuple[str, ...] | None) -> Sequence[str] | None:
        """Return an image's labels, or None if it has none. `column` has the labels from the data itself."""
        if column is not None and not self.is_explicit:
            return column
        for file in self.files:
            if file not in self._indexes:
                self._indexes[file] = _read_index(file)
            index, entry = self._indexes[file], Entry(name, [], id=id_)
            if index.contains(entry):
                return index.texts[index.resolve_name(entry)]
        return None

    def get_labels(self, record: Record) -> Sequence[str] | None:
        return self.find_labels(
            record.image if isinstance(record.image, str) else record.id, record.id, record.objects
        )


def _read_index(file: Path) -> ImageIndex:
    if not file.is_file():
        raise UserError(f"There is no file '{file}', for --objects.")
    try:
        stored = json.loads(read_text(file))
        is_coco = {"annotations", "categories"} <= stored.keys()
        entries = _parse_instances(stored) if is_coco else _parse_mapping(stored)
    except ValueError, AttributeError, KeyError, TypeError:
        entries = []
    if not entries:
        raise UserError(
            f"{file} lists no objects. Give COCO's instance annotations, or JSON such as "
            '{"42": ["dog", "bench"]}.'
        )
    return ImageIndex(entries, str(file))


def _parse_instances(stored: dict[str, Any]) -> list[Entry]:
    names, found = {one["id"]: one["name"] for one in stored["categories"]}, defaultdict(set)
    for instance in stored["annotations"]:
        found[instance["image_id"]].add(names[instance["category_id"]])
    files = dict.fromkeys(found) | {image["id"]: image.get("file_name") for image in stored.get("images", ())}
    return [Entry(file or str(id_), sorted(found[id_]), id=str(id_)) for id_, file in files.items()]


def _parse_mapping(stored: dict[str, Any]) -> list[Entry]:
    lists = {id_: parse_object_names(cell) for id_, cell in stored.items()}
    return [] if None in lists.values() else [Entry(id_, list(names or ())) for id_, names in lists.items()]
