"""Earth-OneVision, whole.

    strips -> encoder -> taps, last layer
    last layer + ACSA -> merger -> visual tokens among the text -> decoder -> logits
    each tap -> its DeepStack merger -> added after one of the decoder's first layers

Weights travel as a flat dict by name, and `assemble` makes the network of them inside a pure function.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from eov_jax.config import ModelConfig
from eov_jax.model.acsa import Acsa
from eov_jax.model.attention import Keys, Queries, Visibility, attention
from eov_jax.model.compute import Compute, Hidden
from eov_jax.model.decoder import Decoder
from eov_jax.model.encoder import Encoder, Features
from eov_jax.model.mergers import LinearMerger, MlpMerger

Params = dict[str, Any]
# The main merger's tokens, then those of each DeepStack merger.
VisualTokens = Sequence[Float[Array, "rows visual_tokens width"]]


class Tokens(NamedTuple):
    ids: Int[Any, "rows length"]
    positions: Int[Any, "rows length 3"]
    visual_index: Int[Any, "rows length"]  # among the row's visual tokens; -1 for text
    segments: Int[Any, "rows length"]  # one number for each example; 0 is padding
    branches: Int[Any, "rows length"]  # 0 for an example's shared prefix


class Network(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        taps = config.encoder.taps if config.deepstack else ()
        self.encoder = Encoder(config)
        self.acsa = Acsa(config.acsa, config.encoder) if config.acsa else None
        self.merger = (
            MlpMerger(config, norm_block=False) if config.family == "qwen3_vl" else LinearMerger(config)
        )
        self.deepstack = nnx.List(MlpMerger(config, norm_block=True) for _ in taps)
        self.decoder = Decoder(config)

    def __call__(self, visual: VisualTokens, tokens: Tokens, compute: Compute) -> Hidden:
        """The decoder's last state for packed rows, with no cache."""
        visibility = Visibility(tokens.segments, tokens.branches)

        def attend(q: Queries, k: Keys, v: Keys, _: None) -> tuple[Queries, None]:
            return attention(q, k, v, visibility, compute), None

        x, deepstack = self.embed(tokens.ids, visual, tokens.visual_index, compute)
        return self.decoder(x, tokens.positions, attend, compute, deepstack)[0]

    def visual_tokens(
        self, features: Features, segments: Int[Array, "strips patches"], compute: Compute
    ) -> VisualTokens:
        """The trained half of vision, strip by strip."""
        last = features.last
        if self.acsa is not None:

            def fuse(acsa: Acsa, last: Hidden, _: None) -> tuple[Hidden, None]:
                return acsa(Features(last, features.taps), Visibility(segments), compute), None

            last, _ = compute.run_layers(fuse, [self.acsa], last, [None])
            compute.observe("acsa", last)
        return [
            self.merger(last),
            *(merge(tap) for merge, tap in zip(self.deepstack, features.taps, strict=False)),
        ]

    def embed(
        self,
        ids: Int[Array, "rows length"],
        visual: VisualTokens,
        visual_index: Int[Array, "rows length"],
        compute: Compute,
    ) -> tuple[Hidden, list[Hidden]]:
        """The decoder's input with the visual tokens in place, and what DeepStack adds at the same places."""
        # Each device looks up its part of the width for its `data` group, so the table is never gathered.
        x = self.decoder.embedding[...][compute.laid_out(ids, PartitionSpec("data"))]
        x = compute.by_rows(compute.laid_out(x, PartitionSpec("data", None, "fsdp")))
        if not visual:
            return x, []
        is_visual = visual_index[..., None] >= 0
        main, *deep = (jax.vmap(lambda row, index: row[index])(tokens, visual_index) for tokens in visual)
        return jnp.where(is_visual, main, x), [jnp.where(is_visual, tokens, 0) for tokens in deep]


def weight_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    return dict(_structure(config)[1])


def assemble(config: ModelConfig, params: Params) -> Network:
    """A weight that `params` lacks stays a declaration, so that a part can run with only its own weights."""
    tree, shapes = _structure(config)
    declared = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    return jax.tree.unflatten(tree, [params.get(name, declared[name]) for name in shapes])


@cache
def _structure(config: ModelConfig) -> tuple[Any, dict[str, tuple[int, ...]]]:
    leaves, tree = jax.tree.flatten_with_path(Network(config))
    # The last step of each path leads from the `nnx.Param` to its value.
    return tree, {
        jax.tree_util.keystr(path[:-1], simple=True, separator="."): leaf.shape for path, leaf in leaves
    }
