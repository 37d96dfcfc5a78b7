"""SGLang's hit policies: at which lengths a prefix can be restored, given the pages that one pool has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ._errors import InvalidError


def leading(present: Sequence[bool]) -> int:
    """How many pages in a row, from the first on, are present."""
    return [*present, False].index(False)


def restorable_lengths(transfer: Any, present: Sequence[bool]) -> Sequence[int]:
    """The lengths in pages, shortest first, for which the pool of this `PoolTransfer` has all that it needs."""
    if transfer.hit_policy == "all_pages":
        return range(1, leading(present) + 1)
    if transfer.hit_policy == "trailing_pages":
        # In a lookup the keys are placeholders, and only their number counts.
        return _with_whole_window(present, len(transfer.keys or ()) or 1)
    if transfer.hit_policy == "block_groups":
        # A block of pages is one object, under the key of its last page.
        block = max(1, transfer.block_pages)
        return range(block, leading(present[block - 1 :: block]) * block + 1, block)
    raise InvalidError(f"the {transfer.name} pool has the unknown hit policy {transfer.hit_policy}; upgrade headrace")


def _with_whole_window(present: Sequence[bool], window: int) -> list[int]:
    lengths, in_a_row = [], 0
    for length, is_present in enumerate(present, 1):
        in_a_row = in_a_row + 1 if is_present else 0
        if in_a_row >= min(window, length):
            lengths.append(length)
    return lengths
