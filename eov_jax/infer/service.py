"""The engine on a thread of its own, for a server: requests come and go at any time, and answers stream."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from eov_jax.infer.answers import MAX_TOKENS, Answer
from eov_jax.infer.model import Model
from eov_jax.infer.requests import Request
from eov_jax.infer.sampling import GREEDY, Sampling
from eov_jax.prompt.messages import Message, Part
from eov_jax.sensors.scene import Scene
from eov_jax.slis.shapes import Shape, Size

log = logging.getLogger(__name__)

# Pieces of text that join to the answer's, then the answer or an error. Nothing follows a cancellation.
Event = str | Answer | BaseException


class Turn(NamedTuple):
    role: Literal["system", "user", "assistant"]
    parts: Sequence[str | Shape | Scene]


class Service:
    """For one host. `model.engine` has the figures: `waiting`, `running` and `counts`."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._wake, self._closing = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="eov-engine", daemon=True)
        self._thread.start()

    def submit(
        self,
        turns: Sequence[Turn],
        listener: Callable[[Event], Any],
        size: Size | None = None,
        max_tokens: int = MAX_TOKENS,
        sampling: Sampling = GREEDY,
        stream: bool = True,
    ) -> Request:
        """Reads and resizes the scenes on the caller's thread, and raises there whatever is wrong with them.

        `listener` is called on the engine's thread, so it must not block. Shapes refer to an image of `size`,
        by default the last scene's. Set `cancelled` on the result to free its row.
        """
        messages, shown, last_size = [], {}, None
        pixels: list[Any] = []
        for turn in turns:
            parts: list[Part] = []
            for part in turn.parts:
                if not isinstance(part, Scene):
                    parts.append(part)
                elif part.panels:
                    first, last_size = len(pixels), part.size
                    pixels += part.read()
                    for picture in self.model.prompter.pictures(part.panels):
                        numbered = replace(picture, panels=tuple(first + panel for panel in picture.panels))
                        shown[numbered] = self.model.show(numbered, pixels)
                        parts.append(numbered)
            messages.append(Message(turn.role, tuple(parts)))
        request = self.model.request(messages, shown, size or last_size, max_tokens, sampling)
        request.listener, request.streams = self._relay(listener), stream
        self.model.engine.submit(request)
        self._wake.set()
        return request

    def close(self) -> None:
        """Returns once every request has been answered or cancelled."""
        self._closing = True
        self._wake.set()
        self._thread.join()

    def _run(self) -> None:
        engine = self.model.engine
        while True:
            self._wake.wait()
            self._wake.clear()
            closing = self._closing
            while engine.waiting or engine.running:
                try:
                    engine.step()
                except Exception:  # each request under way has been told; later ones start afresh
                    log.exception("The engine failed")
            if closing:
                return

    def _relay(self, listener: Callable[[Event], Any]) -> Callable[[Request], None]:
        prompter, sent = self.model.prompter, 0

        def events(request: Request) -> list[Event]:
            nonlocal sent
            if request.error:
                return [request.error]
            answer = [request.answer(prompter)] if request.finished else []
            # A character may span tokens, and reads as U+FFFD until it is whole.
            text = answer[0].text if answer else prompter.decode(request.tokens)[0].rstrip("\ufffd").rstrip()
            piece, sent = text[sent:], max(sent, len(text))
            return [piece, *answer] if piece else [*answer]

        def relay(request: Request) -> None:
            try:
                for event in [] if request.cancelled else events(request):
                    listener(event)
            except Exception:  # one client's fault must not end the answers of the rest
                log.exception("A listener failed, so its request is cancelled")
                request.cancelled = True

        return relay
