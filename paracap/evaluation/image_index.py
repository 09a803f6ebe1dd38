"""Looking up an image by its id, path or file name."""

import re
from collections import defaultdict

from paracap.common.errors import UserError
from paracap.data.image_files import is_image_name, normalize_file_name
from paracap.data.sources.index import Entry


class ImageIndex:
    """The texts of each image, by its name. A lookup may use the id, a path suffix or the stem instead."""

    def __init__(self, entries: list[Entry], source: str) -> None:
        self._source = source
        self.texts: dict[str, list[str]] = defaultdict(list)
        self.ids: dict[str, str] = {}
        self.entries: dict[str, Entry] = {}
        self._by_id: dict[str, set[str]] = defaultdict(set)
        self._by_full_name: dict[str, set[str]] = defaultdict(set)
        self._by_suffix: dict[str, set[str]] = defaultdict(set)
        for entry in entries:
            self.texts[entry.name] += entry.texts
            first = self.entries.setdefault(entry.name, entry)
            if first is not entry and entry.objects is not None:
                first.objects = (*(first.objects or ()), *entry.objects)
            self.ids[entry.name] = entry.id or entry.name
            if entry.id or entry.row_id:
                self._by_id[entry.id or entry.row_id].add(entry.name)
        for name, id_ in self.ids.items():
            for full_name in (name, id_):
                self._by_full_name[normalize_file_name(full_name)].add(name)
            for variant in _get_name_variants(name):
                self._by_suffix[variant].add(name)

    def contains(self, prediction: Entry) -> bool:
        return bool(self._find_names(prediction))

    def _find_names(self, prediction: Entry) -> list[str]:
        return sorted(
            self._find_candidates(prediction.name)
            or self._find_candidates(prediction.id or prediction.row_id)
        )

    def resolve_name(self, prediction: Entry) -> str:
        names = self._find_names(prediction)
        if not names:
            raise UserError(
                f"The predicted image '{prediction.name}' is not in {self._source}, whose ids look like "
                f"'{next(iter(self.ids.values()))}'. Use the file for the split that was captioned."
            )
        if len(names) > 1:
            raise UserError(
                f"The prediction for '{prediction.name}' fits both '{names[0]}' and '{names[1]}' in "
                f"{self._source}. Name its image exactly as the references do."
            )
        return names[0]

    def _find_candidates(self, name: str) -> set[str]:
        """Return the images named exactly `name`, or else those where one name is a suffix of the other."""
        if name in self.texts:
            return {name}
        # An `id` column may be only a row number, so a file with that name is also a candidate.
        if name in self._by_id:
            own_ids = {found for found in self._by_id[name] if self.ids[found] == name}
            return own_ids or self._by_id[name] | self._by_suffix.get(name, set())
        shorter = {
            found for variant in _get_name_variants(name) for found in self._by_full_name.get(variant, ())
        }
        return shorter or self._by_suffix.get(re.sub(r"^(\.\./)+", "", normalize_file_name(name)), set())


def _get_name_variants(path: str) -> set[str]:
    """Return every suffix of `path`, with and without its extension, and the number in a COCO file name."""
    parts = normalize_file_name(path).split("/")
    suffixes = {"/".join(parts[start:]) for start in range(len(parts))}
    stems = {suffix.rpartition(".")[0] if is_image_name(suffix) else suffix for suffix in suffixes}
    numbers = {
        str(int(match[1])) for stem in stems if (match := re.fullmatch(r"(?:coco_\w+_)?(\d{12})", stem))
    }
    return suffixes | stems | numbers
