import pytest

from paracap.config.data import SourceSettings
from paracap.data.sources.index import Entry, build_index


def assign_splits(count, seed=0, extra=()):
    names = [f"{number}.jpg" for number in range(count)]
    entries = [Entry(name, [text], image=name) for text in ("One", "Two") for name in names]
    splits, made, *_ = build_index(
        [*entries, *(Entry(name, ["Text"], name, image=name) for name in extra)],
        SourceSettings(split_seed=seed),
    )
    assert sum(map(len, splits.values())) == count + len(extra)
    return {record.id: split for split, records in splits.items() for record in records}, made


def test_a_tenth_each_is_held_out_by_image_and_by_seed():
    splits, made = assign_splits(2000)
    assert made == {"validation", "test"}
    assert all(160 < list(splits.values()).count(split) < 240 for split in made)
    assert splits == assign_splits(2000)[0] != assign_splits(2000, seed=1)[0]


def test_adding_images_moves_none():
    assert assign_splits(100)[0].items() <= assign_splits(1000)[0].items()


@pytest.mark.parametrize("seed", range(20))
def test_three_images_are_enough_for_three_splits(seed):
    assert all(len(set(assign_splits(count, seed)[0].values())) == 3 for count in range(3, 15))


def test_held_out_splits_have_a_limit(monkeypatch):
    monkeypatch.setattr("paracap.data.sources.splits.MAX_HELD_OUT", 20)
    assert list(assign_splits(1000)[0].values()).count("train") == 960


def test_official_splits_are_kept():
    splits, made = assign_splits(100, extra=["test"])
    assert made == {"validation"}
    assert [id for id, split in splits.items() if split == "test"] == ["test"]
    splits, made = assign_splits(100, extra=["validation"])
    assert not made
    assert list(splits.values()).count("train") == 100
