"""SIGTERM and Ctrl-C: a request to stop after the step in hand, or at once where nothing is unsaved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Stopped(BaseException):
    """The run was asked to stop, and has saved. Like `KeyboardInterrupt`, it is no error to catch."""


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """A second Ctrl-C does not wait."""
    requested = threading.Event()

    def request(number: int, _: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    with _handling(request):
        yield requested


@contextmanager
def stopping_at_once() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise Stopped("asked to stop. Nothing is lost; the same command resumes.")

    with _handling(stop):
        yield


@contextmanager
def _handling(handler: Callable[[int, object], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()  # no other thread may set a handler
    earlier = {
        number: signal.signal(number, handler) for number in (signal.SIGTERM, signal.SIGINT) if is_main
    }
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, previous)
