"""Making small sources, and reading them back."""

import io
import json
import tarfile
import zipfile

from PIL import Image

from paracap.config.data import SourceSettings
from paracap.data.sources import open_corpus
from tests.image_files import encode_image


def make_image_bytes(number=0):
    return encode_image(Image.new("RGB", (4, 4), (number % 256, number // 256, 0)))


def to_bytes(content):
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content)).encode()


def write(directory, files, images=()):
    for name, content in {**files, **{name: make_image_bytes(at) for at, name in enumerate(images)}}.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(to_bytes(content))
    return directory


def make_zip(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, to_bytes(content))
    return file.getvalue()


def make_tar(files, mode="w"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(to_bytes(content))
            archive.addfile(member, io.BytesIO(to_bytes(content)))
    return file.getvalue()


def read(source, **settings):
    return open_corpus(str(source), SourceSettings(**settings))


def get_records(corpus):
    return {record.id: record for split in corpus.splits.values() for record in split}


def get_texts(corpus):
    return {id: list(record.texts) for id, record in get_records(corpus).items()}


def get_ids(corpus):
    return {name: [record.id for record in split] for name, split in corpus.splits.items()}
