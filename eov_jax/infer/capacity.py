"""How much an engine holds, and every shape that it may compile. Counts are for one lane."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.sharding import Mesh

from eov_jax.config import ModelConfig
from eov_jax.errors import EovError
from eov_jax.model.network import weight_shapes
from eov_jax.sharding.mesh import platform_of
from eov_jax.sharding.rules import ROWS

MAX_SEQUENCE = 16_384
_SMALL_DECODER = 20_000_000  # weights; below this, compiling another shape costs more than padding does


@dataclass(frozen=True)
class Capacity:
    lanes: int
    slots: int  # tokens in the cache
    limit: int  # tokens of a prompt and its answer together
    block: int  # tokens that attention reads at a time
    burst: int  # tokens decoded, at most, before the host hears of them
    chunk: int  # tokens in a row of prefill
    decode_rows: tuple[int, ...]
    prefill_rows: tuple[int, ...]
    strips: tuple[tuple[int, int], ...]  # count and length, the cheapest first

    @property
    def rows(self) -> int:
        return self.decode_rows[-1]

    @property
    def table_width(self) -> int:
        return -(-self.limit // self.block) * self.block


def plan_capacity(
    config: ModelConfig, mesh: Mesh, dtype: Any, strip_length: int, rows: int | None, cache_tokens: int | None
) -> Capacity:
    decoder, on_cpu = config.decoder, platform_of(mesh) == "cpu"
    weights = sum(math.prod(shape) for name, shape in weight_shapes(config).items() if "decoder." in name)
    small = weights < _SMALL_DECODER
    if rows is None:
        rows = 32 if on_cpu else 64
    if cache_tokens is None:
        token_bytes = 2 * decoder.depth * decoder.kv_heads * decoder.head_width * np.dtype(dtype).itemsize
        memory = (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit", 0) // 4 or 400 * 2**20
        fitting = memory * mesh.shape["tensor"] // token_bytes // 1024 * 1024
        cache_tokens = max(min(fitting, rows * (1024 if on_cpu else 4096)), 4096)
    if rows < 1 or cache_tokens < 2:
        raise EovError(f"rows ({rows}) must be at least 1, and cache_tokens ({cache_tokens}) at least 2")
    limit = min(decoder.max_positions, cache_tokens, MAX_SEQUENCE)

    patches = 1024 if on_cpu else 16_384  # encoded at once, unless one picture has more
    lengths = _ladder(256, min(strip_length, limit * config.encoder.merge**2), 2)
    strips = {(count, length) for length in lengths for count in (1, max(patches // length, 1))}
    return Capacity(
        lanes=math.prod(mesh.shape[axis] for axis in ROWS),
        slots=cache_tokens,
        limit=limit,
        block=64 if on_cpu else 512,
        burst=8 if on_cpu else 32,
        chunk=16 if on_cpu else 64,
        decode_rows=_ladder(4, rows, 8) if small else _ladder(1, rows, 2 if on_cpu else 8),
        prefill_rows=(32,) if small else (2, 8, 32),
        strips=tuple(sorted(strips, key=lambda shape: (shape[0] * shape[1], shape[1]))),
    )


def _ladder(first: int, last: int, factor: int) -> tuple[int, ...]:
    return (first, *_ladder(first * factor, last, factor)) if first < last else (last,)
