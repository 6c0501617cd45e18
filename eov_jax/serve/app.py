"""The routes."""

import time
from importlib import resources
from typing import Any

import anyio
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from eov_jax.errors import EovError
from eov_jax.infer.service import Service
from eov_jax.serve.completion import Completion
from eov_jax.serve.gate import Gate
from eov_jax.serve.inputs import open_scenes
from eov_jax.serve.metrics import Metrics
from eov_jax.serve.schema import PreviewRequest, Refusal, error_response, parse_body
from eov_jax.serve.views import preview

MOST_REQUESTS = 256
WORKERS = 4  # requests whose files are decoded at once, which bounds the pixels in memory
_PAGE = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_PAGE_POLICY = (
    "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def create_app(
    service: Service, name: str, api_key: str | None = None, most_requests: int = MOST_REQUESTS
) -> ASGIApp:
    model, workers, metrics = service.model, anyio.CapacityLimiter(WORKERS), Metrics(service.model.engine)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "eov_jax"}
    card |= {"max_tokens": model.engine.capacity.limit, "spatial": model.config.slis is not None}

    async def chat(request: Request) -> ASGIApp:
        return respond  # so that the whole response, streamed or not, lies within its `finally`

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        completion = Completion(service, name, workers)
        try:
            await anyio.to_thread.run_sync(completion.submit, scope["body"], limiter=workers)
            response: Response
            if completion.chat.stream:
                chunks = completion.chunks(
                    lambda: metrics.first_token.observe(time.monotonic() - scope["arrived"])
                )
                response = StreamingResponse(
                    chunks, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream"
                )
            else:
                response = JSONResponse(await completion.whole())
            await response(scope, receive, send)
        finally:
            completion.close()

    async def show(request: Request) -> Response:
        def work() -> dict[str, Any]:
            (scene,) = open_scenes(model, [parse_body(PreviewRequest, request.scope["body"]).files])
            return preview(model, scene)

        return JSONResponse(await anyio.to_thread.run_sync(work, limiter=workers))

    def page(request: Request) -> Response:
        file, media_type = _PAGE[request.scope["path"]]
        headers = {"Content-Security-Policy": _PAGE_POLICY, "X-Content-Type-Options": "nosniff"}
        return Response(
            resources.files("eov_jax.serve").joinpath(file).read_bytes(), 200, headers, media_type
        )

    routes = [
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/preview", show, methods=["POST"]),
        Route("/v1/models", lambda _: JSONResponse({"object": "list", "data": [card]})),
        Route("/v1/models/{name:path}", lambda _: JSONResponse(card)),
        Route("/health", lambda _: JSONResponse({"status": "ok"})),
        Route(
            "/metrics", lambda _: Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)
        ),
        *(Route(path, page) for path in _PAGE),
    ]
    handlers = dict.fromkeys((EovError, HTTPException, Exception), _refuse)
    return metrics.watching(
        Gate(Starlette(routes=routes, exception_handlers=handlers), api_key, most_requests)
    )


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}")
    return error_response(
        error if isinstance(error, EovError) else Refusal(500, "the server failed; see its log")
    )
