"""A whole run: check the recipe, start or resume, train both PCMA stages, and score the result."""

import logging
import os
from collections.abc import Sequence
from contextlib import closing
from itertools import islice
from typing import NamedTuple

from etils import epath
from jax.sharding import Mesh

from eov_jax.config import MeshConfig, QuestionConfig, TrainConfig
from eov_jax.data.files import is_remote
from eov_jax.data.loader import first_cursors
from eov_jax.data.simulator import write_simulated
from eov_jax.data.sources import Source
from eov_jax.errors import EovError
from eov_jax.evaluate.run import evaluate, open_sources
from eov_jax.evaluate.scores import Scores
from eov_jax.infer.model import load
from eov_jax.infer.programs import keep_compiled_programs
from eov_jax.model.network import weight_shapes
from eov_jax.prompt.prompter import Prompter
from eov_jax.sharding.allocator import release_freed_memory
from eov_jax.sharding.hosts import any_host, barrier, is_leader
from eov_jax.sharding.mesh import make_mesh, platform_of
from eov_jax.train.checkpoints import Checkpoints, Place
from eov_jax.train.corpus import Corpus, StagePlan
from eov_jax.train.feed import device_batches
from eov_jax.train.loop import Loop
from eov_jax.train.metrics import MetricsLog
from eov_jax.train.optimizer import learning_rate, make_optimizer
from eov_jax.train.start import initial_params, new_rows, starting_model, with_method
from eov_jax.train.step import Trainer, accumulation_steps
from eov_jax.train.stopping import Stopped, stop_requests, stopping_at_once
from eov_jax.train.workdir import Workdir
from eov_jax.weights.folder import StoredModel, describe_model, open_model, save_model

log = logging.getLogger(__name__)

_UNSEEN_SCENES = 50  # of each simulated sensor


def train(config: TrainConfig, path: epath.PathLike) -> Scores | None:
    """Leaves the model in `path/model`. Returns its scores, if there is validation data."""
    keep_compiled_programs()
    workdir = Workdir(path)
    with workdir.held(), stopping_at_once():
        validation = open_sources(config.validation)
        with Checkpoints(workdir.path / "checkpoints", config.keep_checkpoints) as checkpoints:
            start = _start(config, workdir, checkpoints)
            if not (validation or config.sources):
                validation = _unseen_simulated_scenes(config, workdir)
            _train_stages(config, workdir, checkpoints, start, validation)
        release_freed_memory()
        log.info("The model is in %s", workdir.path / "model")
        if not validation:
            return None
        model = load(workdir.path / "model", config.precision, MeshConfig(tensor=config.mesh.tensor))
        tasks = _scored_tasks(config.questions)
        return evaluate(model, validation, workdir.path / "eval", workdir.path / "metrics.jsonl", tasks=tasks)


class _Start(NamedTuple):
    stored: StoredModel | None
    corpus: Corpus
    prompter: Prompter
    stages: list[StagePlan]
    trainer: Trainer
    mesh: Mesh


def _start(config: TrainConfig, workdir: Workdir, checkpoints: Checkpoints) -> _Start:
    """Settles all that can be refused, before anything is compiled."""
    resumed_step = checkpoints.latest_step
    origin = workdir.path / "checkpoints" / str(resumed_step) if resumed_step else config.init_from
    stored = open_model(origin) if origin else None
    base = stored.config if stored else config.architecture
    assert base is not None
    mesh = make_mesh(config.mesh, base if resumed_step else with_method(base, config))
    accumulation_steps(config, mesh)

    corpus = Corpus(config, config.sensors or base.sensors)
    workdir.check_resumable(config, corpus.sources, resumed_step)
    model, tokenizer = starting_model(config, stored, corpus.texts)
    if resumed_step and weight_shapes(model) != weight_shapes(base):
        raise EovError(
            f"the checkpoints in {workdir.path} are of a model with other parts than `method` asks for"
        )
    model = model.model_copy(update={"windows": config.questions.windows if corpus.has_windows else None})
    prompter = Prompter(model, tokenizer)
    stages = corpus.plan(prompter)
    if resumed_step:
        stage = checkpoints.place().stage
        if not any(plan.number == stage and resumed_step in plan.steps for plan in stages):
            raise EovError(
                f"the run is in stage {stage} at step {resumed_step}, which the stages' new lengths do not "
                f"allow: set stage1.steps and stage2.steps to suit. {workdir.start_anew}"
            )

    new = workdir.earlier_new_rows() if resumed_step else new_rows(model, base if stored else None)
    workdir.record(config, corpus.sources, new)
    if is_leader():
        describe_model(workdir.path / "checkpoints", model, tokenizer)
    optimizer = make_optimizer(config.optimizer, [len(stage.steps) for stage in stages], new)
    return _Start(
        stored, corpus, prompter, stages, Trainer(config, model, optimizer, mesh, platform_of(mesh)), mesh
    )


def _train_stages(
    config: TrainConfig,
    workdir: Workdir,
    checkpoints: Checkpoints,
    start: _Start,
    validation: Sequence[Source],
) -> None:
    stored, corpus, prompter, stages, trainer, mesh = start
    fresh = first_cursors(config.batch.rows)
    if checkpoints.latest_step:
        state, place = checkpoints.restore(trainer.abstract_state()), checkpoints.place()
        log.info("Resuming after step %d.", place.step)
    else:
        state = trainer.new_state(initial_params(config, prompter.config, stored, mesh))
        place = Place(0, stages[0].number, fresh, corpus.signature)
    if place.stream != corpus.signature:
        # The cursors are of other data, so every lane goes on from about as far along the new.
        visits = int(place.cursors[:, 0, 0].sum()) // config.batch.rows
        place = place._replace(cursors=first_cursors(config.batch.rows, visits), stream=corpus.signature)
    release_freed_memory()
    shape = stages[0].loader.shape
    log.info(
        "Training %s weights (%s frozen) on %d %s device(s), in rows of %d tokens and %d x %d patches.",
        *(f"{sum(weight.size for weight in part.values()):,}" for part in (state.trained, state.frozen)),
        *(mesh.size, trainer.platform, *shape),
    )

    held_out = []
    if validation:
        with closing(
            device_batches(corpus.validation_loader(validation, prompter, shape), mesh, fresh)
        ) as batches:
            held_out = [batch for batch, _ in islice(batches, config.eval_batches)]
    rate = learning_rate(config.optimizer, [len(stage.steps) for stage in stages])
    with MetricsLog(workdir.path, place.step) as metrics, stop_requests() as stop:
        loop = Loop(trainer, mesh, checkpoints, metrics, held_out, rate, stop)
        if place.step == 0:
            loop.validate(state, place)
        for stage in stages:
            if place.step < stage.steps[-1]:
                log.info("Stage %d: steps %d to %d.", stage.number, place.step + 1, stage.steps[-1])
                if place.stage != stage.number:
                    metrics.write(
                        {"step": place.step + 1, "stage": stage.number, "starts_from_step": place.step}
                    )
                    place = place._replace(stage=stage.number, cursors=fresh)
                state, place = loop.run(stage, state, place)
            if stage.number == 1 and place.step == stage.steps[-1]:
                save_model(
                    workdir.path / "stage1", prompter.config, prompter.tokenizer, state.trained | state.frozen
                )
        save_model(workdir.path / "model", prompter.config, prompter.tokenizer, state.trained | state.frozen)
        checkpoints.wait()
        if any_host(stop.is_set()) and validation:
            raise Stopped("asked to stop. The model is saved; the same command scores it.")


def _unseen_simulated_scenes(config: TrainConfig, workdir: Workdir) -> list[Source]:
    """Real files, so that they can be asked about afterwards."""
    if is_remote(workdir.path):
        raise EovError("a run on simulated scenes needs a local --workdir")
    folder = workdir.path / "simulated"
    if is_leader():
        write_simulated(os.fspath(folder), _UNSEEN_SCENES, config.seed + 1)
    barrier("the simulated scenes")
    return open_sources(sorted(map(os.fspath, folder.glob("*.jsonl"))))


def _scored_tasks(questions: QuestionConfig) -> list[str] | None:
    """Evaluation's own choice, unless the run trained on some tasks only."""
    return None if questions.other_tasks else [task for task, rate in questions.tasks.items() if rate]
