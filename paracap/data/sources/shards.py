"""Files that hold the images themselves: Parquet, Arrow and WebDataset's tar files.

The WebDataset builder of `datasets` is not used. It refuses a shard that mixes image formats or separates a
sample's members, merges keys that contain dots, and reads a shard that is truncated at a header as complete.
Its Parquet streaming imports torch, and is over ten times slower than `pyarrow` on small rows.
"""

import json
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

lazy import datasets
lazy from datasets.data_files import DataFilesDict, DataFilesList
lazy from datasets.packaged_modules.arrow.arrow import Arrow
lazy from pyarrow import ArrowException, parquet  # Importing it takes 30 MB of memory.

from paracap.common.errors import UserError
from paracap.common.locations import get_cache_directory
from paracap.common.text_files import decode_text
from paracap.data.image_files import is_hidden, is_image_name
from paracap.data.sources.cells import get_embedded_image
from paracap.data.sources.columns import Row
from paracap.data.sources.source_directory import SourceDirectory
from paracap.data.sources.splits import get_directory_split

COLUMNAR_SUFFIXES = (".parquet", ".arrow")
ARROW_END_MARKERS = (b"\xff\xff\xff\xff\0\0\0\0", b"ARROW1")
TEXT_MEMBERS = ("txt", "text", "caption", "json")


@dataclass(frozen=True)
class Shard:
    """The unit of reading: a whole file, or one row group of a Parquet file."""

    path: Path
    split: str | None
    row_group: int | None = None

    @property
    def format_name(self) -> str:
        return "WebDataset" if self.path.suffix.lower() == ".tar" else self.path.suffix[1:].capitalize()

    def read_rows(self, encoding: str | None = None) -> Iterator[Row]:
        if self.path.suffix.lower() == ".tar":
            return _read_tar_rows(self.path, encoding)
        if self.row_group is None:
            return _read_arrow_rows(self.path)
        return read_parquet_rows(self.path, [self.row_group])


def find_shards(path: Path, directory: SourceDirectory, *, needs_texts: bool = True) -> list[Shard]:
    """Return the shards of `path`, or none if it contains no images."""
    suffix = path.suffix.lower()
    if suffix == ".tar":
        with _wrap_read_errors(path), tarfile.open(path) as tar:
            return [Shard(path, directory.get_split(path))] if _contains_samples(tar, needs_texts) else []
    if suffix not in COLUMNAR_SUFFIXES or not _has_embedded_images(read_columnar_rows(path)):
        return []
    groups = range(parquet.read_metadata(path).num_row_groups) if suffix == ".parquet" else [None]
    return [Shard(path, directory.get_split(path), group) for group in groups]


def _has_embedded_images(rows: Iterable[Row]) -> bool:
    return any(get_embedded_image(cell)[0] for row in islice(rows, 32) for cell in row.values())


def read_columnar_rows(path: Path) -> Iterator[Row]:
    return _read_arrow_rows(path) if path.suffix.lower() == ".arrow" else read_parquet_rows(path)


def read_parquet_rows(path: Path, row_groups: list[int] | None = None) -> Iterator[Row]:
    options = {"buffer_size": 1 << 20, "pre_buffer": False}  # By default, a whole row group is prefetched.
    with _wrap_read_errors(path, ArrowException), parquet.ParquetFile(path, **options) as file:
        for batch in file.iter_batches(batch_size=32, row_groups=row_groups, use_threads=False):
            yield from batch.to_pylist()


def _read_arrow_rows(path: Path) -> Iterator[Row]:
    """Stream the rows of `path`, with images undecoded and class labels as their names."""
    with _wrap_read_errors(path, ArrowException):
        _check_arrow_end(path)
        # `load_dataset` would report each use of a builder to a download counter on the internet.
        data_files = DataFilesDict(train=DataFilesList([str(path)], [()]))
        builder = Arrow(data_files=data_files, cache_dir=str(get_cache_directory("builders")))
        dataset: Any = builder.as_streaming_dataset("train")
        labels = {
            name: kind for name, kind in dataset.features.items() if isinstance(kind, datasets.ClassLabel)
        }
        for row in dataset.decode(False):
            yield row | {
                name: kind.int2str(row[name]) for name, kind in labels.items() if row[name] not in (None, -1)
            }


def _check_arrow_end(path: Path) -> None:
    """Require the end-of-stream marker or the footer. Arrow accepts a stream truncated between batches."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 8, 0))
        if not file.read().endswith(ARROW_END_MARKERS):
            raise EOFError("unexpected end of data")


def _read_tar_rows(path: Path, encoding: str | None) -> Iterator[Row]:
    with _wrap_read_errors(path), tarfile.open(path) as tar:
        members = list(_iter_members(tar))
        _check_tar_end(tar)
        for key, sample in _group_samples(members, path):
            files = {member.field: tar.extractfile(member.file) for member in sample}
            contents = {field: file.read() for field, file in files.items() if file}
            yield _create_sample_row(key, contents, path, encoding)


class Member(NamedTuple):
    key: str
    field: str
    """`0001.en.txt` is the `en.txt` of `0001`."""
    file: tarfile.TarInfo


def _iter_members(tar: tarfile.TarFile) -> Iterator[Member]:
    """Yield the image and text members, each keyed by its name without the last suffix."""
    for file in tar:
        path = Path(file.name)
        field = path.suffix[1:].lower()
        is_supported = is_image_name(path.name) or field in TEXT_MEMBERS
        if file.isfile() and is_supported and not any(map(is_hidden, path.parts)):
            yield Member(str(path.with_suffix("")), field, file)


def _rekey_at_first_dot(member: Member) -> Member:
    """Apply WebDataset's own key rule, which would merge `my.dog.jpg` and `my.cat.jpg`."""
    directory, slash, name = member.key.rpartition("/")
    key, dot, rest = name.partition(".")
    return Member(directory + slash + key, rest + dot + member.field, member.file)


def _get_kind(field: str) -> str:
    return "image" if is_image_name(f".{field}") else field.rpartition(".")[2]


def _iter_complete_keys(members: Iterable[Member]) -> Iterator[str]:
    """Yield the keys that have both an image and a text."""
    kinds = defaultdict(set)
    for key, field, _ in members:
        kinds[key].add(_get_kind(field))
        if "image" in kinds[key] and len(kinds[key]) > 1:
            yield key


def _contains_samples(tar: tarfile.TarFile, needs_texts: bool) -> bool:
    """Whether any image has a text of its own, or there are images alone. Else it is an ordinary archive."""
    kinds = (_get_kind(Path(file.name).suffix[1:].lower()) for file in tar if file.isfile())
    if not needs_texts and set(kinds) == {"image"}:
        return True
    return any(_iter_complete_keys(map(_rekey_at_first_dot, _iter_members(tar))))


def _group_samples(members: list[Member], path: Path) -> list[tuple[str, list[Member]]]:
    """Group `members` by key. They need not be adjacent, unless the shard reuses a key."""
    complete = set(_iter_complete_keys(members))
    members = [member if member.key in complete else _rekey_at_first_dot(member) for member in members]
    if len({member[:2] for member in members}) == len(members):
        order = {key: index for index, key in enumerate(dict.fromkeys(member.key for member in members))}
        members.sort(key=lambda member: order[member.key])
    samples = [(key, list(sample)) for key, sample in groupby(members, lambda member: member.key)]
    for key, sample in samples:
        if len({member.field for member in sample}) < len(sample):
            raise UserError(f"{path} uses the key {key} twice in a row. Give each sample a key of its own.")
    return samples


def _check_tar_end(tar: tarfile.TarFile) -> None:
    """Require the end-of-archive block. `tarfile` accepts a file that is truncated at a header."""
    if tar.fileobj is not None:
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("unexpected end of data")


def _create_sample_row(key: str, contents: dict[str, bytes], path: Path, encoding: str | None) -> Row:
    """A field is named for its kind, `image` or `txt`, unless the sample has two of that kind."""
    kinds = Counter(map(_get_kind, contents))
    split = get_directory_split(Path(key))
    row: dict[str, Any] = {"split": split} if split else {}
    files: dict[str, Any] = {} if kinds["image"] else {"image": {"bytes": b"", "path": key}}
    for field, data in contents.items():
        kind = _get_kind(field)
        name = kind if kinds[kind] == 1 else field
        if kind == "json":
            fields = json.loads(data)
            row |= fields if isinstance(fields, dict) else {"caption": fields}
        elif kind == "image":
            files[name] = {"bytes": data, "path": key}
        else:
            files[name] = decode_text(data, path, encoding)
    return Sample(row | files, texts=[name for name, cell in files.items() if isinstance(cell, str)])


class Sample(dict[str, Any]):
    """A row of a tar file. `texts` names the cells that are text files, which override its JSON."""

    def __init__(self, cells: dict[str, Any], texts: list[str]):
        super().__init__(cells)
        self.texts = texts


@contextmanager
def _wrap_read_errors(path: Path, format_error: type[Exception] = tarfile.TarError) -> Iterator[None]:
    try:
        yield
    except (format_error, OSError, EOFError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. If it is incomplete, download it again.") from error
