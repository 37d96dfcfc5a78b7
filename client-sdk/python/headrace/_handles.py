"""What the blocking and the asyncio classes share."""

from __future__ import annotations

import inspect
import os
from typing import TYPE_CHECKING, NamedTuple

from . import _native

if TYPE_CHECKING:
    from ._native import Buffer, Time

PAGE_ENTRIES = 1000


class Entry(NamedTuple):
    """A key with its head, or a rolled-up prefix without one."""

    name: str
    head: _native.Head | None


class BaseClient:
    def __init__(
        self,
        endpoint: str | None = None,
        *,
        token: str | None = None,
        transport: str | None = None,
        timeout: Time | None = None,
        flows: int | None = None,
        zone: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        tls_name: str | None = None,
    ) -> None:
        """Settings that are left out come from HEADRACE_* variables. Nothing is contacted until the first call."""
        self._native = _native.Client(endpoint, token, transport, timeout, flows, zone, tls_ca, tls_name)

    def allocate(self, size: int | str) -> memoryview:
        """Zeroed, registered memory on huge pages. It is freed with its last view."""
        return self._native.allocate(size)

    def register(self, buffer: Buffer) -> None:
        """Lets NICs reach this memory directly, through any view of it. It is held until `unregister` or `close`."""
        self._native.register(buffer)

    def unregister(self, buffer: Buffer) -> bool:
        """Undoes `register`, and returns whether this client had registered exactly this memory."""
        return self._native.unregister(buffer)

    def close(self) -> None:
        """Refuses new calls, and closes the connections once those under way have ended."""
        self._native.close()

    def __repr__(self) -> str:
        return f"headrace.{type(self).__name__}({self._native.endpoint!r})"


# For adapters, which find these among other options.
CLIENT_SETTINGS = tuple(inspect.signature(BaseClient).parameters)


class BaseBucket:
    def __init__(self, client: BaseClient, name: str, time_limit: Time | None) -> None:
        self.name = name
        self._native = _native.Bucket(client._native, name, time_limit)

    def __repr__(self) -> str:
        return f"<headrace.{type(self).__name__} {self.name!r}>"
