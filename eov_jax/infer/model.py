"""A model that answers: the Python interface."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
from etils import epath
from jax.sharding import Mesh
from tokenizers import Tokenizer

from eov_jax.config import MeshConfig, ModelConfig, Precision
from eov_jax.data.tasks.regions import parse_question
from eov_jax.errors import EovError
from eov_jax.infer.answers import MAX_TOKENS, Answer, Inquiry
from eov_jax.infer.capacity import plan_capacity
from eov_jax.infer.engine import Engine
from eov_jax.infer.programs import keep_compiled_programs
from eov_jax.infer.requests import Request, Shown, Viewer, split_prefixes
from eov_jax.infer.sampling import GREEDY, Sampling
from eov_jax.model.network import Params
from eov_jax.prompt.messages import Message, Picture, with_pictures
from eov_jax.prompt.prompter import Prompter
from eov_jax.sensors.media import as_media
from eov_jax.sensors.scene import Scene, open_scene
from eov_jax.sharding.mesh import default_precision, make_mesh, platform_of, single_device_mesh
from eov_jax.sharding.rules import shard_weight
from eov_jax.slis.shapes import Size

_log = logging.getLogger(__name__)
_SHRINK_NOTICE = 4  # times along a side
_MOST_HELD = 4096  # inquiries that wait, answered, behind a slow one


class Model:
    """`rows` answers are decoded at once in each lane, whose cache holds `cache_tokens`. Thread-safe."""

    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer,
        params: Params,
        mesh: Mesh | None = None,
        precision: Precision | None = None,
        *,
        fingerprint: Callable[[], str] = str,
        rows: int | None = None,
        cache_tokens: int | None = None,
    ) -> None:
        keep_compiled_programs()
        self.config, self._fingerprint, self.mesh = config, fingerprint, mesh or single_device_mesh()
        self.prompter = Prompter(config, tokenizer)
        self.show = Viewer(self.prompter)
        dtype = _dtype(precision, self.mesh)
        self.params = {
            name: (value if isinstance(value, jax.Array) else shard_weight(name, value, self.mesh)).astype(
                dtype
            )
            for name, value in params.items()
        }
        capacity = plan_capacity(config, self.mesh, dtype, self.prompter.strip_length, rows, cache_tokens)
        self.engine = Engine(self.prompter, self.params, self.mesh, capacity)

    @property
    def fingerprint(self) -> str:
        """A hash of the stored weights; empty for a model that was not loaded from any."""
        return self._fingerprint()

    @overload
    def ask(self, media: Any, question: str, **options: Any) -> Answer: ...
    @overload
    def ask(self, media: Any, question: list[str] | tuple[str, ...], **options: Any) -> list[Answer]: ...

    def ask(
        self,
        media: Any,
        question: str | Sequence[str],
        *,
        max_tokens: int = MAX_TOKENS,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
        **described: Any,
    ) -> Answer | list[Answer]:
        """Asks one question, or each of a list, about paths, PIL images or arrays.

        Other keywords, such as `sensor`, `bands` and `date`, describe the media.
        """
        sampling = Sampling(temperature, top_k, top_p, seed)
        scene = self.open(media, **described)
        questions = [question] if isinstance(question, str) else list(question)
        if not all(isinstance(text, str) and text.strip() for text in questions):
            raise EovError("a question must be text, and not empty")
        self.notice_shrinking(scene)
        conversations = [[Message("user", parse_question(text, scene.size))] for text in questions]
        inquiry = Inquiry(scene.panels, scene.read(), scene.size, conversations, scene.name)
        (answers,) = self.answer([inquiry], max_tokens, sampling)
        return answers[0] if isinstance(question, str) else answers

    def scan(
        self,
        media: Any,
        question: str,
        *,
        threshold: float | None = None,
        max_tokens: int = MAX_TOKENS,
        **described: Any,
    ) -> Answer:
        """Asks about each window of a large scene, and merges the objects found."""
        from eov_jax.infer.scan import scan

        return scan(self, self.open(media, **described), question, threshold=threshold, max_tokens=max_tokens)

    def open(self, media: Any, **described: Any) -> Scene:
        """The scene as this model sees it. One that is already open is returned as it is."""
        return (
            media
            if isinstance(media, Scene)
            else open_scene(as_media(media, **described), self.config.sensors)
        )

    def answer(
        self, inquiries: Iterable[Inquiry], max_tokens: int = MAX_TOKENS, sampling: Sampling = GREEDY
    ) -> Iterator[list[Answer]]:
        """Each inquiry's answers, in order. All hosts pass the same inquiries, and get all the answers."""
        return self.complete(self.requests(inquiry, max_tokens, sampling) for inquiry in inquiries)

    def requests(self, inquiry: Inquiry, max_tokens: int, sampling: Sampling = GREEDY) -> list[Request]:
        """Everything that can be wrong with an inquiry is raised here, before the engine sees it."""
        try:
            pictures = self.prompter.pictures(inquiry.panels)
            shown = {picture: self.show(picture, inquiry.pixels) for picture in pictures}
            size = inquiry.size if pictures else None
            return [
                self.request(with_pictures(messages, pictures), shown, size, max_tokens, sampling)
                for messages in inquiry.conversations
            ]
        except EovError as error:
            raise EovError(f"{inquiry.name}: {error}" if inquiry.name else str(error)) from None

    def request(
        self,
        messages: Sequence[Message],
        shown: Mapping[Picture, Shown],
        size: Size | None,
        max_tokens: int,
        sampling: Sampling,
    ) -> Request:
        if max_tokens < 1:
            raise EovError(f"max_tokens must be at least 1, not {max_tokens}")
        if not messages or messages[-1].role == "assistant":
            raise EovError("a conversation must end in a question")
        prompt, limit = self.prompter.encode(messages, size), self.engine.capacity.limit
        if len(prompt.ids) >= limit:
            raise EovError(
                f"the prompt has {len(prompt.ids):,} tokens, {prompt.visual.sum():,} of them for pictures, "
                f"and the limit is {limit:,} with the answer"
            )
        prefixes = split_prefixes(self.prompter, prompt, [shown[picture] for picture in prompt.pictures])
        return Request(prompt, prefixes, size, min(max_tokens, limit - len(prompt.ids)), sampling)

    def complete(self, groups: Iterable[list[Request]]) -> Iterator[list[Answer]]:
        """Runs groups of requests, reading only as far ahead as keeps the engine full."""
        engine, source = self.engine, iter(groups)
        ahead = engine.capacity.lanes * engine.capacity.rows * 2
        held: deque[list[Request]] = deque()
        try:
            while True:
                wanted = not held or (engine.waiting < ahead and len(held) < _MOST_HELD)
                if held and all(request.finished for request in held[0]):
                    yield [request.answer(self.prompter) for request in held.popleft()]
                elif wanted and (group := next(source, None)) is not None:
                    held.append(group)
                    for request in group:
                        engine.submit(request)
                elif held:
                    engine.step()
                else:
                    return
        finally:
            for request in (request for group in held for request in group):
                request.cancelled = True

    def notice_shrinking(self, scene: Scene) -> bool:
        """Warns if the model sees the scene far smaller than it is, and says whether it warned."""
        if not scene.panels:
            return False
        seen = next(p.size for p in self.prompter.pictures(scene.panels) if scene.first_panel in p.panels)
        factor = math.sqrt(math.prod(scene.size) / math.prod(seen))
        if factor >= _SHRINK_NOTICE:
            _log.warning(
                "%s is %d x %d pixels and was shrunk %.0f times, to %d x %d; `scan` keeps the detail",
                *(scene.name, *scene.size, factor, *seen),
            )
        return factor >= _SHRINK_NOTICE


def load(
    name: epath.PathLike,
    precision: Precision | None = None,
    mesh: Mesh | MeshConfig | None = None,
    *,
    rows: int | None = None,
    cache_tokens: int | None = None,
) -> Model:
    """Opens a model folder, a run's work folder, a Hugging Face folder or a Hub id.

    By default every device holds the whole model and answers its share of the questions.
    """
    from eov_jax.weights.folder import open_model

    stored = open_model(str(name))
    if not isinstance(mesh, Mesh):
        wanted = mesh or MeshConfig()
        mesh = make_mesh(wanted.model_copy(update={"fsdp": wanted.fsdp or 1}), stored.config)
    params = stored.load(mesh, _dtype(precision, mesh))
    return Model(
        stored.config,
        stored.tokenizer,
        params,
        mesh,
        precision,
        fingerprint=lambda: stored.fingerprint,
        rows=rows,
        cache_tokens=cache_tokens,
    )


def _dtype(precision: Precision | None, mesh: Mesh) -> Any:
    if precision not in (None, "float32", "bfloat16"):
        raise EovError(f"precision must be float32 or bfloat16, not {precision!r}")
    return jnp.dtype(precision or default_precision(platform_of(mesh)))
