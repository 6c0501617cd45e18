"""The three compiled programs: encode pictures, prefill prompts, decode answers. Rows are grouped by lane."""

import os
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from eov_jax.config import ModelConfig
from eov_jax.infer.capacity import Capacity
from eov_jax.infer.sampling import Dials, choose, confidence, constrain
from eov_jax.model.cache import Pool, cached_attention, pool_sharding
from eov_jax.model.compute import Compute, matmul_precision
from eov_jax.model.kernels import choose_kernel
from eov_jax.model.network import Params, VisualTokens, assemble
from eov_jax.prompt.strips import Strips
from eov_jax.sharding.mesh import platform_of
from eov_jax.sharding.rules import replicated, row_sharding
from eov_jax.slis.grammar import Grammar


class Chunks(NamedTuple):
    """Stretches of prompts."""

    ids: Int[Any, "rows chunk"]
    positions: Int[Any, "rows chunk 3"]
    visual_index: Int[Any, "rows chunk"]  # among the lane's visual tokens; -1 for text
    indices: Int[Any, "rows chunk"]  # in the prompt; -1 for padding
    table: Int[Any, "rows limit"]


class Cursor(NamedTuple):
    """Where each answer stands. Its last token is not in the cache yet."""

    last: Int[Any, " rows"]
    last_but_one: Int[Any, " rows"]
    index: Int[Any, " rows"]
    position: Int[Any, " rows"]
    state: Int[Any, " rows"]  # of the grammar
    room: Int[Any, " rows"]  # tokens that it may still take; 0 once it has ended, and for padding


class Rows(NamedTuple):
    cursor: Cursor
    dials: Dials
    draws: Float[Any, "rows burst"]
    table: Int[Any, "rows limit"]


class Burst(NamedTuple):
    tokens: Int[Any, "rows burst"]  # -1 past the last
    confidences: Float[Any, "rows burst"]
    states: Int[Any, " rows"]


class Programs:
    def __init__(self, config: ModelConfig, mesh: Mesh, capacity: Capacity, dtype: Any, end_id: int) -> None:
        self._config, self._capacity, self._dtype, self._end_id = config, capacity, dtype, end_id
        self._compute = Compute(mesh, choose_kernel(platform_of(mesh), dtype.name))
        pools = pool_sharding(mesh)
        self.encode = jax.jit(self._encode, out_shardings=row_sharding(mesh))
        self.prefill = jax.jit(self._prefill, donate_argnums=1, out_shardings=pools)
        self.decode = jax.jit(self._decode, donate_argnums=1, out_shardings=(pools, replicated(mesh)))

    @property
    def visual_shape(self) -> tuple[int, int, int]:
        """The same whatever was encoded, so that prefill's shapes do not multiply with the encoder's."""
        patches = max(count * length for count, length in self._capacity.strips)
        return self._capacity.lanes, patches // self._config.encoder.merge**2, self._config.decoder.width

    def _encode(self, params: Params, strips: Strips) -> VisualTokens:
        network = assemble(self._config, params)
        with matmul_precision(self._dtype):
            features = network.encoder(strips, self._compute)
            visual = network.visual_tokens(features, strips.segments, self._compute)
        lanes, room, width = self.visual_shape
        by_lane = (tokens.reshape(lanes, -1, width) for tokens in visual)
        return [jnp.pad(tokens, ((0, 0), (0, room - tokens.shape[1]), (0, 0))) for tokens in by_lane]

    def _prefill(self, params: Params, pools: list[Pool], visual: VisualTokens, chunks: Chunks) -> list[Pool]:
        network = assemble(self._config, params)
        ids, visual_index = (x.reshape(self._capacity.lanes, -1) for x in (chunks.ids, chunks.visual_index))
        embedded = network.embed(ids, visual, visual_index, self._compute)
        x, deepstack = jax.tree.map(lambda states: states.reshape(*chunks.ids.shape, -1), embedded)
        attend = partial(
            cached_attention, table=chunks.table, indices=chunks.indices, block=self._capacity.block
        )
        with matmul_precision(self._dtype):
            return network.decoder(x, chunks.positions, attend, self._compute, deepstack, pools)[1]

    def _decode(
        self, params: Params, pools: list[Pool], grammar: Grammar | None, rows: Rows, steps: int, until: int
    ) -> tuple[list[Pool], Burst]:
        """Runs for `steps` tokens, or until only `until` rows are unfinished."""
        decoder, slis = assemble(self._config, params).decoder, self._config.slis

        def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            step, pools, cursor, tokens, confidences = carry
            live = cursor.room > 0
            indices = jnp.where(live, cursor.index, -1)[:, None]
            attend = partial(cached_attention, table=rows.table, indices=indices, block=self._capacity.block)
            positions = jnp.tile(cursor.position[:, None, None], 3)
            x = decoder.embedding[...][cursor.last[:, None]]
            with matmul_precision(self._dtype):
                hidden, pools = decoder(x, positions, attend, self._compute, caches=pools)
                logits = decoder.logits(hidden[:, 0])
            state = cursor.state
            allowed = constrain(logits, grammar, state, cursor.last_but_one) if grammar else logits
            token = choose(allowed, rows.dials, rows.draws[:, step])
            if grammar:
                state = jnp.where(live, grammar.transitions[state, grammar.classes[token]], state)
            room = jnp.where(live & (token != self._end_id), cursor.room - 1, 0)
            cursor = Cursor(token, cursor.last, cursor.index + 1, cursor.position + 1, state, room)
            tokens = tokens.at[:, step].set(jnp.where(live, token, -1))
            confidences = confidences.at[:, step].set(
                confidence(logits, token, slis.first_id if slis else None)
            )
            return step + 1, pools, cursor, tokens, confidences

        def goes_on(carry: tuple[Any, ...]) -> Array:
            return (carry[0] < steps) & ((carry[2].room > 0).sum() > until)

        start = 0, pools, rows.cursor, jnp.full(rows.draws.shape, -1, jnp.int32), jnp.zeros_like(rows.draws)
        _, pools, cursor, tokens, confidences = jax.lax.while_loop(goes_on, advance, start)
        return pools, Burst(tokens, confidences, cursor.state)


# Models of one architecture, such as a run's at each evaluation, share what is compiled.
programs_for = lru_cache(maxsize=8)(Programs)


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache under the user's cache folder, unless the user has set one up."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "eov_jax" / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        compilation_cache.reset_cache()  # JAX decides at its first compilation whether it has a cache
