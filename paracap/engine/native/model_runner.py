"""The model's forward passes: prefill for new sequence groups, and decode for the running ones."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import torch

from paracap.engine.native.sequence_group import SequenceGroup
from paracap.engine.native.speculative_decoding import DraftTable, SpeculativeState
from paracap.models.backend import DecodeState, Joinable, Rewindable


class ModelRunner:
    """Runs groups on one model's weights. An exception ends its group, and is stored in `group.error`."""

    def __init__(self, draft_table: DraftTable | None):
        """With a `draft_table`, a group of one row that starts alone is speculative until another joins."""
        self.draft_table = draft_table
        self.batches: list[_Batch] = []

    @property
    def can_join(self) -> bool:
        """Whether a new group would share forward passes with the running ones."""
        return all(isinstance(batch.model_state, Joinable) for batch in self.batches)

    def prefill(self, groups: Iterable[SequenceGroup]) -> None:
        """Process the images and prompts of `groups`, and sample their first tokens."""
        compatible: dict[Any, list[SequenceGroup]] = defaultdict(list)
        for group in groups:
            compatible[group.rows_per_image, group.backend.prompting].append(group)
        for members in compatible.values():
            self._prefill_batch(members, None if self.batches or len(compatible) > 1 else self.draft_table)

    def decode(self) -> None:
        """Sample one more token for every running row.

        If a batch's pass fails, its KV cache is undefined. Each of its groups is then recomputed in a batch
        of its own, so that only the cause fails.
        """
        failed_groups = [group for batch in self.batches for group in batch.try_step()]
        self.remove_finished_batches()
        for group in failed_groups:
            self._prefill_batch([group], None, join=False)

    def remove_finished_batches(self) -> None:
        self.batches = [batch for batch in self.batches if any(group.input_ids for group in batch.rows)]

    def _prefill_batch(
        self, groups: Sequence[SequenceGroup], draft_table: DraftTable | None, *, join: bool = True
    ) -> None:
        """If the joint forward pass fails, retry each group alone, so that only the cause fails."""
        try:
            batch = _Batch(groups, draft_table)
            batch.step()
        except Exception as error:
            if len(groups) == 1:
                groups[0].fail(error)
                return
        else:
            if batch.rows and not (join and self._join(batch)):
                self.batches.append(batch)
            return
        for group in groups:  # Outside the handler, whose traceback holds the failed pass's tensors.
            self._prefill_batch([group], None)

    def _join(self, new: _Batch) -> bool:
        """Merge `new` into a running batch. If the larger cache cannot be allocated, it runs separately."""
        try:
            return any(batch.merge(new) for batch in self.batches)
        except RuntimeError:
            return False


class _Batch:
    """Sequence groups that share a KV cache."""

    def __init__(self, groups: Sequence[SequenceGroup], draft_table: DraftTable | None):
        backend, self.rows_per_image = groups[0].backend, groups[0].rows_per_image
        self.device, max_new_tokens = backend.device, max(group.max_new_tokens for group in groups)
        features, prompts = zip(*(one for group in groups for one in group.get_active_inputs()), strict=True)
        self.state: DecodeState = backend.prefill(features, self.rows_per_image, max_new_tokens, prompts)
        for input_ids in groups[0].tokens.T[:-1]:  # The generated tokens of a group that is recomputed.
            self.state.step(input_ids.repeat(groups[0].copy_count))
        self.model_state, self.row_count = self.state, len(features) * self.rows_per_image
        if draft_table and self.row_count == 1 and isinstance(self.state, Rewindable):
            self.state = SpeculativeState(self.state, draft_table, max_new_tokens)
        indices = iter(range(self.row_count))
        self.rows = {group: list(islice(indices, len(group.input_ids))) for group in groups}
        """The indices of each group's rows in the state."""

    def merge(self, other: _Batch) -> bool:
        if not isinstance(state := self.model_state, Joinable) or other.rows_per_image != self.rows_per_image:
            return False
        if isinstance(self.state, SpeculativeState):
            state.rewind(len(self.state.tokens))
            self.state = self.model_state
        state.join(other.model_state)
        self.rows |= {group: [self.row_count + row for row in rows] for group, rows in other.rows.items()}
        self.row_count += other.row_count
        return True

    def try_step(self) -> list[SequenceGroup]:
        """Run `step`. If it raises, remove the unfinished groups from this batch and return them."""
        try:
            self.step()
        except Exception:
            groups, self.rows = list(self.rows), {}
            return [group for group in groups if group.input_ids]
        return []

    def step(self) -> None:
        active = {group: rows for group, rows in self.rows.items() if group.input_ids}
        tokens = {row: t for g, rows in active.items() for row, t in zip(rows, g.input_ids, strict=True)}
        all_rows = list(range(self.row_count))
        logits = self.state.step(torch.tensor([tokens.get(row, 0) for row in all_rows], device=self.device))
        remaining: list[tuple[SequenceGroup, list[int]]] = []
        for group, rows in active.items():
            try:
                images = group.sample(logits if rows == all_rows else logits[rows])
            except Exception as error:
                group.fail(error)
                continue
            remaining += [(group, [rows[row] for row in image]) for image in images]
        self._select_images(remaining)

    def _select_images(self, images: list[tuple[SequenceGroup, list[int]]]) -> None:
        """Keep only `images`. The last ones fill the free slots, so that few caches are copied."""
        width = self.rows_per_image
        old_slots = [rows[0] // width for _, rows in images]
        free_slots = sorted(set(range(len(images))) - set(old_slots))
        sources: list[list[int]] = [[] for _ in images]
        self.rows = {}
        for old_slot, (group, rows) in zip(old_slots, images, strict=True):
            slot = old_slot if old_slot < len(images) else free_slots.pop()
            sources[slot] = rows
            self.rows.setdefault(group, []).extend(range(slot * width, (slot + 1) * width))
        if sources and [row for rows in sources for row in rows] != list(range(self.row_count)):
            self.state.select(torch.tensor(sources, device=self.device))
        self.row_count = len(images) * width
