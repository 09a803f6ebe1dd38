"""A caption job: captioning its pending items on any number of processes, and recording the outcomes."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from itertools import compress, islice, tee, zip_longest
from typing import Any, Protocol

from paracap.common.errors import UserError
from paracap.common.messages import ChatPrompt
from paracap.common.progress import create_progress_bar
from paracap.inference.items import Item, Outcome
lazy from paracap.common import distributed
lazy from paracap.inference.captioner import Captioner


class Destination(Protocol):
    def find_pending(self) -> bytes:
        """Return a byte for each item: 1 if it needs a caption here. Refuse a job that could lose text."""

    def open_writer(self) -> AbstractContextManager[Callable[[Outcome], None]]:
        """Return a writer that checks the destination again at each write, since it may have been edited."""


def record_outcomes(
    outcomes: Iterable[Outcome], masks: Mapping[Destination, bytes], pending: bytes
) -> Generator[Outcome]:
    """Write each of `outcomes` to the destinations whose mask selects it, then yield it."""
    bar = create_progress_bar("Captioning", total=len(pending), initial=pending.count(0), unit="image")
    with bar, ExitStack() as stack:
        writers = [(stack.enter_context(target.open_writer()), mask) for target, mask in masks.items()]
        for outcome in outcomes:
            for write, mask in writers:
                if mask[outcome.item_index]:
                    write(outcome)
            bar.update()
            yield outcome


def generate_outcomes(
    captioner: Captioner, items: Iterable[Item], pending: bytes, batch_size: int, **decoding: Any
) -> Iterator[Outcome]:
    """Distribute the `pending` items round-robin, and gather the outcomes after every batch."""
    local_items = islice(
        compress(enumerate(items), pending), distributed.get_rank(), None, distributed.get_world_size()
    )
    outcomes = _caption_items(captioner, local_items, batch_size, decoding)
    if distributed.get_world_size() == 1:
        yield from outcomes
        return
    while any(batches := distributed.gather(_read_batch(outcomes, batch_size))):
        if error := next((batch for batch in batches if isinstance(batch, UserError)), None):
            raise error
        yield from (outcome for group in zip_longest(*batches) for outcome in group if outcome)


def _read_batch(outcomes: Iterator[Outcome], batch_size: int) -> Any:
    """Return a `UserError` rather than raise it, or the other processes would wait for this one."""
    try:
        return list(islice(outcomes, batch_size))
    except UserError as error:
        return error


def _caption_items(
    captioner: Captioner, items: Iterator[tuple[int, Item]], batch_size: int, decoding: dict[str, Any]
) -> Iterator[Outcome]:
    started: deque[Outcome] = deque()

    def read_valid_items() -> Iterator[Item]:
        for index, item in items:
            # Hash before the model reads: an image that is replaced in between is refreshed by the next job.
            started.append(Outcome(index, item._replace(contents=None), item.hash_image()))
            if not item.error:
                yield item

    def pop_invalid_items() -> Iterator[Outcome]:
        while started and started[0].item.error:
            yield _attach_error(started[0], started.popleft().item.error)

    for_images, for_prompts = tee(read_valid_items())
    images = (item.path if item.contents is None else item.contents for item in for_images)
    prompts = (ChatPrompt(item.prompt, item.history) for item in for_prompts)
    for result in captioner.describe_each(images, batch_size, prompts=prompts, **decoding):
        yield from pop_invalid_items()
        if isinstance(result, UserError):
            yield _attach_error(started.popleft(), str(result))
        else:
            yield started.popleft()._replace(caption=result.text, cut_off=not result.finished)
    yield from pop_invalid_items()


def _attach_error(outcome: Outcome, message: str) -> Outcome:
    """Prefix `message` with the table row and the image, unless it names the image."""
    item = outcome.item
    parts = [item.label, "" if item.path in message else item.path, message]
    return outcome._replace(error=": ".join(filter(None, parts)))
