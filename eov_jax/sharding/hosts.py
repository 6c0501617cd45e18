"""The hosts of one job. Each runs the same command, and host 0 leads: it alone writes logs and reports."""

import logging
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import NoReturn

import jax
import numpy as np
from jax.experimental import multihost_utils

from eov_jax.errors import EovError

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 100  # JAX ends every host once one has been silent this long
_FAREWELL_SECONDS = 30  # and once one has ended without the rest, as on an error of its own
_NOTICE_SECONDS = 60
_BROKEN_LINK = re.compile(r"Gloo|NCCL|coordination.?service", re.IGNORECASE)
_timeout = 1800


def join(
    distributed: bool = False,
    coordinator: str | None = None,
    processes: int | None = None,
    process_id: int | None = None,
    timeout: int = _timeout,
) -> None:
    """Call before any other use of JAX. Only `distributed` lets JAX ask its surroundings for the cluster."""
    given = [value is not None for value in (coordinator, processes, process_id)]
    if not distributed and not any(given):
        return
    if any(given) if distributed else not all(given):
        raise EovError("give either --distributed, or all of --coordinator, --processes and --process-id")
    if coordinator is not None and not re.fullmatch(r".+:\d+", coordinator):
        raise EovError(f"--coordinator {coordinator}: expected HOST:PORT")
    global _timeout
    _timeout = timeout
    # That service would take SIGTERM for itself; training agrees on when to stop through `any_host`.
    jax.config.update("jax_enable_preemption_service", False)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    is_local = coordinator is not None and coordinator.startswith(("127.", "localhost:"))
    try:
        with waiting("to join"):
            jax.distributed.initialize(
                coordinator,
                processes,
                process_id,
                cluster_detection_method=None if distributed else "deactivate",
                coordinator_bind_address=coordinator if is_local else None,
                initialization_timeout=2 * timeout,
                heartbeat_timeout_seconds=min(timeout, _HEARTBEAT_SECONDS),
                shutdown_timeout_seconds=min(timeout, _FAREWELL_SECONDS),
            )
    except ValueError as error:
        raise EovError(f"cannot join the other hosts: {error}") from None
    sys.excepthook = _explain_broken_link


def is_leader() -> bool:
    return jax.process_index() == 0


def barrier(name: str) -> None:
    """Returns once every host has come here. `name` says what they wait for."""
    if jax.process_count() > 1:
        with waiting(name):
            multihost_utils.sync_global_devices(name)


def any_host(flag: bool, name: str = "the next step") -> bool:
    """Whether any host's flag is set. Every host must ask."""
    if jax.process_count() == 1:
        return flag
    with waiting(name):
        return bool(multihost_utils.process_allgather(np.bool_(flag)).any())


@contextmanager
def waiting(name: str) -> Iterator[None]:
    """Reports a long wait for other hosts. A collective cannot be interrupted, so the limit ends us."""
    over, limit = threading.Event(), time.monotonic() + _timeout

    def watch() -> None:
        while not over.wait(min(_NOTICE_SECONDS, limit - time.monotonic())):
            if time.monotonic() >= limit:
                _give_up(f"waited {_timeout} s, the --host-timeout, for the other hosts ({name})")
            log.info("Waiting for the other hosts (%s).", name)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _explain_broken_link(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    if _BROKEN_LINK.search(str(error)):
        _give_up(f"lost contact with another host ({str(error).splitlines()[0][:300]})")
    sys.__excepthook__(kind, error, trace)


def _give_up(cause: str) -> NoReturn:
    """Skips the orderly shutdown, which would wait for the other hosts again."""
    log.error("error: %s. See their logs; the same command resumes from what was saved.", cause)
    os._exit(1)
