import random

from paracap.data.records import Record
from paracap.data.sampler import iter_global_batches, split_micro_batches


def make_records(count):
    return [Record(str(n), "", ("x" * (n * 7 % 11),)) for n in range(count)]


def test_every_image_comes_once_an_epoch_however_the_batches_are_sharded():
    draw = random.Random(0)
    for _ in range(100):
        split, size, ranks, parts = (
            make_records(draw.randint(1, 40)),
            draw.randint(1, 12),
            draw.randint(1, 5),
            draw.randint(1, 4),
        )
        batches = list(iter_global_batches(split, size, seed=draw.randrange(99), epoch=draw.randrange(9)))
        assert sorted(int(record.id) for batch in batches for record in batch) == list(range(len(split)))
        for batch in batches:
            shares = [
                split_micro_batches(batch, rank=rank, ranks=ranks, parts=parts) for rank in range(ranks)
            ]
            assert sorted(r.id for share in shares for piece in share for r in piece) == sorted(
                r.id for r in batch
            )
            assert {len(share) for share in shares} == {parts}
            assert max(len(piece) for share in shares for piece in share) <= -(-size // (ranks * parts))


def test_a_batch_depends_on_seed_epoch_and_step_alone():
    def get_order(**keys):
        return list(iter_global_batches(make_records(30), 4, **keys))

    assert get_order(seed=1, epoch=2, skip=3) == get_order(seed=1, epoch=2)[3:]
    assert get_order(seed=1, epoch=2) != get_order(seed=2, epoch=1) != get_order(seed=2, epoch=2)
