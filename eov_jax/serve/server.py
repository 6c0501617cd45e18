"""Listening, and draining when told to stop."""

import socket

import uvicorn
from starlette.types import ASGIApp

from eov_jax.errors import EovError
from eov_jax.serve.gate import is_loopback

DRAIN_SECONDS = 120


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    if api_key and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
        raise EovError("the API key must be printable ASCII with no space at its ends, to fit a header")
    if not api_key and not is_loopback(host):
        raise EovError(
            f"others could reach {host or 'every address'}, so it needs an API key: set EOV_API_KEY"
        )
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise EovError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    listener.setsockopt(
        socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
    )  # or each chunk of a stream waits for the last
    return listener


def address_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def make_server(app: ASGIApp) -> uvicorn.Server:
    """On SIGTERM or Ctrl-C it takes no new connections, and finishes the requests under way."""
    options = {"log_level": "warning", "timeout_graceful_shutdown": DRAIN_SECONDS, "timeout_keep_alive": 75}
    return uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", **options))  # type: ignore[arg-type]
