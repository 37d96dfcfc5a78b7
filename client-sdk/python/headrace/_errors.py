"""Exceptions, by what the caller does next. Each is also the built-in exception that fits."""

from collections.abc import Callable, Sequence
from typing import Any


class Error(Exception):
    """What failed and what to try. A miss is not an error."""

    results: list[Any] | None = None
    """After a batch: each key's result, or its own exception."""


class InvalidError(Error, ValueError):
    """The call can never succeed as it is."""


class OutOfRangeError(InvalidError):
    """The range starts past the end of the object."""


class BufferTooSmallError(InvalidError):
    """The object does not fit the buffer."""


class ClosedError(InvalidError):
    """The client is closed."""


class NoSuchBucketError(Error, FileNotFoundError):
    """No bucket has this name."""


class NoSuchKeyError(Error, FileNotFoundError):
    """A file was opened on a miss."""


class AlreadyExistsError(Error, FileExistsError):
    """The name is taken."""


class UnauthenticatedError(Error, PermissionError):
    """The token is missing, wrong or revoked."""


class DeniedError(Error, PermissionError):
    """The token lacks the right."""


class UntrustedError(Error, ConnectionError):
    """A node's certificate was refused, or only one side uses TLS."""


class UnavailableError(Error, ConnectionError):
    """No node can serve this now. A write did not take effect, so the call may be repeated."""


class TimedOutError(Error, TimeoutError):
    """The deadline passed. A write may still take effect."""


class UnconfirmedError(Error, ConnectionError):
    """A write was started, but its outcome is unknown."""


class FullError(Error, OSError):
    """There is no room, and nothing may be evicted to make some."""


class CorruptError(Error, OSError):
    """Bytes failed their checksum again and again."""


class GoneError(Error, OSError):
    """The version that was opened has been replaced or evicted."""


class OriginError(Error, OSError):
    """A bucket's origin failed or refused."""


class InternalError(Error, OSError):
    """This process ran out of something, or a node failed in a way that only its operator can fix."""


def of_kind(kind: str, message: str) -> Error:
    """The exception for one of the Rust SDK's kinds of error."""
    exception: type[Error] = globals().get(f"{kind}Error", InternalError)
    return exception(message)


def per_key(
    count: int, batch: Callable[[], Sequence[Any]], on_failure: Callable[[Error], None] = lambda _: None
) -> Sequence[Any]:
    """Runs a batch of `count` keys, and returns each key's result or exception."""
    try:
        return batch()
    except Error as error:
        on_failure(error)
        return error.results or [error] * count
