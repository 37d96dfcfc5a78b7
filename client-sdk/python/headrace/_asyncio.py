"""Calls as coroutines. The client's background thread runs them, and a descriptor tells the loop when one has ended."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from . import _native
from ._errors import Error
from ._handles import PAGE_ENTRIES, BaseBucket, BaseClient, Entry

if TYPE_CHECKING:
    from ._native import Time

P = ParamSpec("P")
T = TypeVar("T")


class _Waiters:
    """The calls that one loop waits for."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.completions = _native.Completions()
        self.futures: dict[int, asyncio.Future[None]] = {}
        self.unstarted: dict[int, _native.Call[Any]] = {}
        self.is_due = False
        loop.add_reader(self.completions.fileno(), self._wake)

    def start(self) -> None:
        """Runs once the other tasks have had their turn, which shows whether a call is alone."""
        self.is_due = False
        for ticket in list(self.unstarted):
            try:
                self.unstarted[ticket].start(self.completions, ticket, len(self.futures) == 1)
            except (Error, RuntimeError) as error:
                if not (ended := self.futures.pop(ticket)).done():
                    ended.set_exception(error)
            del self.unstarted[ticket]
        self._wake()

    def _wake(self) -> None:
        for ticket in self.completions.drain():
            future = self.futures.pop(ticket, None)
            if future is not None and not future.done():
                future.set_result(None)


_waiters: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiters] = weakref.WeakKeyDictionary()
_tickets = itertools.count()


async def _run(call: _native.Call[T]) -> T:
    loop, ticket = asyncio.get_running_loop(), next(_tickets)
    waiters = _waiters.get(loop) or _waiters.setdefault(loop, _Waiters(loop))
    ended = waiters.futures[ticket] = loop.create_future()
    try:
        if not waiters.is_due:
            loop.call_soon(waiters.start)
            waiters.is_due = True
        waiters.unstarted[ticket] = call
        await ended
        return call.wait()
    except asyncio.CancelledError:
        call.interrupt()
        while ticket in waiters.futures and ticket not in waiters.unstarted:
            ended = waiters.futures[ticket] = loop.create_future()
            with contextlib.suppress(asyncio.CancelledError):
                await ended
        raise
    finally:
        waiters.futures.pop(ticket, None)
        waiters.unstarted.pop(ticket, None)
        # It blocks only if the coroutine is closed half way, when it can no longer await.
        call.cancel()


def _coroutine(
    method: Callable[Concatenate[Any, P], _native.Call[T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def run(self: Any, /, *arguments: P.args, **options: P.kwargs) -> T:
        return await _run(method(self._native, *arguments, **options))

    return run


class AsyncClient(BaseClient):
    """`Client` for asyncio. It belongs to no one loop."""

    create_bucket = _coroutine(_native.Client.create_bucket)
    update_bucket = _coroutine(_native.Client.update_bucket)
    list_buckets = _coroutine(_native.Client.list_buckets)
    remove_bucket = _coroutine(_native.Client.remove_bucket)
    create_token = _coroutine(_native.Client.create_token)
    list_tokens = _coroutine(_native.Client.list_tokens)
    revoke_token = _coroutine(_native.Client.revoke_token)
    s3_credentials = _coroutine(_native.Client.s3_credentials)
    status = _coroutine(_native.Client.status)
    diagnose = _coroutine(_native.Client.diagnose)
    drain_node = _coroutine(_native.Client.drain_node)
    cancel_drain = _coroutine(_native.Client.cancel_drain)
    forget_node = _coroutine(_native.Client.forget_node)
    set_replicas = _coroutine(_native.Client.set_replicas)
    refill_etcd = _coroutine(_native.Client.refill_etcd)
    add_drive = _coroutine(_native.Client.add_drive)
    remove_drive = _coroutine(_native.Client.remove_drive)

    def bucket(self, name: str, *, time_limit: Time | None = None) -> AsyncBucket:
        """See `Client.bucket`."""
        return AsyncBucket(self, name, time_limit)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class AsyncBucket(BaseBucket):
    """`Bucket` for asyncio. Once a cancelled call raises, nothing touches its buffers any more."""

    info = _coroutine(_native.Bucket.info)
    get = _coroutine(_native.Bucket.get)
    get_into = _coroutine(_native.Bucket.get_into)
    put = _coroutine(_native.Bucket.put)
    delete = _coroutine(_native.Bucket.delete)
    stat = _coroutine(_native.Bucket.stat)
    exists = _coroutine(_native.Bucket.exists)
    get_many = _coroutine(_native.Bucket.get_many)
    get_many_into = _coroutine(_native.Bucket.get_many_into)
    put_many = _coroutine(_native.Bucket.put_many)
    delete_many = _coroutine(_native.Bucket.delete_many)
    stat_many = _coroutine(_native.Bucket.stat_many)
    exists_many = _coroutine(_native.Bucket.exists_many)
    read = _coroutine(_native.Bucket.read)
    read_into = _coroutine(_native.Bucket.read_into)
    read_ranges_into = _coroutine(_native.Bucket.read_ranges_into)
    warm = _coroutine(_native.Bucket.warm)
    pin = _coroutine(_native.Bucket.pin)
    unpin = _coroutine(_native.Bucket.unpin)
    evict = _coroutine(_native.Bucket.evict)

    async def list(
        self, prefix: str = "", *, delimiter: str = "", start_after: str = "", page_size: int = PAGE_ENTRIES
    ) -> AsyncIterator[Entry]:
        """See `Bucket.list`."""
        after: str | None = start_after
        while after is not None:
            entries, after = await _run(self._native.list_page(prefix, delimiter, after, page_size))
            for entry in entries:
                yield Entry._make(entry)

    async def writer(self, key: str, *, if_absent: bool = False, ttl: Time | None = None) -> AsyncWriter:
        """Starts a put whose bytes follow piece by piece."""
        return AsyncWriter(await _run(self._native.writer(key, if_absent, ttl)))


class AsyncWriter:
    """Nothing is visible until `finish`, and dropping the writer abandons the put."""

    write = _coroutine(_native.Writer.write)
    finish = _coroutine(_native.Writer.finish)

    def __init__(self, native: _native.Writer) -> None:
        self._native = native
