"""The client of Headrace, a cache on a cluster's NVMe drives.

>>> bucket = headrace.Client().bucket("kv")
>>> bucket.put("greeting", b"hello")
True
>>> bucket.get("greeting") == b"hello"
True
"""

from ._asyncio import AsyncBucket, AsyncClient, AsyncWriter
from ._blocking import Bucket, Client
from ._errors import (
    AlreadyExistsError,
    BufferTooSmallError,
    ClosedError,
    CorruptError,
    DeniedError,
    Error,
    FullError,
    GoneError,
    InternalError,
    InvalidError,
    NoSuchBucketError,
    NoSuchKeyError,
    OriginError,
    OutOfRangeError,
    TimedOutError,
    UnauthenticatedError,
    UnavailableError,
    UnconfirmedError,
    UntrustedError,
)
from ._files import Reader, Writer
from ._handles import Entry
from ._native import Bytes, Head, __version__

__all__ = [
    "AlreadyExistsError",
    "AsyncBucket",
    "AsyncClient",
    "AsyncWriter",
    "Bucket",
    "BufferTooSmallError",
    "Bytes",
    "Client",
    "ClosedError",
    "CorruptError",
    "DeniedError",
    "Entry",
    "Error",
    "FullError",
    "GoneError",
    "Head",
    "InternalError",
    "InvalidError",
    "NoSuchBucketError",
    "NoSuchKeyError",
    "OriginError",
    "OutOfRangeError",
    "Reader",
    "TimedOutError",
    "UnauthenticatedError",
    "UnavailableError",
    "UnconfirmedError",
    "UntrustedError",
    "Writer",
    "__version__",
]
