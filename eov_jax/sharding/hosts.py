"""The hosts of one job. Each runs the same command, and host 0 leads: it alone writes logs and reports."""

import logging

import jax
import numpy as np
from jax.experimental import multihost_utils

from eov_jax.errors import EovError

log = logging.getLogger(__name__)


def join(
    distributed: bool = False,
    coordinator: str | None = None,
    processes: int | None = None,
    process_id: int | None = None,
    timeout: int = 1800,
) -> None:
    """Call before any other use of JAX. Only `distributed` lets JAX ask its surroundings for the cluster."""
    given = [value is not None for value in (coordinator, processes, process_id)]
    if not distributed and not any(given):
        return
    if any(given) if distributed else not all(given):
        raise EovError("give either --distributed, or all of --coordinator, --processes and --process-id")
    # That service would take SIGTERM for itself; training agrees on when to stop through `any_host`.
    jax.config.update("jax_enable_preemption_service", False)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method=None if distributed else "deactivate",
        initialization_timeout=timeout,
    )


def is_leader() -> bool:
    return jax.process_index() == 0


def barrier(name: str) -> None:
    """Returns once every host has come here. `name` says what they wait for."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def any_host(flag: bool) -> bool:
    """Whether any host's flag is set. Every host must ask."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.bool_(flag)).any())
