"""The host's account of one lane's cache: which slots each request holds, and which prefixes are kept."""

from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from eov_jax.infer.requests import Request
from eov_jax.prompt.patches import Patches

_HEADROOM = 32  # free slots for each running answer, below which no request joins them


class Span(NamedTuple):
    """Tokens whose keys and values are still to be computed."""

    request: Request
    start: int
    stop: int
    patches: Patches | None = None


@dataclass
class _Kept:
    slots: Int[np.ndarray, " tokens"]
    users: int = 0


class Lane:
    def __init__(self, slots: int) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # prefilled, the oldest first
        self._free = list(range(slots))[::-1]
        self._prefixes: dict[bytes, _Kept] = {}
        self._unused: OrderedDict[bytes, None] = OrderedDict()  # prefixes with no user, the stalest first
        self.available = slots  # free, or in an unused prefix

    def has(self, key: bytes) -> bool:
        return key in self._prefixes

    def admit(self) -> list[Span] | None:
        """Starts the first waiting request and says what to prefill for it; None if there is no room yet.

        Its last token is left to decoding, which so gives the first token of the answer like any other.
        """
        request = self.waiting[0]
        kept = [self._prefixes[prefix.key] for prefix in request.prefixes if self.has(prefix.key)]
        needed = request.length - sum(len(prefix.slots) for prefix in kept if prefix.users)
        if self.running and needed + _HEADROOM * (len(self.running) + 1) > self.available:
            return None
        for prefix in request.prefixes:  # held first, so that making room cannot evict them
            if self.has(prefix.key):
                self._hold(prefix.key)
        spans = []
        for key, start, stop, patches in request.prefixes:
            if not self.has(key):
                self._prefixes[key] = _Kept(self._take(stop - start), users=1)
                spans.append(Span(request, start, stop, patches))
        shared = request.prefixes[-1].stop if request.prefixes else 0
        own = self._take(request.length - shared)
        request.slots = np.concatenate(
            [*(self._prefixes[prefix.key].slots for prefix in request.prefixes), own]
        )
        self.running.append(self.waiting.popleft())
        if spans and spans[-1].stop == shared:  # one span wastes less padding than two
            return [*spans[:-1], spans[-1]._replace(stop=request.length - 1)]
        return [*spans, Span(request, shared, request.length - 1)]

    def reserve(self, rows: int, tokens: int) -> list[Request]:
        """The oldest requests, each with slots for `tokens` more. If slots run out, the newest go back."""
        for request in self.running[:rows]:
            wanted = request.length + min(tokens, request.max_tokens - len(request.tokens)) - 1
            while len(request.slots) and wanted - len(request.slots) > self.available:
                self.waiting.appendleft(self.running[-1])
                self.release(self.running[-1])
            if 0 < len(request.slots) < wanted:
                request.slots = np.append(request.slots, self._take(wanted - len(request.slots)))
        return self.running[:rows]

    def release(self, request: Request) -> None:
        self.running.remove(request)
        own = request.slots[request.prefixes[-1].stop if request.prefixes else 0 :]
        self._free += own.tolist()
        self.available += len(own)
        request.slots = request.slots[:0]
        for prefix in reversed(request.prefixes):
            kept = self._prefixes[prefix.key]
            kept.users -= 1
            if not kept.users:
                self._unused[prefix.key] = None
                self.available += len(kept.slots)

    def _hold(self, key: bytes) -> None:
        kept = self._prefixes[key]
        if not kept.users:
            del self._unused[key]
            self.available -= len(kept.slots)
        kept.users += 1

    def _take(self, count: int) -> Int[np.ndarray, " count"]:
        while len(self._free) < count:
            self._free += self._prefixes.pop(self._unused.popitem(last=False)[0]).slots.tolist()
        self.available -= count
        return np.array([self._free.pop() for _ in range(count)], np.int32)
