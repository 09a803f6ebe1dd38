"""Reading images in threads while the model works. Fetching, decoding and resizing all release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

PREFETCH_COUNT = 96  # For images of `REFERENCE_SIDE` pixels. Fewer are prefetched if they are larger.
REFERENCE_SIDE = 256


def read_ahead[T, R](
    read: Callable[[T], R], groups: Iterable[Sequence[T]], threads: int, side: int = REFERENCE_SIDE
) -> Iterator[list[R]]:
    """Yield `read(item)` for the items of each group, in order, with a bounded number prefetched."""
    pool = ThreadPoolExecutor(threads)
    ahead = max(1, PREFETCH_COUNT * REFERENCE_SIDE**2 // max(side, REFERENCE_SIDE) ** 2)
    pending: deque[list[Future[R]]] = deque()
    try:
        for group in groups:
            pending.append([pool.submit(read, item) for item in group])
            while sum(map(len, pending)) - len(pending[0]) >= ahead:
                yield [future.result() for future in pending.popleft()]
        while pending:
            yield [future.result() for future in pending.popleft()]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
