"""Turning SIGTERM and Ctrl-C into a request to stop after the step in hand."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from eov_jax.errors import EovError


class Stopped(EovError):
    """The run was asked to stop, and has saved its progress."""


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    requested = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield requested
        return

    def request(number: int, _: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    earlier = {number: signal.signal(number, request) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield requested
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
