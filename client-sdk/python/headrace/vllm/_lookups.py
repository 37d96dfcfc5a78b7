"""Asks the bucket which blocks it has, for many requests in one batch, while the scheduler goes on."""

import threading
import time
from collections import deque
from collections.abc import Sequence

from .._kv import KvBucket, logger

# A batch takes no further lookups once it has this many keys.
BATCH_KEYS = 16_384


def block_names(scope: str, hashes: Sequence[bytes]) -> list[str]:
    """A block's key is a worker's prefix and then this name."""
    return [scope + block_hash.hex() for block_hash in hashes]


class Lookup:
    def __init__(self, scope: str, hashes: Sequence[bytes]) -> None:
        self.scope, self.hashes = scope, hashes
        self.started = time.monotonic()
        self.answered = threading.Event()
        self.is_wanted = True
        # For each block, whether every worker's part of it is there.
        self.found: list[bool] = []

    def run_from(self, first: int) -> int:
        """How many blocks in a row were found, from this one on."""
        return [*self.found[first:], False].index(False)


class Lookups:
    def __init__(self, store: KvBucket, prefixes: Sequence[str], stall_seconds: float) -> None:
        self._store, self._prefixes, self._stall_seconds = store, prefixes, stall_seconds
        self._queue: deque[Lookup] = deque()
        self._changed = threading.Condition()
        self._is_closed = False
        self._busy_since: float | None = None
        self._was_last_batch_slow = False
        self._thread = threading.Thread(target=self._run, name="headrace_lookups", daemon=True)
        self._thread.start()

    def start(self, scope: str, hashes: Sequence[bytes]) -> Lookup:
        lookup = Lookup(scope, hashes)
        with self._changed:
            self._queue.append(lookup)
            self._changed.notify()
        return lookup

    def is_stalled(self) -> bool:
        """Whether the cluster has kept a batch for so long that requests are better off without it.

        That lasts until it answers a batch quickly. Otherwise, in an outage, requests would wait for each new batch.
        """
        return self._is_batch_slow() or self._was_last_batch_slow

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()
        self._store.client.close()

    def _is_batch_slow(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > self._stall_seconds

    def _run(self) -> None:
        while batch := self._next_batch():
            if wanted := [lookup for lookup in batch if lookup.is_wanted and lookup.hashes]:
                self._busy_since = time.monotonic()
                try:
                    self._answer(wanted)
                except Exception:  # noqa: BLE001 (the requests would wait forever)
                    logger.exception("KV blocks count as misses")
                self._was_last_batch_slow = self._is_batch_slow()
                self._busy_since = None
            for lookup in batch:
                lookup.answered.set()

    def _next_batch(self) -> list[Lookup]:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._is_closed)
            batch, keys = [], 0
            while self._queue and keys < BATCH_KEYS and not self._is_closed:
                batch.append(self._queue.popleft())
                keys += len(batch[-1].hashes) * len(self._prefixes) if batch[-1].is_wanted else 0
            return batch

    def _answer(self, batch: list[Lookup]) -> None:
        names = [block_names(lookup.scope, lookup.hashes) for lookup in batch]
        # Requests often start alike.
        distinct = {name for own in names for name in own}
        keys = [prefix + name for name in distinct for prefix in self._prefixes]
        found = dict(zip(keys, self._store.found(len(keys), lambda: self._store.bucket.exists_many(keys)), strict=True))
        for lookup, own in zip(batch, names, strict=True):
            lookup.found = [all(found[prefix + name] for prefix in self._prefixes) for name in own]
