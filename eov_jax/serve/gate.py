"""What every request passes first: who may ask, how much, and whether they are still there."""

import ipaddress
import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

import anyio
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from eov_jax.serve.schema import Refusal, error_response

MOST_BODY_BYTES = 64 << 20
MOST_HELD_BYTES = 512 << 20  # of all the bodies under way
BODY_SECONDS = 120


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass
class Gate:
    """Middleware. It reads a POST's body into `scope["body"]`, and cancels the work if its client leaves."""

    app: ASGIApp
    api_key: str | None
    most_requests: int
    requests: int = 0
    held_bytes: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        try:
            self._check_caller(scope["path"], Headers(scope=scope))
            await (self._admit if scope["method"] == "POST" else self.app)(scope, receive, send)
        except Refusal as refusal:
            await error_response(refusal)(scope, receive, send)
        except ClientDisconnect:
            pass

    def _check_caller(self, path: str, headers: Headers) -> None:
        if self.api_key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(key.strip().encode("latin-1"), self.api_key.encode())
            if path.startswith(("/v1", "/metrics")) and not (scheme.lower() == "bearer" and is_right):
                raise Refusal(401, "this server needs its API key, as `Authorization: Bearer KEY`")
            return
        # With no key, a page from elsewhere must not reach the server through the user's browser.
        host = headers.get("host", "localhost")
        try:
            is_local = is_loopback(urlsplit(f"//{host}").hostname or "")
        except ValueError:
            is_local = False
        if not is_local or headers.get("origin", f"http://{host}") != f"http://{host}":
            raise Refusal(
                403, "without an API key, this server answers only to a loopback name and its own page"
            )

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.requests >= self.most_requests:
            raise Refusal(503, f"the queue is full, at {self.most_requests} requests: try again shortly")
        request, body = Request(scope, receive), bytearray()
        self.requests += 1
        try:
            self._check_size(int(request.headers.get("content-length", 0)), 0)
            with anyio.move_on_after(BODY_SECONDS) as deadline:
                async for piece in request.stream():
                    self._check_size(len(piece), len(body))
                    body += piece
                    self.held_bytes += len(piece)
            if deadline.cancelled_caught:
                raise Refusal(408, f"the request did not arrive within {BODY_SECONDS} seconds")
            scope["body"] = body
            await self._while_connected(scope, receive, send)
        finally:
            self.requests -= 1
            self.held_bytes -= len(body)

    def _check_size(self, coming: int, received: int) -> None:
        if received + coming > MOST_BODY_BYTES:
            raise Refusal(413, f"a request is limited to {MOST_BODY_BYTES >> 20} MiB")
        if self.held_bytes + coming > MOST_HELD_BYTES:
            raise Refusal(503, f"requests under way hold {MOST_HELD_BYTES >> 20} MiB: try again shortly")

    async def _while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            await receive()  # after the body, the only message is the client's leaving
            group.cancel_scope.cancel()

        async def silence() -> Message:
            await anyio.sleep_forever()
            raise AssertionError

        async with anyio.create_task_group() as group:
            group.start_soon(watch)
            await self.app(scope, silence, send)
            group.cancel_scope.cancel()
