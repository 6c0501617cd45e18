"""The memory that a training step needs on one device."""

import math
from typing import Any

import jax

from eov_jax.data.packing import RowShape
from eov_jax.model.kernels import is_fused
from eov_jax.train.step import Trainer, accumulation_steps

# Arrays that a layer keeps for its backward pass: of its width, and of its MLP's.
_KEPT_WIDTHS, _KEPT_MLP_WIDTHS = 6, 4
_BACKWARD = 1.5  # what a layer holds while its gradients are taken, over what it had kept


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
        "gradients": trained * (1 + (parts > 1) * size / 4),
        "weight copies": copies * weights * size / 4 + _gathered_layer(trainer, state.trained) * size,
        "activations": rows * _row_activations(trainer, shape),
        "logits": rows * _row_logits(trainer, shape),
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


def _gathered_layer(trainer: Trainer, trained: dict[str, Any]) -> float:
    """FSDP brings one layer together at a time, and its gradient."""
    layer = sum(weight.size for name, weight in trained.items() if name.startswith("decoder.layers.0."))
    return 2 * layer / trainer.mesh.shape["tensor"] * (trainer.mesh.shape["fsdp"] > 1)


def _row_activations(trainer: Trainer, shape: RowShape) -> float:
    model, size, tensor = trainer.model, trainer.dtype.itemsize, trainer.mesh.shape["tensor"]
    encoder, decoder, patches = model.encoder, model.decoder, shape.strips * shape.strip_length

    def scores(heads: int, head_width: int, length: int) -> float:
        """For each position. A fused kernel holds only its mask."""
        return length if is_fused(trainer.compute.kernel, head_width) else size * length * heads / tensor

    def stack(depth: int, positions: int, width: int, mlp_width: int, attention: float) -> float:
        layer = positions * (
            size * (_KEPT_WIDTHS * width + _KEPT_MLP_WIDTHS * mlp_width / tensor) + attention
        )
        others = positions * width * size if trainer.config.remat else layer
        return (depth - 1) * others + _BACKWARD * layer

    patch_scores = scores(encoder.heads, encoder.width // encoder.heads, shape.strip_length)
    token_scores = scores(decoder.heads, decoder.head_width, shape.tokens)
    token_scores += size * 2 * (decoder.heads + decoder.kv_heads) * decoder.head_width / tensor
    text = stack(decoder.depth, shape.tokens, decoder.width, decoder.mlp_width, token_scores)
    depth = encoder.depth if trainer.config.method.train_encoder else 1
    tower = stack(depth, patches, encoder.width, encoder.mlp_width, patch_scores)
    scales = len(encoder.taps) if model.acsa else 0
    acsa = stack(1, patches, scales * encoder.width, 0, scales * patch_scores)
    features = 3 * (1 + len(encoder.taps)) * patches * encoder.width * size  # and what their mergers keep
    return (
        features
        + tower * trainer.config.method.train_encoder
        + (max(text, acsa, tower) if trainer.config.remat else max(text + acsa, tower))
    )


def _row_logits(trainer: Trainer, shape: RowShape) -> float:
    """A chunk's float32 logits and their gradient, and the states that are gathered to make them."""
    decoder, axes = trainer.model.decoder, trainer.mesh.shape
    position = (
        2 * 4 * decoder.vocab_size / axes["tensor"]
        + 2 * axes["fsdp"] * decoder.width * trainer.dtype.itemsize
    )
    return min(trainer.config.batch.loss_chunk, shape.tokens) * position
