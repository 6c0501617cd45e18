"""One table of our weights' names in PyTorch, which serves both directions."""

import re
from dataclasses import dataclass

import numpy as np

from eov_jax.config import Family, ModelConfig
from eov_jax.model.network import weight_shapes

HEAD = "lm_head.weight"

_MERGER = {"norm": "norm", "up": "linear_fc1", "down": "linear_fc2"}
_DECODER = {
    "embedding": "embed_tokens.weight",
    "norm": "norm",
    "layers.#.attention_norm": "layers.#.input_layernorm",
    "layers.#.query": "layers.#.self_attn.q_proj",
    "layers.#.key": "layers.#.self_attn.k_proj",
    "layers.#.value": "layers.#.self_attn.v_proj",
    "layers.#.query_norm": "layers.#.self_attn.q_norm",
    "layers.#.key_norm": "layers.#.self_attn.k_norm",
    "layers.#.output": "layers.#.self_attn.o_proj",
    "layers.#.mlp_norm": "layers.#.post_attention_layernorm",
    "layers.#.gate": "layers.#.mlp.gate_proj",
    "layers.#.up": "layers.#.mlp.up_proj",
    "layers.#.down": "layers.#.mlp.down_proj",
}
_QWEN_ENCODER = {
    "patch": "patch_embed.proj",
    "positions": "pos_embed.weight",
    "blocks.#.attention_norm": "blocks.#.norm1",
    "blocks.#.query": "blocks.#.attn.qkv",
    "blocks.#.key": "blocks.#.attn.qkv",
    "blocks.#.value": "blocks.#.attn.qkv",
    "blocks.#.output": "blocks.#.attn.proj",
    "blocks.#.mlp_norm": "blocks.#.norm2",
    "blocks.#.up": "blocks.#.mlp.linear_fc1",
    "blocks.#.down": "blocks.#.mlp.linear_fc2",
}
_IDEFICS_ENCODER = {
    "patch": "embeddings.patch_embedding",
    "positions": "embeddings.position_embedding.weight",
    "norm": "post_layernorm",
    "blocks.#.attention_norm": "encoder.layers.#.layer_norm1",
    "blocks.#.query": "encoder.layers.#.self_attn.q_proj",
    "blocks.#.key": "encoder.layers.#.self_attn.k_proj",
    "blocks.#.value": "encoder.layers.#.self_attn.v_proj",
    "blocks.#.output": "encoder.layers.#.self_attn.out_proj",
    "blocks.#.mlp_norm": "encoder.layers.#.layer_norm2",
    "blocks.#.up": "encoder.layers.#.mlp.fc1",
    "blocks.#.down": "encoder.layers.#.mlp.fc2",
}
# For each part of ours: its prefix in PyTorch and its modules' names there. `#` is an index.
_PARTS: dict[Family, dict[str, tuple[str, dict[str, str]]]] = {
    "qwen3_vl": {
        "encoder": ("model.visual", _QWEN_ENCODER),
        "acsa": ("model.visual.acsa", {}),
        "merger": ("model.visual.merger", _MERGER),
        "deepstack.#": ("model.visual.deepstack_merger_list.#", _MERGER),
        "decoder": ("model.language_model", _DECODER),
    },
    "idefics3": {
        "encoder": ("model.vision_model", _IDEFICS_ENCODER),
        "acsa": ("model.acsa", {}),
        "merger": ("model.connector", {"down": "modality_projection.proj"}),
        "deepstack.#": ("model.deepstack_merger_list.#", _MERGER),
        "decoder": ("model.text_model", _DECODER),
    },
}
_LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias"}
_FUSED_ORDER = ("query", "key", "value")


@dataclass(frozen=True)
class Tensor:
    """A PyTorch tensor: our weights with their outputs first, one after the other, in this shape."""

    parts: tuple[str, ...]
    shape: tuple[int, ...]

    def join(self, params: dict[str, np.ndarray]) -> np.ndarray:
        """Takes its parts out of `params`, so that no weight is held twice."""
        pieces = [_turn(name, params.pop(name)) for name in self.parts]
        return (np.concatenate(pieces) if len(pieces) > 1 else pieces[0]).reshape(self.shape)

    def split(self, value: np.ndarray) -> dict[str, np.ndarray]:
        pieces = np.split(value.reshape(len(value), -1) if value.ndim > 2 else value, len(self.parts))
        return {name: _turn(name, piece) for name, piece in zip(self.parts, pieces, strict=True)}


def torch_name(name: str, family: Family) -> str:
    if name == "decoder.head":
        return HEAD
    index = re.search(r"(?<=\.)\d+(?=\.)", name)
    pattern = name.replace(index[0], "#", 1) if index else name
    part = next(part for part in _PARTS[family] if pattern.startswith(f"{part}."))
    prefix, modules = _PARTS[family][part]
    rest = pattern.removeprefix(f"{part}.")
    module, _, leaf = rest.rpartition(".")
    inner = f"{modules.get(module, module)}.{_LEAVES[leaf]}" if module else modules.get(rest, rest)
    return f"{prefix}.{inner}".replace("#", index[0] if index else "")


def torch_tensors(config: ModelConfig) -> dict[str, Tensor]:
    """Every tensor of this model's PyTorch checkpoint, by its name there."""
    shapes, encoder = weight_shapes(config), config.encoder
    members: dict[str, list[str]] = {}
    for name in shapes:
        members.setdefault(torch_name(name, config.family), []).append(name)
    tensors = {}
    for theirs, parts in members.items():
        if len(parts) > 1:
            parts.sort(key=lambda name: _FUSED_ORDER.index(name.split(".")[-2]))
        outputs, *inputs = shapes[parts[0]][:: -1 if parts[0].endswith(".kernel") else 1]
        if parts[0] == "encoder.patch.kernel":
            frames = [encoder.frames] if config.family == "qwen3_vl" else []
            inputs = [3, *frames, encoder.patch, encoder.patch]
        tensors[theirs] = Tensor(tuple(parts), (outputs * len(parts), *inputs))
    return tensors


def _turn(name: str, value: np.ndarray) -> np.ndarray:
    """A kernel transposed in memory. Band by band, it stays in the cache and takes a third of the time."""
    if not name.endswith(".kernel"):
        return value
    turned = np.empty(value.shape[::-1], value.dtype)
    for row in range(0, len(value), 64):
        turned[:, row : row + 64] = value[row : row + 64].T
    return turned
