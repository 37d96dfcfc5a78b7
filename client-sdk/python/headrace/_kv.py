"""What the KV cache back ends share: their settings, the parts of a key, and taking a failure for a miss."""

import hashlib
import logging
import time
import urllib.parse
from collections.abc import Callable, Sequence
from typing import Any

from . import Client, Error, InvalidError, NoSuchBucketError, TimedOutError, UnavailableError
from ._errors import per_key
from ._handles import CLIENT_SETTINGS

# The arguments of KvBucket.
BUCKET_SETTINGS = ("bucket", "time_limit", *CLIENT_SETTINGS)
LOG_EVERY_SECONDS = 10.0
# Escaping can triple this, and the rest of a key must still fit in 1,024 bytes.
MAX_NAMESPACE_BYTES = 200

logger = logging.getLogger("headrace")


def digest(*facts: object) -> str:
    """A part of a key that stands for `facts`. Their `repr` must be the same in every process."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def namespace_folder(namespace: object) -> str:
    """A namespace as one readable part of a key, so that an operator can list or remove its blocks."""
    if not isinstance(namespace, str) or not 0 < len(namespace.encode()) <= MAX_NAMESPACE_BYTES:
        raise InvalidError(f"`namespace` must be text of 1 to {MAX_NAMESPACE_BYTES} bytes, not {namespace!r}")
    return urllib.parse.quote(namespace, safe="")


class KvBucket:
    """A bucket of KV blocks. An engine can always compute a block again, so no failure may stop or stall it."""

    def __init__(self, bucket: str = "kv", time_limit: float | str = 5.0, **client_options: Any) -> None:
        """Raises on a wrong name, token or TLS setting, which would make every block a miss, but not on an outage."""
        self.client = Client(**client_options)
        self.bucket = self.client.bucket(bucket, time_limit=time_limit)
        self._quiet_until = 0.0
        try:
            self.bucket.info()
        except NoSuchBucketError:
            hint = f"make it with `headrace bucket create {bucket} --immutable`"
            raise NoSuchBucketError(f"there is no bucket {bucket!r} for KV blocks; {hint}") from None
        except (UnavailableError, TimedOutError) as error:
            self._log(error)

    def found(self, count: int, batch: Callable[[], Sequence[Any]]) -> list[bool]:
        """Which keys a batch of `exists` or `delete` answered with True."""
        return [result is True for result in self._results(count, batch)]

    def stored(self, count: int, batch: Callable[[], Sequence[Any]]) -> list[bool]:
        """Which blocks are in the bucket after a batch of puts, whoever put them."""
        return [isinstance(result, bool) for result in self._results(count, batch)]

    def filled(self, sizes: Sequence[int], batch: Callable[[], Sequence[Any]]) -> list[bool]:
        """Which buffers a batch of gets filled. A block of another size is not the one that was meant."""
        return [result == size for result, size in zip(self._results(len(sizes), batch), sizes, strict=True)]

    def succeeds(self, action: Callable[[], object]) -> bool:
        """Whether `action` ran without an error of the cache."""
        try:
            action()
        except Error as error:
            self._log(error)
            return False
        return True

    def _results(self, count: int, batch: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        return per_key(count, batch, self._log)

    def _log(self, error: Exception) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + LOG_EVERY_SECONDS
            logger.warning("KV blocks count as misses: %s", error)
