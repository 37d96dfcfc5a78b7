"""Calls that run in the background, for callers that may neither block nor await."""

from __future__ import annotations

import itertools
import logging
import os
import select
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from ._errors import ClosedError, Error
from ._native import Call, Completions

# Returns the result of a call that has ended, or raises its error.
Outcome = Callable[[], Any]

logger = logging.getLogger("headrace")


class BackgroundCalls:
    """Starts calls, and hands the outcome of each to its callback. One thread runs the callbacks."""

    def __init__(self) -> None:
        self._completions = Completions()
        self._tickets = itertools.count()
        self._running: dict[int, tuple[Call[Any], Callable[[Outcome], None]]] = {}
        # A call cannot be cancelled while another thread starts it.
        self._starting = threading.Lock()
        self._is_closed = False
        self._stop = os.eventfd(0)
        self._thread = threading.Thread(target=self._deliver, name="headrace-callbacks", daemon=True)
        self._thread.start()

    def submit(self, make_call: Callable[[], Call[Any]], on_end: Callable[[Outcome], None]) -> None:
        """If the call cannot be made or started, `on_end` gets that error at once, on this thread."""
        try:
            self._start(make_call(), on_end)
        except Error as error:
            on_end(_failure(error))

    def is_running(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        """Cancels the calls under way, without their callbacks. Afterwards nothing touches their buffers."""
        with self._starting:
            if self._is_closed:
                return
            self._is_closed = True
        os.eventfd_write(self._stop, 1)
        self._thread.join()
        os.close(self._stop)
        while self._running:
            _, (call, _) = self._running.popitem()
            call.cancel()

    def _start(self, call: Call[Any], on_end: Callable[[Outcome], None]) -> None:
        ticket = next(self._tickets)
        with self._starting:
            if self._is_closed:
                raise ClosedError("the client is closed")
            # Before the start, because the call may end at once.
            self._running[ticket] = call, on_end
            try:
                call.start(self._completions, ticket, len(self._running) == 1)
            except Error:
                del self._running[ticket]
                raise

    def _deliver(self) -> None:
        poll = select.poll()
        poll.register(self._completions, select.POLLIN)
        poll.register(self._stop, select.POLLIN)
        while self._stop not in dict(poll.poll()):
            for ticket in self._completions.drain():
                call, on_end = self._running.pop(ticket)
                try:
                    on_end(call.wait)
                except Exception:
                    # If this thread ended, every later call would wait for ever.
                    logger.exception("the callback of a background call failed")


def _failure(error: Error) -> Outcome:
    def outcome() -> NoReturn:
        raise error

    return outcome
