"""Moves blocks between an engine's KV tensors and a bucket while the engine computes. It knows nothing of vLLM.

Loads and saves each have a thread, a stream, a client and a staging tensor on the engine's device, with one row for each
block of a batch. On the CPU torch's streams and events do nothing, and the same code runs.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .._errors import InvalidError
from .._kv import KvBucket, logger
from ._pages import Pages

STAGING_BYTES = 128 << 20
MAX_BATCH_BLOCKS = 1024
# The engine cannot reuse a transfer's blocks until it ends, so one that a slow cluster has held up is given up.
MAX_WAIT_SECONDS = 10.0


class Transfer:
    """A load or a save of consecutive blocks of one prompt. It stops at the first block that fails."""

    def __init__(self, keys: Sequence[str], blocks: Sequence[int], ready: torch.Event, deadline: float) -> None:
        self.keys, self.blocks = keys, blocks
        # How many blocks from the start have been moved.
        self.moved = 0
        # Set once nothing touches the blocks any more, also on the device.
        self.ended = threading.Event()
        # The engine's work from before the transfer was asked for.
        self.ready = ready
        self.deadline = deadline
        self.is_stopped = False


class _Slot(NamedTuple):
    """One block of a batch."""

    transfer: Transfer
    key: str
    block: int


class BlockMover:
    """A transfer is ordered after all that was on the caller's current stream when it was asked for.

    The engine must not write a transfer's blocks until it has ended or is cancelled, nor read those of a load until it
    has ended. A failure ends a transfer early and is never raised.
    """

    def __init__(
        self,
        pages: Pages,
        connect: Callable[[], KvBucket],
        staging_bytes: int = STAGING_BYTES,
        max_wait_seconds: float = MAX_WAIT_SECONDS,
    ) -> None:
        """Loads and saves each get half of `staging_bytes`, or one block if that is more."""
        rows = min(max(staging_bytes // 2 // pages.row_bytes, 1), MAX_BATCH_BLOCKS, pages.num_blocks)
        self._pages, self._max_wait_seconds = pages, max_wait_seconds
        self._loads = _Loads(pages, connect(), rows)
        self._saves = _Saves(pages, connect(), rows)

    def load(self, keys: Sequence[str], blocks: Sequence[int]) -> Transfer:
        """Blocks from `moved` on keep what they held."""
        return self._loads.add(self._new_transfer(keys, blocks))

    def save(self, keys: Sequence[str], blocks: Sequence[int]) -> Transfer:
        """A block that the bucket has already counts as moved, and is not sent."""
        return self._saves.add(self._new_transfer(keys, blocks))

    def cancel(self, transfer: Transfer) -> None:
        """Gives the blocks back to the engine. It may wait for a copy on the device, but never for the network."""
        transfer.is_stopped = True
        with self._loads.copying, self._saves.copying:
            pass

    def close(self) -> None:
        """Waits for the transfers that were asked for."""
        self._loads.close()
        self._saves.close()

    def _new_transfer(self, keys: Sequence[str], blocks: Sequence[int]) -> Transfer:
        if len(keys) != len(blocks):
            raise InvalidError(f"there are {len(keys)} keys for {len(blocks)} blocks")
        # On a GPU, an index out of range would break every later call of the process.
        if blocks and not 0 <= min(blocks) <= max(blocks) < self._pages.num_blocks:
            raise InvalidError(f"blocks are numbered from 0 to {self._pages.num_blocks - 1}, and these are {blocks}")
        ready = _mark_current_stream(self._pages.device)
        return Transfer(keys, blocks, ready, time.monotonic() + self._max_wait_seconds)


def _mark_current_stream(device: torch.device) -> torch.Event:
    module = torch.get_device_module(device)
    # Without `blocking`, a thread that waits for the event spins.
    event = module.Event(blocking=True) if device.type == "cuda" else module.Event()
    event.record(module.current_stream(device))
    return event


class _Lane(ABC):
    """One direction. It works through its transfers in order, in batches that may span several."""

    def __init__(self, pages: Pages, store: KvBucket, rows: int) -> None:
        self._pages, self._store = pages, store
        self._staging = pages.new_rows(rows)
        self._rows = self._staging.unbind()
        # Held while the device reads or writes the engine's tensors for this lane.
        self.copying = threading.Lock()
        self._queue: deque[Transfer] = deque()
        self._changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name=f"headrace{type(self).__name__.lower()}", daemon=True)
        self._thread.start()

    def add(self, transfer: Transfer) -> Transfer:
        with self._changed:
            if self._is_closed:
                transfer.ended.set()
            else:
                self._queue.append(transfer)
                self._changed.notify()
        return transfer

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()
        self._store.client.close()

    @abstractmethod
    def _move(self, batch: list[_Slot]) -> list[bool]:
        """Returns which blocks were moved."""

    def _run(self) -> None:
        device = self._pages.device
        module = torch.get_device_module(device)
        module.set_device(device)
        # An engine makes its tensors in inference mode, and they can be written only in it.
        with module.stream(module.Stream()), torch.inference_mode():
            while batch := self._next_batch():
                try:
                    moved = self._move(batch)
                except Exception:  # noqa: BLE001 (the engine would wait for these transfers forever)
                    logger.exception("KV blocks count as misses")
                    moved = [False] * len(batch)
                for slot, is_moved in zip(batch, moved, strict=True):
                    if not is_moved:
                        slot.transfer.is_stopped = True
                    elif not slot.transfer.is_stopped:
                        slot.transfer.moved += 1

    def _next_batch(self) -> list[_Slot]:
        """Ends the transfers that need no more work. Returns nothing once the lane is closed and has none left."""
        with self._changed:
            while True:
                self._end_transfers()
                if self._queue or self._is_closed:
                    break
                self._changed.wait()
            batch: list[_Slot] = []
            for transfer in self._queue:
                span = slice(transfer.moved, transfer.moved + len(self._rows) - len(batch))
                batch += [_Slot(transfer, *it) for it in zip(transfer.keys[span], transfer.blocks[span], strict=True)]
                if len(batch) == len(self._rows):
                    break
            return batch

    def _end_transfers(self) -> None:
        now = time.monotonic()
        for _ in range(len(self._queue)):
            transfer = self._queue.popleft()
            is_overdue = transfer.moved == 0 and now > transfer.deadline
            if transfer.is_stopped or is_overdue or transfer.moved == len(transfer.blocks):
                transfer.ended.set()
            else:
                self._queue.append(transfer)

    def _wait_for_engine(self, batch: list[_Slot]) -> None:
        """On the host, and not in the stream, so that `copying` is never held for as long as a forward pass."""
        for transfer in {slot.transfer for slot in batch}:
            transfer.ready.synchronize()

    def _copy(self, copy: Callable[[torch.Tensor, torch.Tensor], None], blocks: list[int], rows: torch.Tensor) -> None:
        try:
            copy(torch.tensor(blocks, dtype=torch.int64, device=self._pages.device), rows)
        finally:
            _mark_current_stream(self._pages.device).synchronize()


class _Loads(_Lane):
    def _move(self, batch: list[_Slot]) -> list[bool]:
        keys, rows = [slot.key for slot in batch], list(self._rows[: len(batch)])
        sizes = [self._pages.row_bytes] * len(batch)
        filled = self._store.filled(sizes, lambda: self._store.bucket.get_many_into(keys, rows))
        self._wait_for_engine(batch)
        with self.copying:
            usable, broken = [], set()
            for slot, is_filled in zip(batch, filled, strict=True):
                if not is_filled or slot.transfer.is_stopped:
                    broken.add(slot.transfer)
                usable.append(slot.transfer not in broken)
            for run in _runs(usable):
                self._copy(self._pages.scatter, [slot.block for slot in batch[run]], self._staging[run])
        return usable


class _Saves(_Lane):
    def _move(self, batch: list[_Slot]) -> list[bool]:
        bucket, keys = self._store.bucket, [slot.key for slot in batch]
        found = self._store.found(len(keys), lambda: bucket.exists_many(keys))
        stored = {key for key, is_found in zip(keys, found, strict=True) if is_found}
        self._wait_for_engine(batch)
        with self.copying:
            # By key, because requests with one prefix may each ask for its blocks.
            wanted = {it.key: it.block for it in batch if it.key not in stored and not it.transfer.is_stopped}
            if wanted:
                self._copy(self._pages.gather, list(wanted.values()), self._staging[: len(wanted)])
        if wanted:
            items = list(zip(wanted, self._rows, strict=False))
            were_put = self._store.stored(len(items), lambda: bucket.put_many(items, if_absent=True))
            stored |= {key for key, was_put in zip(wanted, were_put, strict=True) if was_put}
        return [key in stored for key in keys]


def _runs(flags: list[bool]) -> list[slice]:
    """Each stretch of consecutive True."""
    edges = [at for at, pair in enumerate(zip([False, *flags], [*flags, False], strict=True)) if pair[0] != pair[1]]
    return [slice(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
