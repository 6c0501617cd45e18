"""From each host's lanes to global arrays."""

from collections.abc import Generator
from contextlib import closing

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from eov_jax.data.loader import Cursors, Loader
from eov_jax.data.rows import Batch
from eov_jax.sharding.rules import row_sharding


def own_rows(mesh: Mesh, rows: int) -> list[int]:
    """The rows of the global batch that lie on this host's devices."""
    spans = row_sharding(mesh).addressable_devices_indices_map((rows,)).values()
    return sorted({row for span in spans if span for row in range(rows)[span[0]]})


def device_batches(
    loader: Loader, mesh: Mesh, cursors: Cursors
) -> Generator[tuple[Batch, Cursors], None, None]:
    """Each batch with the cursors that follow it, which are -1 for the lanes of other hosts."""
    lanes, sharding = own_rows(mesh, loader.rows), row_sharding(mesh)

    def to_devices(x: np.ndarray) -> jax.Array:
        return jax.make_array_from_process_local_data(sharding, x, (loader.rows, *x.shape[1:]))

    with closing(loader.batches(lanes, cursors)) as batches:
        for batch, own in batches:
            after = np.full_like(cursors, -1)
            after[lanes] = own
            yield jax.tree.map(to_devices, batch), after


def all_cursors(own: Cursors) -> Cursors:
    return own if jax.process_count() == 1 else multihost_utils.process_allgather(own).max(0)
