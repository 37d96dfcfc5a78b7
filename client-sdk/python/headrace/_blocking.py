"""Calls that wait on the calling thread, without the GIL."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, Self, TypeVar, overload

from . import _native
from ._errors import InvalidError, NoSuchKeyError
from ._files import Reader, Writer
from ._handles import PAGE_ENTRIES, BaseBucket, BaseClient, Entry

if TYPE_CHECKING:
    from ._native import Time

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(method: Callable[Concatenate[Any, P], _native.Call[T]]) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def wait(self: Any, /, *arguments: P.args, **options: P.kwargs) -> T:
        return method(self._native, *arguments, **options).wait()

    return wait


class Client(BaseClient):
    """A handle to a cluster. Threads may share it, and it survives `fork` and pickling."""

    create_bucket = _blocking(_native.Client.create_bucket)
    update_bucket = _blocking(_native.Client.update_bucket)
    list_buckets = _blocking(_native.Client.list_buckets)
    remove_bucket = _blocking(_native.Client.remove_bucket)
    create_token = _blocking(_native.Client.create_token)
    list_tokens = _blocking(_native.Client.list_tokens)
    revoke_token = _blocking(_native.Client.revoke_token)
    s3_credentials = _blocking(_native.Client.s3_credentials)
    status = _blocking(_native.Client.status)
    diagnose = _blocking(_native.Client.diagnose)
    drain_node = _blocking(_native.Client.drain_node)
    cancel_drain = _blocking(_native.Client.cancel_drain)
    forget_node = _blocking(_native.Client.forget_node)
    set_replicas = _blocking(_native.Client.set_replicas)
    refill_etcd = _blocking(_native.Client.refill_etcd)
    add_drive = _blocking(_native.Client.add_drive)
    remove_drive = _blocking(_native.Client.remove_drive)

    def bucket(self, name: str, *, time_limit: Time | None = None) -> Bucket:
        """A handle to a bucket. `time_limit` bounds each whole call, while the client's timeout bounds each step."""
        return Bucket(self, name, time_limit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Bucket(BaseBucket):
    """A namespace of keys. If keys of a batch fail, the exception's `results` has the outcome of each."""

    info = _blocking(_native.Bucket.info)
    get = _blocking(_native.Bucket.get)
    get_into = _blocking(_native.Bucket.get_into)
    put = _blocking(_native.Bucket.put)
    delete = _blocking(_native.Bucket.delete)
    stat = _blocking(_native.Bucket.stat)
    exists = _blocking(_native.Bucket.exists)
    get_many = _blocking(_native.Bucket.get_many)
    get_many_into = _blocking(_native.Bucket.get_many_into)
    put_many = _blocking(_native.Bucket.put_many)
    delete_many = _blocking(_native.Bucket.delete_many)
    stat_many = _blocking(_native.Bucket.stat_many)
    exists_many = _blocking(_native.Bucket.exists_many)
    read = _blocking(_native.Bucket.read)
    read_into = _blocking(_native.Bucket.read_into)
    read_ranges_into = _blocking(_native.Bucket.read_ranges_into)
    warm = _blocking(_native.Bucket.warm)
    pin = _blocking(_native.Bucket.pin)
    unpin = _blocking(_native.Bucket.unpin)
    evict = _blocking(_native.Bucket.evict)

    def list(
        self, prefix: str = "", *, delimiter: str = "", start_after: str = "", page_size: int = PAGE_ENTRIES
    ) -> Iterator[Entry]:
        """The matching keys in order. Those with `delimiter` after the prefix are rolled up, like folders."""
        after: str | None = start_after
        while after is not None:
            entries, after = self._native.list_page(prefix, delimiter, after, page_size).wait()
            yield from map(Entry._make, entries)

    @overload
    def open(self, key: str, mode: Literal["rb"] = "rb") -> Reader: ...
    @overload
    def open(self, key: str, mode: Literal["wb", "xb"], *, ttl: Time | None = None) -> Writer: ...
    def open(self, key: str, mode: str = "rb", *, ttl: Time | None = None) -> Reader | Writer:
        """A binary file: "rb" reads the current version, "wb" stores on close, and "xb" only if the key is free."""
        if mode in ("wb", "xb"):
            return Writer(self, key, mode, ttl)
        if mode != "rb":
            raise InvalidError(f"the mode must be 'rb', 'wb' or 'xb', not {mode!r}; for text use io.TextIOWrapper")
        head = self.stat(key)
        if head is None:
            raise NoSuchKeyError(f"bucket {self.name!r} has no key {key!r}")
        return Reader(self, key, head)
