import shutil
from types import SimpleNamespace

import pytest
import torch

from paracap.common.errors import UserError
from paracap.config.prompting import Prompting
from paracap.data.records import Record
from paracap.features.batches import BatchReader
from paracap.features.cache import FeatureCache
from paracap.features.store import FeatureStore
from paracap.models.loading import load_backend
from tests import tiny, tiny_vlm
from tests.image_files import encode_image


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PARACAP_CACHE", str(tmp_path / "cache"))


def compute_features(backend, paths, precision="fp32"):
    """The features of these files, and how many images the encoder ran on."""
    reader, encoded = BatchReader(backend, precision and FeatureCache(backend, precision)), []
    (batch,) = reader.read([[Record(str(path), str(path), ("text",)) for path in paths]])
    with backend.model.encoder.register_forward_hook(
        lambda _, __, out: encoded.append(len(out.last_hidden_state))
    ):
        return torch.stack([one["parts"] for one in reader.compute_features(batch)]).detach(), sum(encoded)


@pytest.fixture
def photos(tmp_path):
    for color in tiny.TEXTS:
        tiny.create_image(color).save(tmp_path / f"{color}.png")
    return sorted(tmp_path.glob("*.png"))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0), ("bf16", 0.1)])
def test_a_hit_equals_a_miss_and_is_shared_with_the_saved_model(
    build, photos, tmp_path, precision, tolerance
):
    backend = build(pool=2)
    backend.save(tmp_path / "model")

    missed, first = compute_features(backend, photos, precision)
    hit, second = compute_features(load_backend(tmp_path / "model"), photos, precision)

    assert (first, second) == (4, 0)
    assert torch.equal(hit, missed)
    torch.testing.assert_close(hit, compute_features(backend, photos, None)[0], atol=tolerance, rtol=0)


def test_whatever_changes_the_features_changes_the_key(build, photos):
    backend = build()
    compute_features(backend, photos)

    same_encoder = build(pool=2, summary=True, decoder="bert")
    assert compute_features(same_encoder, photos)[1] == 0
    assert compute_features(build(encoder_config={"hidden_act": "relu"}), photos)[1] == 4
    assert compute_features(backend, photos, "bf16")[1] == 4
    tiny.create_image("black").save(photos[0])
    assert compute_features(backend, photos)[1] == 1
    backend.preprocessor.processor.image_mean = (0.1, 0.2, 0.3)
    assert compute_features(backend, photos)[1] == 4
    next(backend.model.encoder.parameters()).data += 1e-3
    assert compute_features(backend, photos)[1] == 4


def test_a_cache_that_would_not_fit_is_refused(build, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    records = [Record("red", encode_image(tiny.create_image("red"), "PNG"), ("text",))]
    with pytest.raises(UserError, match=r"needs 1\.9 GB.*1\.0 GB free"):
        FeatureCache(build(), "fp32").check_space(records, 1_000_000)


def test_the_size_estimate_matches_the_cache_for_images_of_mixed_sizes(tmp_path):
    backend = load_backend(tiny_vlm.write_model(tmp_path / "base", "qwen2_vl")).with_prompting(
        Prompting(max_image_tiles=1)
    )
    images = [tiny.create_image("red").resize((side, 120)) for side in (80, 160, 240, 320)]
    records = [
        Record(str(index), encode_image(image, "PNG"), ("text",)) for index, image in enumerate(images)
    ]
    reader = BatchReader(backend, cache := FeatureCache(backend, "fp32"))
    estimate = cache.estimate_entry_bytes(records)
    reader.compute_features(*reader.read([records]))
    actual_bytes = (cache.store.directory / "values.bin").stat().st_size / len(records)
    assert estimate == pytest.approx(actual_bytes, rel=0.03)


ENTRIES = {bytes([n]) * 16: bytes([n]) * 8 * n for n in (1, 2, 3)}


@pytest.mark.parametrize(("file", "ends"), [("keys.bin", (40, 80, 120)), ("values.bin", (8, 24, 48))])
def test_a_store_cut_at_any_byte_keeps_complete_entries_and_accepts_more(tmp_path, file, ends):
    for cut in range(ends[-1] + 1):
        directory = tmp_path / str(cut)
        FeatureStore(directory).add(ENTRIES)
        (directory / file).write_bytes((directory / file).read_bytes()[:cut])

        store = FeatureStore(directory)
        assert [store.get(key) is not None for key in ENTRIES] == [end <= cut for end in ends]
        store.add(dict(reversed(ENTRIES.items())))
        assert {key: store.get(key) for key in ENTRIES} == ENTRIES


def test_writers_see_each_others_entries_and_never_replace_them(tmp_path):
    one, other = (FeatureStore(tmp_path) for _ in range(2))
    one.add({b"a" * 16: b"first"})
    other.add({b"b" * 16: b"second", b"a" * 16: b"late"})

    for store in (one, other):
        assert [store.get(b"a" * 16), store.get(b"b" * 16)] == [b"first", b"second"]


@pytest.mark.parametrize("file", ["keys.bin", "values.bin"])
def test_zeroed_bytes_count_as_absent_and_are_stored_again(tmp_path, file):
    FeatureStore(tmp_path).add(ENTRIES)
    data = (tmp_path / file).read_bytes()
    (tmp_path / file).write_bytes(bytes(len(data) // 2) + data[len(data) // 2 :])

    store = FeatureStore(tmp_path)
    assert [store.get(key) is not None for key in ENTRIES] == [False, False, True]
    store.add(ENTRIES)
    assert {key: FeatureStore(tmp_path).get(key) for key in ENTRIES} == ENTRIES
