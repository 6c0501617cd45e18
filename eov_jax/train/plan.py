"""Whether a run fits its hardware and how long it takes, from shapes alone."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import combinations
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

from eov_jax.config import ModelConfig, TrainConfig
from eov_jax.data.packing import RowShape
from eov_jax.data.rows import COUNTS
from eov_jax.errors import EovError
from eov_jax.prompt.prompter import Prompter
from eov_jax.prompt.strips import strip_length
from eov_jax.sharding.mesh import AXES, make_mesh, mesh_shape
from eov_jax.train.corpus import Corpus, sample_counts
from eov_jax.train.flops import step_flops
from eov_jax.train.hardware import Topology, compiler_devices
from eov_jax.train.memory import compiled_memory, estimate_memory
from eov_jax.train.optimizer import make_optimizer
from eov_jax.train.recipe import with_changes
from eov_jax.train.start import starting_model, with_method
from eov_jax.train.step import Trainer, accumulation_steps
from eov_jax.weights.folder import open_description
from eov_jax.weights.known import PUBLISHED

log = logging.getLogger(__name__)

# What a row is taken to hold when no data is given.
_VISUAL_SHARE, _SUPERVISED_SHARE = 0.5, 0.25


@dataclass(frozen=True)
class Plan:
    topology: str
    devices: int
    mesh: dict[str, int]
    row: dict[str, int]
    accumulation_steps: int
    memory: dict[str, int]  # estimated bytes of one device, by kind
    bytes_per_device: int
    compiled: bool  # whether `bytes_per_device` is the compiler's figure, or the sum of `memory`
    usable_bytes: int
    fits: bool
    remedy: list[str]  # settings with which it would fit
    sampled: bool  # whether rows were packed from real data, or assumed
    flops_per_step: float
    utilisation: float
    seconds_per_step: float | None  # None on a device whose speed is not known
    steps: int | None  # None if that depends on data that was not given
    hours: float | None
    chip_hours: float | None

    def to_json(self) -> dict[str, Any]:
        return {"version": 1, **asdict(self)}


class _Work(NamedTuple):
    model: ModelConfig
    shape: RowShape
    row_counts: dict[str, float]  # in a mean row, as `step_flops` takes them
    steps: int | None


def make_plan(config: TrainConfig, topology: Topology, utilisation: float, compiles: bool = True) -> Plan:
    """With `compiles`, memory is the compiler's own figure wherever the topology can be compiled for."""
    sampled = bool(config.sources or config.simulated_scenes)
    model, shape, counts, steps = _sampled_work(config) if sampled else _assumed_work(config)
    trainer = abstract_trainer(config, model, topology)
    memory = estimate_memory(trainer, shape)
    exact = _compiled(config, model, topology, shape) if compiles else None
    total = exact or sum(memory.values())
    fits = total <= topology.memory
    flops = config.batch.rows * step_flops(model, config.method.train_encoder, **counts)
    seconds = flops / (utilisation * topology.flops * topology.devices) if topology.flops else None
    hours = seconds * steps / 3600 if seconds and steps else None
    # Where the compiler needs more than was estimated, a remedy must save that much more.
    room = topology.memory * min(sum(memory.values()) / total, 1)
    return Plan(
        topology=topology.name,
        devices=topology.devices,
        mesh=dict(trainer.mesh.shape),
        row=shape._asdict(),
        accumulation_steps=accumulation_steps(config, trainer.mesh),
        memory=memory,
        bytes_per_device=total,
        compiled=bool(exact),
        usable_bytes=topology.memory,
        fits=fits,
        remedy=[] if fits else _remedy(trainer, topology, shape, room),
        sampled=sampled,
        flops_per_step=flops,
        utilisation=utilisation,
        seconds_per_step=seconds,
        steps=steps,
        hours=hours,
        chip_hours=hours and hours * topology.devices,
    )


def abstract_trainer(config: TrainConfig, model: ModelConfig, topology: Topology) -> Trainer:
    axes = mesh_shape(config.mesh, model, topology.devices, topology.slices)
    return _trainer(config, model, AbstractMesh(axes, AXES, (AxisType.Auto,) * 3), topology.platform)


def _trainer(config: TrainConfig, model: ModelConfig, mesh: Mesh | AbstractMesh, platform: str) -> Trainer:
    return Trainer(config, model, make_optimizer(config.optimizer, [1], {}), mesh, platform)


def _sampled_work(config: TrainConfig) -> _Work:
    stored = open_description(config.init_from) if config.init_from else None
    base = stored.config if stored else config.architecture
    assert base is not None
    corpus = Corpus(config, config.sensors or base.sensors)
    model, tokenizer = starting_model(config, stored, corpus.texts)
    stages = corpus.plan(Prompter(model, tokenizer))
    lengths = [len(stage.steps) for stage in stages]
    means = np.average([sample_counts(stage.loader) for stage in stages], 0, lengths)
    return _Work(
        model, stages[0].loader.shape, dict(zip(COUNTS[1:], means[1:].tolist(), strict=True)), sum(lengths)
    )


def _assumed_work(config: TrainConfig) -> _Work:
    """Full rows of the largest pictures, each with as many tokens of text."""
    if config.init_from:
        base = PUBLISHED.get(config.init_from) or open_description(config.init_from).config
    else:
        assert config.architecture is not None
        base = config.architecture.model_copy(update={"token_count": config.text_tokens})
    model, tokens = with_method(base, config), config.batch.row_tokens
    length = strip_length(model)
    strips = config.batch.row_strips or max(
        round(_VISUAL_SHARE * tokens * model.encoder.merge**2 / length), 1
    )
    counts = {
        "tokens": tokens,
        "supervised": _SUPERVISED_SHARE * tokens,
        "patches": strips * length,
        "token_pairs": tokens**2 / strips / 2,
        "patch_pairs": strips * length**2,
    }
    steps = [stage.steps for stage in (config.stage1, config.stage2) if stage.steps is not None]
    return _Work(model, RowShape(tokens, strips, length), counts, sum(steps) if len(steps) == 2 else None)


def _compiled(config: TrainConfig, model: ModelConfig, topology: Topology, shape: RowShape) -> int | None:
    if not (devices := compiler_devices(topology)):
        return None
    log.info("Compiling the step for %s; --no-compile gives the estimate alone.", topology.name)
    try:
        mesh = make_mesh(config.mesh, model, devices)
        return compiled_memory(_trainer(config, model, mesh, topology.platform), shape)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        log.warning("The compiler ran out of device memory: %s", str(error)[:300])
        return topology.memory + 1


def _remedy(trainer: Trainer, topology: Topology, shape: RowShape, room: float) -> list[str]:
    """The fewest settings that make it fit. Rows are shortened last, since only that changes the batches."""

    def fits(changes: tuple[str, ...], shape: RowShape) -> bool:
        try:
            changed = abstract_trainer(with_changes(trainer.config, changes), trainer.model, topology)
            return sum(estimate_memory(changed, shape).values()) <= room
        except EovError:  # such a mesh does not divide the model or the batch
            return False

    savings = tuple(_savings(trainer))
    for changes in (some for count in range(1, len(savings) + 1) for some in combinations(savings, count)):
        if fits(changes, shape):
            return list(changes)
    while shape.strips > 1:
        shape = shape._replace(tokens=shape.tokens // 2, strips=shape.strips // 2)
        if fits(savings, shape):
            return [*savings, f"batch.row_tokens={shape.tokens}", f"batch.row_strips={shape.strips}"]
    return []


def _savings(trainer: Trainer) -> Iterator[str]:
    config = trainer.config
    if config.batch.device_rows != 1:
        yield "batch.device_rows=1"
    if not config.remat:
        yield "remat=true"
    if config.scan_layers:
        yield "scan_layers=false"
    if trainer.dtype.itemsize > 2 and trainer.platform != "cpu":
        yield "precision=bfloat16"
    if config.batch.loss_chunk > 64:
        yield "batch.loss_chunk=64"
    if config.mesh.data or config.mesh.fsdp:
        yield "mesh={}"
