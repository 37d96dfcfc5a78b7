"""A connector for LMCache's `native_plugin` L2 adapter."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ._kv import KvBucket
from ._native import Call, Completions

# Turns the outcome of a batch into a success for each key.
Judge = Callable[[Callable[[], Sequence[Any]]], list[bool]]


class HeadraceConnector:
    """Takes `bucket`, `time_limit` and the arguments of `headrace.Client` from `adapter_params`."""

    def __init__(self, **options: Any) -> None:
        self._kv = KvBucket(**options)
        self._bucket = self._kv.bucket._native
        self._completions = Completions()
        self._tickets = itertools.count()
        # A call cannot be cancelled while another thread starts it.
        self._starting = threading.Lock()
        self._running: dict[int, tuple[Call[Any], Judge, bool]] = {}

    def event_fd(self) -> int:
        return self._completions.fileno()

    def submit_batch_get(self, keys: list[str], buffers: list[memoryview]) -> int:
        judge = functools.partial(self._kv.filled, [buffer.nbytes for buffer in buffers])
        return self._submit(self._bucket.get_many_into(keys, buffers), judge)

    def submit_batch_set(self, keys: list[str], buffers: list[memoryview]) -> int:
        call = self._bucket.put_many(zip(keys, buffers, strict=True), if_absent=True)
        return self._submit(call, functools.partial(self._kv.stored, len(keys)), needs_all=True)

    def submit_batch_exists(self, keys: list[str]) -> int:
        return self._submit(self._bucket.exists_many(keys), functools.partial(self._kv.found, len(keys)))

    def submit_batch_delete(self, keys: list[str]) -> int:
        return self._submit(self._bucket.delete_many(keys), functools.partial(self._kv.found, len(keys)))

    def drain_completions(self) -> list[tuple[int, bool, str, list[bool]]]:
        """For each batch that has ended: its ticket, whether it succeeded, why not, and a success for each key."""
        completed = []
        for ticket in self._completions.drain():
            if running := self._running.pop(ticket, None):
                call, judge, needs_all = running
                successes = judge(call.wait)
                succeeded = not needs_all or all(successes)
                completed.append((ticket, succeeded, "" if succeeded else "some blocks were not stored", successes))
        return completed

    def close(self) -> None:
        """Once this returns, nothing touches LMCache's memory any more."""
        self._kv.client.close()
        with self._starting:
            while self._running:
                _, (call, _, _) = self._running.popitem()
                call.cancel()

    def _submit(self, call: Call[Any], judge: Judge, needs_all: bool = False) -> int:
        ticket = next(self._tickets)
        with self._starting:
            # Before the start, because another thread drains.
            self._running[ticket] = call, judge, needs_all
            call.start(self._completions, ticket, len(self._running) == 1)
        return ticket
