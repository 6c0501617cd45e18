"""A model behind an OpenAI-compatible endpoint, with bounded concurrency, retries and a request budget."""

import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlsplit

from eov_jax.errors import EovError

T = TypeVar("T")
R = TypeVar("R")

KEY_VARIABLE = "OPENAI_API_KEY"
MOST_FAILURES = 5  # requests in a row that fail every attempt, before the endpoint is given up on
LONGEST_WAIT = 60.0  # seconds between attempts, whatever the server asks for


class RequestFailed(EovError):
    """One request got no reply. Others still may, unless the endpoint has halted."""


class RequestRefused(RequestFailed):
    """The server will not take this request, as with a content filter. That says nothing of the others."""


@dataclass(frozen=True)
class Reply:
    text: str
    truncated: bool = False


class Budget:
    """The requests that may be sent, retries included. Endpoints can share one."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit, self.spent, self._lock = limit, 0, threading.Lock()

    def spend(self) -> bool:
        with self._lock:
            allowed = self.limit is None or self.spent < self.limit
            self.spent += allowed
            return allowed


class Endpoint:
    """Thread-safe. The key is read from the environment variable `key_variable`, and is in no message."""

    def __init__(
        self,
        url: str,
        model: str,
        *,
        key_variable: str | None = KEY_VARIABLE,
        concurrency: int = 4,
        retries: int = 4,
        timeout: float = 120.0,
        budget: Budget | None = None,
        first_wait: float = 0.5,
    ) -> None:
        import openai

        _check_url(url)
        self._key = os.environ.get(key_variable, "").strip() if key_variable else ""
        if not self._key and key_variable not in (None, KEY_VARIABLE):
            raise EovError(f"the environment variable named for the key of {url} is not set")
        if not (self._key.isascii() and self._key.isprintable()):
            raise EovError(f"the key in {key_variable} holds characters that an HTTP header cannot carry")
        self.url, self.model, self.concurrency, self.budget = url, model, concurrency, budget or Budget()
        self.halted: str | None = None  # why no more requests are sent
        self._retries, self._first_wait, self._failures = retries, first_wait, 0
        self._slots = threading.Semaphore(concurrency)
        # Retries are made here and not in the client, so that the budget counts each one.
        self._client = openai.OpenAI(
            base_url=url, api_key=self._key or "none", timeout=timeout, max_retries=0
        )

    def complete(
        self, prompt: str, pictures: Sequence[str] = (), max_tokens: int = 256, temperature: float = 0.0
    ) -> Reply:
        """The reply to one user turn. Pictures are data URIs."""
        shown = [{"type": "image_url", "image_url": {"url": uri}} for uri in pictures]
        content = [*shown, {"type": "text", "text": prompt}] if shown else prompt
        request = {"messages": [{"role": "user", "content": content}], "temperature": temperature}
        with self._slots:
            for attempt in range(self._retries + 1):
                if not self.halted and not self.budget.spend():
                    self.halted = f"the budget of {self.budget.limit} requests is spent"
                if self.halted:
                    raise RequestFailed(self.halted)
                outcome = self._send({**request, "max_tokens": max_tokens})
                if isinstance(outcome, Reply):
                    self._failures = 0
                    return outcome
                cause, wait = outcome
                if attempt == self._retries:
                    break
                time.sleep(min(wait or self._first_wait * 2**attempt * random.uniform(1, 1.5), LONGEST_WAIT))
            self._failures += 1
            if self._failures >= MOST_FAILURES:
                self.halted = f"{MOST_FAILURES} requests in a row failed; the last: {cause}"
            raise RequestFailed(cause)

    def _send(self, request: dict[str, Any]) -> Reply | tuple[str, float]:
        """A reply, or a failure worth another attempt: its cause, and any wait that the server asks for."""
        import openai

        try:
            choice = self._client.chat.completions.create(model=self.model, **request).choices[0]
            text = choice.message.content or choice.message.refusal or ""
            text = text.encode(errors="replace").decode()  # JSON can spell half a character
            return Reply(self._without_key(text.strip()), choice.finish_reason == "length")
        except openai.APIStatusError as error:
            status, wait = error.status_code, error.response.headers.get("retry-after", "")
            cause = (
                f"{self.url} answered {status}: {' '.join(self._without_key(error.message).split())[:300]}"
            )
            if status in (401, 403, 404, 405):
                self.halted = f"{cause}. Check the address, the model's name and the key"
                raise RequestFailed(self.halted) from None
            if status in (408, 409, 429) or status >= 500:
                return cause, float(wait) if wait.isdecimal() else 0.0
            raise RequestRefused(cause) from None
        except openai.APITimeoutError:
            return f"{self.url} timed out", 0.0
        except openai.APIConnectionError:
            return f"{self.url} could not be reached", 0.0
        except (openai.APIError, ValueError, AttributeError, LookupError, TypeError):
            # The client does not validate what it receives.
            return f"{self.url} sent something other than a chat completion", 0.0

    def _without_key(self, text: str) -> str:
        # A placeholder such as "x" or "EMPTY" is no secret, and replacing it would spoil ordinary words.
        return text.replace(self._key, "[key]") if len(self._key) > 5 else text

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
        """`function` over `items` on `concurrency` threads: lazy, in order, with a bounded look-ahead."""
        pool, running = ThreadPoolExecutor(self.concurrency), deque[Future[R]]()
        try:
            for item in items:
                running.append(pool.submit(function, item))
                if len(running) > 4 * self.concurrency:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            if running:
                self.halted = self.halted or "the run was stopped"
            pool.shutdown(cancel_futures=True)  # requests under way end, so that their replies can be kept


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or "@" in parts.netloc or parts.query:
        raise EovError(
            "an endpoint's address must be like http://localhost:8000/v1, with no password or query in it"
        )
