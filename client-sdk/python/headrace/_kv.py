"""What the KV cache back ends share: their settings, and taking a failure for a miss."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from . import Client, NoSuchBucketError, TimedOutError, UnavailableError
from ._errors import per_key

LOG_EVERY_SECONDS = 10.0

logger = logging.getLogger("headrace")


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

    def _results(self, count: int, batch: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        return per_key(count, batch, self._log)

    def _log(self, error: Exception) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + LOG_EVERY_SECONDS
            logger.warning("KV blocks count as misses: %s", error)
