"""One chat completion, from the engine's events to OpenAI's response or chunks."""

import asyncio
import bisect
import json
import secrets
import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

import anyio

from eov_jax.errors import EovError
from eov_jax.infer.answers import MAX_TOKENS, Answer
from eov_jax.infer.requests import Request
from eov_jax.infer.sampling import Sampling
from eov_jax.infer.service import Event, Service
from eov_jax.serve.inputs import as_turns, open_scenes, uploads_of
from eov_jax.serve.schema import ChatRequest, Refusal, TextPart, error_body, parse_body
from eov_jax.serve.views import as_geojson


class Completion:
    """Made on the event loop. `submit` runs on a worker thread, and `close` must follow whatever happens."""

    chat: ChatRequest

    def __init__(self, service: Service, name: str, workers: anyio.CapacityLimiter) -> None:
        self._service, self._model, self._workers = service, service.model, workers
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
        self._loop, self._events = asyncio.get_running_loop(), asyncio.Queue[Event]()
        self._request: Request | None = None

    def submit(self, body: bytes) -> None:
        self.chat = chat = parse_body(ChatRequest, body)
        chat.check_supported()
        max_tokens, limit = chat.max_completion_tokens or chat.max_tokens, self._model.engine.capacity.limit
        if (max_tokens or 0) > limit:
            raise EovError(
                f"max_tokens is {max_tokens:,}, and this model's limit is {limit:,} with the prompt"
            )
        seed = secrets.randbits(63) if chat.seed is None else chat.seed
        top_p = 1.0 if chat.top_p is None else chat.top_p
        sampling = Sampling(chat.temperature or 0.0, chat.top_k or 0, top_p, seed)
        self._request = self._service.submit(
            as_turns(self._model, chat.messages),
            lambda event: self._loop.call_soon_threadsafe(self._events.put_nowait, event),
            max_tokens=max_tokens or MAX_TOKENS,
            sampling=sampling,
            stream=bool(chat.stream or chat.stop),
        )

    def close(self) -> None:
        if self._request:
            self._request.cancelled = True

    async def whole(self) -> dict[str, Any]:
        *_, answer = [piece async for piece in self._pieces()]
        assert isinstance(answer, Answer)
        message = {"role": "assistant", "content": answer.text, "refusal": None, **await self._extras(answer)}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(answer)}
        return {**self._head, "object": "chat.completion", "choices": [choice], "usage": _usage(answer)}

    async def chunks(self, on_first: Callable[[], None]) -> AsyncIterator[str]:
        """Server-sent events. The last choice carries the objects."""

        def event(**fields: Any) -> str:
            return f"data: {json.dumps({**self._head, 'object': 'chat.completion.chunk', **fields})}\n\n"

        def chunk(delta: dict[str, Any], finish_reason: str | None = None) -> str:
            return event(
                choices=[{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}]
            )

        yield chunk({"role": "assistant", "content": ""})
        is_first = True
        try:
            async for piece in self._pieces():
                if is_first:
                    is_first = False
                    on_first()
                if isinstance(piece, str):
                    yield chunk({"content": piece})
                    continue
                yield chunk(await self._extras(piece), _finish_reason(piece))
                if self.chat.stream_options and self.chat.stream_options.include_usage:
                    yield event(choices=[], usage=_usage(piece))
        except EovError as error:
            yield f"data: {json.dumps(error_body(500, str(error)))}\n\n"
        yield "data: [DONE]\n\n"

    async def _pieces(self) -> AsyncIterator[str | Answer]:
        """Pieces of text, then the answer. Text that might begin a stop string is held back."""
        text, sent, held = "", 0, max(map(len, self.chat.stop), default=1) - 1
        answer = None
        while answer is None:
            event = await self._events.get()
            if isinstance(event, BaseException):
                raise Refusal(500, str(event) if isinstance(event, EovError) else "the engine failed")
            text, answer = (event.text, event) if isinstance(event, Answer) else (text + event, None)
            if self._stop_in(text) is not None:
                answer = self._stopped()
                text = answer.text
            if (ready := len(text) - (0 if answer else held)) > sent:
                yield text[sent:ready]
                sent = ready
        yield answer

    def _stop_in(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self.chat.stop if stop in text), default=None)

    def _stopped(self) -> Answer:
        """The answer up to its first stop string, however far the engine has run ahead."""
        request, decode = self._request, self._model.prompter.decode
        assert request is not None
        self.close()
        confidences = list(request.confidences)  # the engine extends these after the tokens
        tokens = request.tokens[: len(confidences)]
        count = bisect.bisect_left(
            range(len(tokens)), True, key=lambda count: self._stop_in(decode(tokens[:count])[0]) is not None
        )
        text, objects = decode(tokens[:count], request.size, confidences[:count])
        cut = text[: self._stop_in(text)]
        return Answer(cut, objects, tokens=tuple(tokens[:count]), prompt_tokens=len(request.prompt.ids))

    async def _extras(self, answer: Answer) -> dict[str, Any]:
        extras = {"objects": [shape.to_json() for shape in answer.objects], "looped": answer.looped}
        if self.chat.geojson:
            return extras | {
                "geojson": await anyio.to_thread.run_sync(self._geojson, answer, limiter=self._workers)
            }
        return extras

    def _geojson(self, answer: Answer) -> dict[str, Any]:
        # Opened again, so that no decoded pixels are held while a request waits.
        messages = self.chat.messages
        (scene,) = open_scenes(self._model, [next(filter(None, map(uploads_of, reversed(messages))), [])])
        question = "\n".join(part.text for part in messages[-1].content if isinstance(part, TextPart))
        return as_geojson(answer.objects, scene, question)


def _finish_reason(answer: Answer) -> str:
    return "length" if answer.truncated else "stop"


def _usage(answer: Answer) -> dict[str, int]:
    prompt, completion = answer.prompt_tokens, len(answer.tokens)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
