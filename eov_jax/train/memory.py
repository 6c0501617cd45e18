"""The memory that a training step needs on one device."""

import math
from typing import Any

import jax

from eov_jax.data.packing import RowShape
from eov_jax.model.kernels import is_fused
from eov_jax.train.step import Trainer, accumulation_steps

# Arrays that a layer keeps for its backward pass: of its width, and of its MLP's.
_KEPT_WIDTHS, _KEPT_MLP_WIDTHS = 6, 4


def estimate_memory(trainer: Trainer, shape: RowShape) -> dict[str, int]:
    """Bytes by kind. Weights, optimiser state and batch are exact; the rest depends on the compiler."""
    state, size = trainer.abstract_state(), trainer.dtype.itemsize
    trained, weights = _bytes(state.trained), _bytes((state.trained, state.frozen))
    parts = accumulation_steps(trainer.config, trainer.mesh)
    rows = trainer.config.batch.rows // (trainer.mesh.shape["data"] * trainer.mesh.shape["fsdp"] * parts)
    copies = (size != 4) + trainer.config.scan_layers  # cast for computing, and stacked for scanning
    kinds = {
        "weights": weights,
        "optimizer": _bytes(state.optimizer),
        "batch": _bytes(trainer.abstract_batch(shape)),
        # Unrolled, a part's gradients join the sum one by one; a scan holds them all.
        "gradients": trained * (1 + (parts > 1) * trainer.config.scan_layers * size / 4),
        "weight copies": copies * weights * size / 4 + _gathered_weights(trainer, state.trained) * size,
        "activations": rows * _row_activations(trainer, shape),
        "logits": rows * _row_logits(trainer, shape) + 2 * _bytes(state.trained["decoder.embedding"]),
    }
    return {kind: round(value) for kind, value in kinds.items()}


def compiled_memory(trainer: Trainer, shape: RowShape) -> int:
    """XLA's own figure, from compiling the step for the trainer's devices."""
    step = trainer.jit_step().lower(trainer.abstract_state(), trainer.abstract_batch(shape)).compile()
    sizes = step.memory_analysis()
    results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + results


def _bytes(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _kept_layers(trainer: Trainer, depth: int, unrolled: int) -> int:
    """Those that hold their activations until the backward pass. XLA on the CPU recomputes only in a scan."""
    if not trainer.config.remat:
        return depth
    if trainer.platform != "cpu":
        return 0
    return unrolled if trainer.config.scan_layers and depth > unrolled + 1 else depth


def _kept_decoder_layers(trainer: Trainer) -> int:
    model = trainer.model
    return _kept_layers(trainer, model.decoder.depth, model.deepstack * len(model.encoder.taps))


def _gathered_weights(trainer: Trainer, trained: dict[str, Any]) -> float:
    """FSDP brings a layer together to use it. It stays so as long as its activations, as the mergers do."""

    def count(*prefixes: str) -> int:
        return sum(weight.size for name, weight in trained.items() if name.startswith(prefixes))

    layers = 2 + _kept_decoder_layers(trainer)  # the layer in hand has its gradient too
    gathered = layers * count("decoder.layers.0.") + count("merger.", "deepstack.")
    return gathered / trainer.mesh.shape["tensor"] * (trainer.mesh.shape["fsdp"] > 1)


def _row_activations(trainer: Trainer, shape: RowShape) -> float:
    model, size, tensor = trainer.model, trainer.dtype.itemsize, trainer.mesh.shape["tensor"]
    encoder, decoder, patches = model.encoder, model.decoder, shape.strips * shape.strip_length
    taps = len(encoder.taps)

    def scores(heads: int, head_width: int, length: int) -> float:
        """For each position. A fused kernel holds only its mask."""
        return length if is_fused(trainer.compute.kernel, head_width) else size * length * heads / tensor

    def layer(positions: int, width: int, mlp_width: int, attention: float) -> float:
        return positions * (size * (_KEPT_WIDTHS * width + _KEPT_MLP_WIDTHS * mlp_width / tensor) + attention)

    patch_scores = scores(encoder.heads, encoder.width // encoder.heads, shape.strip_length)
    projections = size * 2 * (decoder.heads + decoder.kv_heads) * decoder.head_width / tensor
    token_scores = scores(decoder.heads, decoder.head_width, shape.tokens)
    text = layer(shape.tokens, decoder.width, decoder.mlp_width, token_scores + projections)
    block = layer(patches, encoder.width, encoder.mlp_width, patch_scores)
    scale = patches * (4 * encoder.width * size + patch_scores) if model.acsa else 0  # of ACSA

    held = 3 * (1 + taps) * patches * encoder.width * size  # the features, and what their mergers keep
    held += _kept_layers(trainer, 1, 1) * taps * scale + _kept_decoder_layers(trainer) * text
    held += decoder.depth * shape.tokens * decoder.width * size
    # The layer in hand has its cotangents too. A frozen encoder is done before anything is held.
    if not trainer.config.method.train_encoder:
        return max(held + 2 * max(text, scale), 2 * block)
    held += (
        _kept_layers(trainer, encoder.depth, taps) * block + encoder.depth * patches * encoder.width * size
    )
    return held + 2 * max(text, scale, block)


def _row_logits(trainer: Trainer, shape: RowShape) -> float:
    """A chunk's float32 logits and their gradient, and the states that are gathered to make them."""
    decoder, axes = trainer.model.decoder, trainer.mesh.shape
    states = 2 * axes["fsdp"] * decoder.width * trainer.dtype.itemsize
    return min(trainer.config.batch.loss_chunk, shape.tokens) * (
        3 * 4 * decoder.vocab_size / axes["tensor"] + states
    )
