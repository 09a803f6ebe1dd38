"""Joining annotation rows into one record per image."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple, NoReturn

from xxhash import xxh3_128

from paracap.common.errors import UserError, warn_left_out
from paracap.common.messages import History
from paracap.common.plain_text import normalize_text
from paracap.config.data import SourceSettings
from paracap.config.prompting import fill_template
from paracap.data.image_files import find_duplicate_files, get_file_size, is_image_name
from paracap.data.records import SPLITS, Record, Split
from paracap.data.sources.splits import (
    create_splitter,
    find_missing_splits,
    get_directory_split,
    hash_to_unit_interval,
)

# A line that was wrapped in the middle of a sentence, which `colour: red` under `size: big` is not.
SOFT_LINE_BREAK = re.compile(r"(?<=[^\W\d_]|,)\n(?=[a-zß-ÿ])(?![^\n]{1,30}:)")


@dataclass(slots=True)
class Entry:
    """Some of an image's texts."""

    name: str
    """The image, as the annotations name it."""
    texts: list[str]
    split: str | None = None
    id: str = ""
    """By default, the file's name without its suffix."""
    image: str = ""
    """The path or URL, once it is known."""
    other_name: str = ""
    """The image's name in another edition of the dataset."""
    url: str = ""
    """Where a public dataset's image is fetched from, if there is no local copy."""
    row_id: str = ""
    """The value of the row's `image_id`, `key` or `id` column."""
    prompts: tuple[str, ...] = ()
    """The question that each text answers, if any has one."""
    objects: tuple[str, ...] | None = None
    histories: tuple[History, ...] = ()
    """The system message and earlier turns before each prompt, if any text has them."""

    def add(self, other: Entry) -> None:
        if other.objects is not None:
            self.objects = (*(self.objects or ()), *other.objects)
        if self.prompts or other.prompts:
            self.prompts = self.get_prompts() + other.get_prompts()
        if self.histories or other.histories:
            self.histories = self.get_histories() + other.get_histories()
        self.texts += other.texts

    def get_prompts(self) -> tuple[str, ...]:
        return self.prompts or ("",) * len(self.texts)

    def get_histories(self) -> tuple[History, ...]:
        return self.histories or ((),) * len(self.texts)

    def normalize(self, line_breaks: str) -> None:
        if self.prompts or self.histories:  # A text may be dropped, or split into several.
            indices = [i for i, text in enumerate(self.texts) for _ in normalize_texts([text], line_breaks)]
            self.prompts = self.prompts and tuple(normalize_text(self.prompts[i]) for i in indices)
            self.histories = self.histories and tuple(self.histories[i] for i in indices)
        self.texts = normalize_texts(self.texts, line_breaks)


class Contents(NamedTuple):
    splits: Mapping[str, Split]
    made_splits: frozenset[str]
    fingerprint: str
    prompts_fingerprint: str


def get_stem(name: str) -> str:
    name = name.rpartition("/")[2]
    return name.rpartition(".")[0] if is_image_name(name) else name


def normalize_texts(texts: Iterable[str], line_breaks: str) -> list[str]:
    """Return the non-blank `texts`, with whitespace collapsed and in Unicode NFC."""
    normalized = []
    for text in texts:
        if text.isascii() and text.isprintable() and "  " not in text:  # The fast path, for nearly all texts.
            normalized.append(text.strip())
            continue
        text = unicodedata.normalize("NFC", normalize_text(text))
        if line_breaks == "split":
            normalized += text.split("\n")
        else:
            normalized.append(
                SOFT_LINE_BREAK.sub(" ", text) if line_breaks == "keep" else " ".join(text.split())
            )
    return list(filter(None, normalized))


def has_same_words(texts: Iterable[str], others: Iterable[str]) -> bool:
    return set(normalize_texts(texts, "join")) == set(normalize_texts(others, "join"))


def compute_fingerprint(rows: Iterable[tuple[str, str, Iterable[str]]]) -> str:
    """Hash each image's split, id and texts."""
    digest = xxh3_128()
    for split, id, texts in rows:
        digest.update("\t".join((split, id, *texts, "\n")).encode())
    return digest.hexdigest()


def build_index(entries: Iterable[Entry], settings: SourceSettings) -> Contents:
    images = merge_entries(entries, settings.line_breaks)
    if not settings.needs_texts and len({entry.row_id for entry in images} - {""}) == len(images):
        for entry in images:  # Captions that are written for a table keep its own ids.
            entry.id = entry.id or entry.row_id
    assign_unique_ids(images)
    infer_splits(images)
    made = create_held_out_splits(images, settings) if settings.needs_texts else ()
    records: dict[str | None, list[Record]] = {split: [] for split in SPLITS}
    for entry in images:
        prompts = entry.prompts or _get_user_prompts(entry, settings.prompt)
        records[entry.split].append(
            Record(entry.id, entry.image, tuple(entry.texts), prompts, entry.objects, entry.histories)
        )
    splits = {split: records[split] for split in SPLITS if records[split]}
    listed = [(split, record) for split in splits for record in splits[split]]
    # The user's prompt is excluded, so that runs with different prompts can be compared.
    rows = ((split, r.id, r.texts + (() if settings.prompt else r.prompts)) for split, r in listed)
    prompts_fingerprint = ""
    if settings.prompt or any(record.histories for _, record in listed):
        prompts_fingerprint = compute_fingerprint(
            (split, r.id, (*r.prompts, *map(json.dumps, r.histories))) for split, r in listed
        )
    return Contents(
        splits, frozenset(made).intersection(splits), compute_fingerprint(rows), prompts_fingerprint
    )


def _get_user_prompts(entry: Entry, prompt: str | None) -> tuple[str, ...]:
    """Return the user's `prompt` for each text of an entry that is not a table row."""

    def reject_column(name: str) -> NoReturn:
        raise UserError(f"The prompt takes {{{name}}} from a table, and this source has no columns to read.")

    return (fill_template(prompt, reject_column),) * len(entry.texts) if prompt else ()


def merge_entries(entries: Iterable[Entry], line_breaks: str) -> list[Entry]:
    """Return one entry per image and split, in order of first occurrence."""
    images: dict[tuple[str | None, str], Entry] = {}
    blank = []
    for entry in entries:
        entry.normalize(line_breaks)
        first = images.setdefault((entry.split, entry.image), entry)
        if not entry.texts:
            blank.append(first)
        if first is not entry:
            first.add(entry)
    warn_left_out([entry.name for entry in images.values() if not entry.texts], "images with no text")
    warn_left_out(
        [entry.name for entry in blank if entry.texts], "empty rows of images that have other texts"
    )
    return [entry for entry in images.values() if entry.texts]


def assign_unique_ids(entries: list[Entry]) -> None:
    """Lengthen the ids of different images that would collide, such as `cats/1.jpg` and `dogs/1.jpg`."""
    for entry in entries:
        entry.id = entry.id or get_stem(entry.name)
    for entry in find_id_collisions(entries):
        entry.id = entry.name
    for entry in find_id_collisions(entries):
        entry.id = "/".join(entry.image.split("/")[-2:])
    for entry in find_id_collisions(entries):
        entry.id = entry.image


def find_id_collisions(entries: list[Entry]) -> Iterator[Entry]:
    counts = Counter(entry.id for entry in entries)
    images = Counter(id for id, _ in {(entry.id, entry.image) for entry in entries if counts[entry.id] > 1})
    return (entry for entry in entries if images[entry.id] > 1)


def infer_splits(entries: list[Entry]) -> None:
    """Infer missing splits from directories such as `train/` and `test/`. The default is train."""
    directories = [(entry, entry.name.rpartition("/")[0]) for entry in entries if not entry.split]
    distinct = {directory for _, directory in directories}
    splits = {directory: get_directory_split(PurePath(directory, "_")) for directory in distinct}
    is_divided = len(directories) == len(entries) and {"train"} < set(splits.values()) - {None}
    for entry, directory in directories:
        entry.split = (is_divided and splits[directory]) or "train"


def create_held_out_splits(entries: list[Entry], settings: SourceSettings) -> tuple[str, ...]:
    """Move training images into the missing splits, and return the names of those splits."""
    made = find_missing_splits({str(entry.split) for entry in entries})
    train = [entry for entry in entries if made and entry.split == "train"]
    names = _find_original_names(train) if settings.group_copies else {}
    hash_values = [
        hash_to_unit_interval(names.get(entry.image, entry.name), settings.split_seed) for entry in train
    ]
    distinct = set(hash_values) if names else hash_values
    get_split = create_splitter(lambda: distinct, len(distinct), made)
    for entry, value in zip(train, hash_values, strict=True):
        entry.split = get_split(value)
    return made


def _find_original_names(entries: list[Entry]) -> dict[str, str]:
    """Map each duplicate file to the shortest name among its copies: `a.jpg` for `a copy.jpg`."""
    copies = find_duplicate_files(
        {entry.image: size for entry in entries if (size := get_file_size(entry.image))}
    )
    names = [(entry.name, copies[entry.image]) for entry in entries if entry.image in copies]
    shortest = {digest: name for name, digest in sorted(names, key=lambda n: (len(n[0]), n[0]), reverse=True)}
    return {image: shortest[digest] for image, digest in copies.items()}
