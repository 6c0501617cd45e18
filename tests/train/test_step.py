"""However examples are shared, packed, split or sharded, the step is that of the examples one by one."""

from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from eov_jax.config import MeshConfig, OptimizerConfig, TrainConfig
from eov_jax.data.examples import Conversation, Example
from eov_jax.data.packing import RowShape, segments_of
from eov_jax.data.rows import MODALITIES, build_row, stack_rows
from eov_jax.data.stream import Visit
from eov_jax.data.tasks.names import TASKS
from eov_jax.data.views import View
from eov_jax.model.compute import Compute
from eov_jax.model.network import weight_shapes
from eov_jax.prompt.messages import Message
from eov_jax.prompt.prompter import Prompter
from eov_jax.sensors.media import Media
from eov_jax.sensors.scene import open_scene
from eov_jax.sharding.mesh import make_mesh, single_device_mesh
from eov_jax.sharding.rules import row_sharding, shard_weight
from eov_jax.slis.shapes import Shape
from eov_jax.train.loss import response_loss
from eov_jax.train.optimizer import learning_rate, make_optimizer
from eov_jax.train.recipe import load_config
from eov_jax.train.start import initial_params, new_rows, starting_model, with_method
from eov_jax.train.step import Trainer
from eov_jax.weights.folder import open_model, save_model
from eov_jax.weights.known import QWEN3_VL_2B
from tests.models import FAMILIES, random_params, toy_config, toy_tokenizer

MODEL = toy_config()
PROMPTER = Prompter(MODEL, toy_tokenizer())
SHAPE = RowShape(tokens=288, strips=2, strip_length=PROMPTER.strip_length)


def visits():
    """Eight conversations: about two unequal pictures, a video and no picture at all."""
    rng = np.random.default_rng(0)

    def visit(media, *answers):
        scene = open_scene(media)
        turns = [
            (Message("user", (f"Q{n}?",)), Message("assistant", (one,))) for n, one in enumerate(answers)
        ]
        conversations = tuple(Conversation("vqa", messages) for messages in turns)
        return Visit("test", scene, [Example(View.whole(scene.size), conversations)])

    def noise(*shape, **described):
        return [Media(content=rng.integers(0, 256, shape, np.uint8), **described)]

    return [
        visit(noise(16, 24, 3), "a", "long " * 9, Shape("ship", "box", (1, 2, 9, 9))),
        visit(noise(8, 16, 3, sensor="natural"), "b", "cd"),
        visit(noise(4, 8, 16, 3, fps=2), "moves", "left"),
        visit([], "no picture"),
    ]


def batch_of(rows, prompter=PROMPTER):
    return stack_rows([build_row(row, SHAPE, prompter) for row in [*rows, *[[]] * (8 - len(rows))]])


def shared(prompter=PROMPTER):
    return [segments_of(visit, prompter, SHAPE.tokens) for visit in visits()]


def packed(prompter=PROMPTER):
    first, second, video, text = shared(prompter)
    return batch_of([first + second, text + video], prompter)


def separate():
    alone = [
        replace(visit, examples=[replace(visit.examples[0], conversations=(one,))])
        for visit in visits()
        for one in visit.examples[0].conversations
    ]
    return batch_of([segments_of(visit, PROMPTER, SHAPE.tokens) for visit in alone])


def trainer_of(mesh=None, model=MODEL, **changes):
    settings = {
        "architecture": model,
        "method": {"train_encoder": True},
        "batch": {"loss_chunk": 16},
    } | changes
    config = TrainConfig(**settings)
    return Trainer(
        config, model, make_optimizer(config.optimizer, [4], {}), mesh or single_device_mesh(), "cpu"
    )


def state_of(trainer):
    params = random_params(trainer.model)
    return trainer.new_state({name: shard_weight(name, params[name], trainer.mesh) for name in params})


def gradient_function(trainer):
    function, state = jax.jit(trainer.gradients), state_of(trainer)
    return lambda batch: jax.device_get(function(state, jax.device_put(batch, row_sharding(trainer.mesh))))


@cache
def plain():
    return gradient_function(trainer_of())


def assert_equals_separate(result, tolerance=2e-5):
    (gradients, totals), (expected, expected_totals) = result, plain()(separate())
    np.testing.assert_allclose(totals.losses, expected_totals.losses, rtol=tolerance)
    np.testing.assert_array_equal(totals.supervised, expected_totals.supervised)
    for name, value in expected.items():
        np.testing.assert_allclose(
            gradients[name], value, atol=tolerance * max(abs(value).max(), 0.01), err_msg=name
        )


def test_branches_equal_separate_examples_in_loss_and_gradient():
    batch = batch_of(shared())
    assert batch.tokens.branches.max() == 3 and batch.counts[:, 1].sum() < separate().counts[:, 1].sum()
    assert_equals_separate(plain()(batch))


def test_packed_equals_unpacked():
    assert packed().strips.segments[0, 0].max() == 2, "two pictures should share a strip"
    assert_equals_separate(plain()(packed()))


def test_one_samples_pixels_change_no_other_samples_loss():
    batch = packed()
    changed = jax.tree.map(np.copy, batch)
    changed.strips.pixels[batch.strips.segments == 2] ^= 255
    before, after = (plain()(one)[1].losses[TASKS.index("vqa")] for one in (batch, changed))
    assert [MODALITIES[index] for index in np.flatnonzero(before != after)] == ["natural", "video"]


def test_eight_devices_equal_one():
    mesh = make_mesh(MeshConfig(data=2, fsdp=2, tensor=2), MODEL)
    assert_equals_separate(gradient_function(trainer_of(mesh))(packed()))


def test_accumulated_and_rematerialised_equals_whole():
    trainer = trainer_of(batch={"device_rows": 2}, remat=True)
    assert_equals_separate(gradient_function(trainer)(separate()))


def test_scanned_layers_equal_unrolled_and_bfloat16_stays_near():
    encoder = MODEL.encoder.model_copy(update={"depth": 5})
    model = toy_config(encoder=encoder, decoder=MODEL.decoder.model_copy(update={"depth": 5}))
    unrolled = gradient_function(trainer_of(model=model, method={}))(packed())[0]
    for precision, tolerance in (("float32", 1e-5), ("bfloat16", 0.1)):
        trainer = trainer_of(model=model, method={}, scan_layers=True, remat=True, precision=precision)
        scanned = gradient_function(trainer)(packed())[0]
        assert all(value.dtype == np.float32 for value in scanned.values())
        assert optax.tree.norm(optax.tree.sub(scanned, unrolled)) < tolerance * optax.tree.norm(unrolled)


def test_the_chunked_loss_equals_cross_entropy_over_real_tokens():
    rng = np.random.default_rng(0)
    hidden, table = rng.standard_normal((3, 21, 8), np.float32), rng.standard_normal((40, 8), np.float32)
    targets = np.where(rng.random((3, 21)) < [[0.0], [0.3], [1.0]], rng.integers(0, 33, (3, 21)), -1)

    def whole(hidden, table):
        losses = optax.softmax_cross_entropy_with_integer_labels(hidden @ table[:33].T, targets.clip(0))
        return 0.7 * (losses * (targets >= 0)).sum(), losses * (targets >= 0)

    def chunked(hidden, table):
        total, losses = response_loss(hidden, table, jnp.asarray(targets), 33, 8, Compute())
        return 0.7 * total, losses

    found, expected = (
        jax.jit(jax.value_and_grad(f, (0, 1), has_aux=True))(hidden, table) for f in (chunked, whole)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5), found, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_untrained_additions_change_nothing(family, tmp_path):
    stock = toy_config(family, slis=False, acsa=False, deepstack=family == "qwen3_vl")
    save_model(tmp_path / "stock", stock, toy_tokenizer(family, False), random_params(stock))
    stored, config = open_model(tmp_path / "stock"), TrainConfig(init_from="stock")
    model, _ = starting_model(config, stored, list)
    params = initial_params(config, model, stored, single_device_mesh())
    assert model.acsa and model.deepstack and new_rows(model, stock)["acsa.query.kernel"] == 0
    prompter = Prompter(stock, stored.tokenizer)
    batch = batch_of([segments_of(visits()[1], prompter, SHAPE.tokens)], prompter)

    # Over the old tokens alone, since the new ones take their share of the softmax.
    extended = trainer_of(model=model.model_copy(update={"token_count": stock.token_count}))
    before = jax.jit(trainer_of(model=stock).loss)(random_params(stock), batch)[0]
    assert float(jax.jit(extended.loss)(params, batch)[0]) == pytest.approx(float(before), rel=1e-6)


def test_the_frozen_encoder_stays_bit_identical_while_every_other_weight_moves():
    model = toy_config(decoder=MODEL.decoder.model_copy(update={"depth": 4}))  # a layer after every tap's
    trainer = trainer_of(model=model, method={}, optimizer={"weight_decay": 0})
    state = trainer.jit_step()(state_of(trainer), packed())[0]
    after = state.trained | state.frozen
    for name, before in random_params(model).items():
        assert (after[name] == before).all() == name.startswith("encoder."), name
    assert not any("encoder" in str(path) for path, _ in jax.tree.leaves_with_path(state.optimizer))


def test_each_stage_warms_up_and_decays_and_new_rows_learn_faster():
    settings = OptimizerConfig(learning_rate=1.0, warmup=0.1, new_rate_factor=10)
    rates = np.array([learning_rate(settings, [20, 40])(step) for step in range(60)])
    assert rates[:20].argmax() == 2 and rates[20:].argmax() == 4 and rates.max() == 1
    assert 0 < rates[19] < 0.02 and 0 < rates[59] < 0.02
    optimizer, params = (
        make_optimizer(settings, [1], {"table": 2}),
        {"table": jnp.ones((3, 2)), "old": jnp.ones(2)},
    )
    updates = optimizer.update(params, optimizer.init(params), params)[0]
    np.testing.assert_allclose(updates["table"][:, 0] / updates["old"][0], [1, 1, 10], rtol=1e-5)


def test_muon_equals_optaxs_on_matrices_of_shared_and_other_shapes():
    rng = np.random.default_rng(0)
    shapes = {"a.kernel": (8, 24), "b.kernel": (8, 24), "c.kernel": (16, 4)}
    steps = [{name: jnp.float32(rng.normal(size=shape)) for name, shape in shapes.items()} for _ in range(3)]
    settings = OptimizerConfig(
        kernels="muon", learning_rate=1, final_rate=1, warmup=0, weight_decay=0, clip_norm=1e9
    )
    ours, state = (optimizer := make_optimizer(settings, [3], {})).update, optimizer.init(steps[0])
    # Optax corrects the momentum's bias and we do not, so it is given ours and asked for none.
    momentum, theirs = optax.trace(settings.beta1, nesterov=True), optax.contrib.scale_by_muon(beta=0.0)
    traces = momentum.init(steps[0])
    for gradients in steps:
        found, state = ours(gradients, state, gradients)
        directions, traces = momentum.update(gradients, traces)
        for name, direction in directions.items():
            expected = theirs.update(direction, theirs.init(direction))[0]
            np.testing.assert_allclose(found[name], -0.2 * max(shapes[name]) ** 0.5 * expected, atol=1e-4)


def test_the_2b_step_traces_on_abstract_inputs():
    assert sum(map(np.prod, weight_shapes(QWEN3_VL_2B).values())) == 2_127_532_032
    config = load_config("2b")
    model = with_method(QWEN3_VL_2B, config)
    optimizer = make_optimizer(config.optimizer, [9, 9], new_rows(model, QWEN3_VL_2B))
    trainer = Trainer(config, model, optimizer, make_mesh(config.mesh, model), "cpu")
    state, batch = trainer.abstract_state(), trainer.abstract_batch(RowShape(4096, 4, 2304))
    after = jax.eval_shape(trainer.step, state, batch)[0]
    assert jax.tree.map(jnp.shape, after) == jax.tree.map(jnp.shape, state)
    assert sum(weight.size for weight in state.frozen.values()) == 306_242_560
