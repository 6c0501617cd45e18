"""What the compiler makes of the step on a mesh."""

import math
import re

import jax
import pytest

from eov_jax.config import MeshConfig, TrainConfig
from eov_jax.data.packing import RowShape
from eov_jax.model.network import weight_shapes
from eov_jax.sharding import rules
from eov_jax.sharding.mesh import make_mesh
from eov_jax.train.hardware import named_topology
from eov_jax.train.optimizer import make_optimizer
from eov_jax.train.plan import abstract_trainer
from eov_jax.train.recipe import load_config
from eov_jax.train.start import with_method
from eov_jax.train.step import Trainer
from eov_jax.weights.known import QWEN3_VL_2B
from tests.models import toy_config

# Sizes that no other axis has, so that an array can be told by its shape.
VOCABULARY, ROW, CHUNK = 4096, RowShape(tokens=200, strips=3, strip_length=36), 40
_TOY = toy_config()
MODEL = toy_config(
    encoder=_TOY.encoder.model_copy(update={"depth": 1, "taps": (0,)}),
    decoder=_TOY.decoder.model_copy(update={"vocab_size": VOCABULARY}),
)
WIDTH = MODEL.decoder.width
COLLECTIVE = re.compile(r"= (\(.*?\)|\S+) (all-\w+|all-to-all|reduce-scatter|collective-\w+)(?:-start)?\(")


def shapes_in(text):
    return {tuple(map(int, sizes.split(","))) for sizes in re.findall(r"f32\[([\d,]+)\]", text)}


def faults_of(mesh):
    config = TrainConfig(architecture=MODEL, batch={"rows": 16, "device_rows": 1, "loss_chunk": CHUNK})
    config = config.model_copy(update={"remat": True, "scan_layers": True})
    trainer = Trainer(config, MODEL, make_optimizer(config.optimizer, [4], {}), make_mesh(mesh, MODEL), "cpu")
    state = trainer.abstract_state()
    step = trainer.jit_step().lower(state, trainer.abstract_batch(ROW)).compile()
    for shardings in (step.input_shardings[0][0], step.output_shardings[0]):
        for (path, array), sharding in zip(
            jax.tree.leaves_with_path(state), jax.tree.leaves(shardings), strict=True
        ):
            if array.size > 4 * WIDTH and sharding.is_fully_replicated:
                yield f"replicated: {jax.tree_util.keystr(path)}"
    text = step.as_text()
    for shape in shapes_in(text):
        if VOCABULARY in shape and math.prod(shape) >= VOCABULARY * min(WIDTH, CHUNK):
            yield f"the table or the logits are whole: {shape}"
    # At most one matrix of a layer, a shard of the table, one row, or a chunk of every row travels at once.
    matrix = max(math.prod(shape) for name, shape in weight_shapes(MODEL).items() if "kernel" in name)
    shard = VOCABULARY * WIDTH // (mesh.fsdp * mesh.tensor)
    collectives = COLLECTIVE.findall(text)
    assert {"all-gather", "all-reduce"} <= {kind for _, kind in collectives}
    for result, kind in collectives:
        for shape in shapes_in(result):
            size, is_rows = math.prod(shape), ROW.tokens in shape
            limit = {"all-to-all": shard, "collective-permute": matrix, "all-gather": matrix}.get(kind, shard)
            if size > (ROW.tokens * WIDTH if is_rows else limit):
                yield f"unexpected {kind} of {shape}"


@pytest.mark.parametrize("mesh", [MeshConfig(fsdp=8), MeshConfig(data=2, fsdp=2, tensor=2)], ids=str)
def test_no_large_array_is_whole_and_no_collective_is_unexpected(mesh):
    assert list(faults_of(mesh)) == []


def test_that_check_notices_a_replicated_table(monkeypatch):
    monkeypatch.setattr(rules, "_RULES", ((r"embedding", ()), *rules._RULES))
    faults = "\n".join(faults_of(MeshConfig(fsdp=8)))
    assert all(kind in faults for kind in ("replicated", "are whole", "unexpected all-"))


@pytest.mark.parametrize("topology", ["v5e-8", "v5p-128", "v6e-256"])
def test_the_2b_step_lowers_for_tpus_with_splash(topology):
    config = load_config("2b")
    trainer = abstract_trainer(config, with_method(QWEN3_VL_2B, config), named_topology(topology))
    inputs = trainer.abstract_state(), trainer.abstract_batch(RowShape(4096, 4, 2304))
    text = trainer.jit_step().trace(*inputs).lower(lowering_platforms=("tpu",)).as_text()
    assert set(re.findall(r'kernel_name = "splash_mha_([a-z]+)', text)) == {"fwd", "dq", "dkv"}
    assert f"mhlo.num_partitions = {trainer.mesh.size}" in text
