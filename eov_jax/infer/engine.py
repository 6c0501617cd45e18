"""Continuous batching. No decision here reads a clock, so hosts that get the same requests stay in step."""

import threading
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from eov_jax.errors import EovError
from eov_jax.infer.batches import chunks_of, rows_of, strips_of, take_round
from eov_jax.infer.capacity import Capacity
from eov_jax.infer.lane import Lane, Span
from eov_jax.infer.programs import programs_for
from eov_jax.infer.requests import Request
from eov_jax.model.cache import Pool, empty_pools
from eov_jax.model.network import Params
from eov_jax.prompt.prompter import Prompter
from eov_jax.sharding.rules import replicated, row_sharding
from eov_jax.slis.grammar import build_grammar


class Engine:
    """Any thread may `submit`, and any may `step`: a step advances the requests of all."""

    def __init__(self, prompter: Prompter, params: Params, mesh: Mesh, capacity: Capacity) -> None:
        self.capacity = capacity
        self.counts: Counter[str] = Counter()  # of "pictures" encoded, and tokens "prefilled" and "generated"
        config = self._config = prompter.config
        self._mesh, self._end_id, self._dtype = mesh, prompter.end_id, params["decoder.embedding"].dtype
        self._text = {name: value for name, value in params.items() if name.startswith("decoder.")}
        self._vision = {name: value for name, value in params.items() if name not in self._text}
        self._programs = programs_for(config, mesh, capacity, self._dtype, prompter.end_id)
        self._grammar = None
        if prompter.vocabulary:
            markers = prompter.markers.values()
            grammar = build_grammar(prompter.vocabulary, config.decoder.vocab_size, prompter.end_id, markers)
            self._grammar = self._put(grammar, replicated(mesh))
        blank = np.zeros(self._programs.visual_shape, self._dtype)
        self._no_pictures = [self._put(blank)] * (1 + config.deepstack * len(config.encoder.taps))
        self._arrivals: deque[Request] = deque()
        self._lanes = [Lane(capacity.slots) for _ in range(capacity.lanes)]
        self._pools: list[Pool] = []
        self._lock = threading.RLock()

    @property
    def waiting(self) -> int:
        return len(self._arrivals) + sum(len(lane.waiting) for lane in self._lanes)

    @property
    def running(self) -> int:
        return sum(len(lane.running) for lane in self._lanes)

    def submit(self, request: Request) -> None:
        self._arrivals.append(request)

    def step(self) -> None:
        """Prefills if a row is free and a request waits; otherwise decodes a burst."""
        with self._lock:
            try:
                self._allocate()
                self._route()
                if not self._prefill():
                    self._decode()
            except BaseException as error:  # the pools were donated, so no answer under way can go on
                failed = [request for lane in self._lanes for request in (*lane.running, *lane.waiting)]
                self._pools, self._lanes = [], [Lane(self.capacity.slots) for _ in self._lanes]
                for request in failed:
                    self._finish(request, error)
                raise

    def warm_up(self) -> None:
        """Compiles every declared shape, by running it on padding."""
        nothing: list[Any] = [[] for _ in self._lanes]
        with self._lock:
            self._allocate()
            for shape in self.capacity.strips:
                self._encode(nothing, shape)
            for rows in self.capacity.prefill_rows:
                self._fill(self._no_pictures, nothing, rows)
            for rows in self.capacity.decode_rows:
                self._burst(nothing, rows, 0, 0)

    def _allocate(self) -> None:
        if not self._pools:
            lanes, slots = self.capacity.lanes, self.capacity.slots
            self._pools = empty_pools(self._config.decoder, lanes, slots, self._dtype, self._mesh)

    def _route(self) -> None:
        """A new request joins the lane that has its first picture, or the idlest. A cancelled one leaves."""
        while self._arrivals:
            request = self._arrivals[0]
            homes = [lane for lane in self._lanes if len(self._lanes) > 1 and _shares(lane, request)]
            lane = min(homes or self._lanes, key=lambda lane: len(lane.waiting) + len(lane.running))
            lane.waiting.append(self._arrivals.popleft())
        for lane in self._lanes:
            for request in [request for request in (*lane.running, *lane.waiting) if request.cancelled]:
                if request in lane.running:
                    lane.release(request)
                else:
                    lane.waiting.remove(request)
                self._finish(request)

    def _prefill(self) -> bool:
        capacity = self.capacity
        if not any(lane.waiting and len(lane.running) < capacity.rows for lane in self._lanes):
            return False
        queues = [self._admit(lane) for lane in self._lanes]
        admitted = any(queues)
        while any(queues):
            shape, placed = take_round(queues, capacity.strips)
            visual = self._encode(placed, shape) if shape else self._no_pictures
            chunks = [
                [
                    (span, offset, start)
                    for span, offset in lane
                    for start in range(span.start, span.stop, capacity.chunk)
                ]
                for lane in placed
            ]
            while longest := max(map(len, chunks)):
                rows = _cover(longest, capacity.prefill_rows)
                self._fill(visual, [lane[:rows] for lane in chunks], rows)
                chunks = [lane[rows:] for lane in chunks]
            for span, _ in (pair for lane in placed for pair in lane):
                self.counts.update(pictures=int(span.patches is not None), prefilled=span.stop - span.start)
        return admitted

    def _admit(self, lane: Lane) -> deque[Span]:
        """One batch of pictures with their questions. Those with no row yet stand ready to refill one."""
        spans: deque[Span] = deque()
        patches, batch = 0, max(count * length for count, length in self.capacity.strips)
        while lane.waiting and len(lane.running) < 3 * self.capacity.rows:
            new = sum(len(p.patches.pixels) for p in lane.waiting[0].prefixes if not lane.has(p.key))
            if (patches and new and patches + new > batch) or (admitted := lane.admit()) is None:
                break
            spans += admitted
            patches += new
        return spans

    def _decode(self) -> None:
        capacity = self.capacity
        batch = [lane.reserve(capacity.rows, capacity.burst) for lane in self._lanes]
        requests = [request for lane in batch for request in lane]
        if not requests:
            return
        rows = next(size for size in capacity.decode_rows if size >= max(map(len, batch)))
        # The burst ends as soon as a row could be refilled, or the rest would fit a smaller shape.
        smaller = max((size for size in capacity.decode_rows if size < rows), default=0)
        until = len(requests) - 1 if self.waiting + self.running > len(requests) else smaller
        first_is_awaited = any(request.streams and not request.tokens for request in requests)
        burst = self._burst(batch, rows, 1 if first_is_awaited else capacity.burst, until)
        for number, (lane, members) in enumerate(zip(self._lanes, batch, strict=True)):
            for row, request in enumerate(members, start=number * rows):
                self._extend(lane, request, *(column[row] for column in burst))

    def _extend(self, lane: Lane, request: Request, tokens: Any, confidences: Any, state: int) -> None:
        new = [token for token in tokens if token >= 0]
        request.tokens += new
        request.confidences += confidences[: len(new)]
        request.state = state
        self.counts["generated"] += len(new)
        broken = not sum(confidences[: len(new)]) >= 0
        if broken or new[-1] == self._end_id or len(request.tokens) == request.max_tokens:
            lane.release(request)
            cause = "the model's logits are not finite: its weights are damaged, or its training diverged"
            self._finish(request, EovError(cause) if broken else None)
        elif request.listener and request.streams:
            request.listener(request)

    def _finish(self, request: Request, error: BaseException | None = None) -> None:
        request.prefixes, request.error, request.finished = (), error, True
        if request.listener:
            request.listener(request)

    def _encode(self, placed: Sequence[Sequence[tuple[Span, int]]], shape: tuple[int, int]) -> Any:
        return self._programs.encode(self._vision, self._put(strips_of(placed, shape, self._config.encoder)))

    def _fill(self, visual: Any, chunks: Sequence[Sequence[tuple[Span, int, int]]], rows: int) -> None:
        batch = chunks_of(chunks, rows, self.capacity, self._config.encoder.merge**2)
        self._pools = self._programs.prefill(self._text, self._pools, visual, self._put(batch))

    def _burst(
        self, batch: Sequence[Sequence[Request]], rows: int, steps: int, until: int
    ) -> list[list[Any]]:
        inputs = self._put(rows_of(batch, rows, self.capacity))
        self._pools, burst = self._programs.decode(
            self._text, self._pools, self._grammar, inputs, steps, until
        )
        return [np.asarray(column).tolist() for column in burst]

    def _put(self, arrays: Any, sharding: Any = None) -> Any:
        """Every host has all the rows, and gives its devices theirs."""
        sharding = sharding or row_sharding(self._mesh)
        if sharding.is_fully_addressable:
            return jax.device_put(arrays, sharding)
        return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), arrays)


def _shares(lane: Lane, request: Request) -> bool:
    if not request.prefixes:
        return False
    key = request.prefixes[0].key
    return lane.has(key) or any(other.prefixes and other.prefixes[0].key == key for other in lane.waiting)


def _cover(count: int, sizes: Sequence[int]) -> int:
    """The size of the next call: the least that holds all, unless over a third of it would be padding."""
    holding = next((size for size in sizes if size >= count), sizes[-1])
    filled = [size for size in sizes if size <= count]
    return filled[-1] if filled and 3 * count < 2 * holding else holding
