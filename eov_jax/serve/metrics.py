"""What /metrics tells Prometheus."""

import time
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from eov_jax.infer.engine import Engine

CLIENT_LEFT = 499  # nginx's status for it
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_ENGINE_COUNTS = {
    "pictures": ("eov_pictures_encoded", "Pictures that went through the encoder."),
    "prefilled": ("eov_prompt_tokens", "Prompt tokens computed; a cached prefix is not counted again."),
    "generated": ("eov_generated_tokens", "Tokens generated."),
}


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self._engine, self.registry = engine, CollectorRegistry()
        timed: dict[str, Any] = {"buckets": _SECONDS, "registry": self.registry}
        self.requests = Counter("eov_requests", "POST requests.", ["status"], registry=self.registry)
        self.seconds = Histogram("eov_request_seconds", "Time to answer a POST in full.", **timed)
        self.first_token = Histogram("eov_first_token_seconds", "Time to a stream's first text.", **timed)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Any]:
        yield GaugeMetricFamily("eov_waiting", "Requests that wait for a row.", self._engine.waiting)
        yield GaugeMetricFamily("eov_running", "Requests that hold a row.", self._engine.running)
        for key, (name, meaning) in _ENGINE_COUNTS.items():
            yield CounterMetricFamily(name, meaning, self._engine.counts[key])

    def watching(self, app: ASGIApp) -> ASGIApp:
        """Middleware that counts and times each POST."""

        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            if scope.get("method") != "POST":
                return await app(scope, receive, send)
            scope["arrived"], promised, status = time.monotonic(), 0, CLIENT_LEFT

            async def noting(message: Message) -> None:
                nonlocal promised, status
                promised = message.get("status", promised)
                if message["type"] == "http.response.body" and not message.get("more_body"):
                    status = promised
                await send(message)

            try:
                await app(scope, receive, noting)
            finally:
                self.requests.labels(status).inc()
                if status == 200:
                    self.seconds.observe(time.monotonic() - scope["arrived"])

        return watched
