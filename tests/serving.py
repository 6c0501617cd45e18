"""A server on a loopback port of its own, and a model that says what a test tells it to."""

import base64
import contextlib
import io
import threading
import time
from collections import Counter

import numpy as np
import rasterio
from PIL import Image

from eov_jax.infer.service import Service
from eov_jax.prompt.messages import Message
from eov_jax.serve.app import create_app
from eov_jax.serve.server import address_of, listen, make_server
from tests.answering import toy_model


class ScriptedEngine:
    """Answers every request with `parts`, a token at each step, up to `allowed` tokens."""

    waiting = 0

    def __init__(self, model, parts):
        self.capacity, self.counts, self.parts = model.engine.capacity, Counter(), parts
        self.allowed, self.seen, self._active, self._prompter = 10**6, [], [], model.prompter

    @property
    def running(self):
        return len(self._active)

    def submit(self, request):
        self.seen.append(request)
        self._active.append(request)

    def step(self):
        time.sleep(0.001)
        for request in list(self._active):
            turns = [Message("user", ("",)), Message("assistant", tuple(self.parts))]
            encoded = self._prompter.encode(turns, request.size)
            script = encoded.ids[encoded.supervised].tolist()[: request.max_tokens]
            if len(request.tokens) < self.allowed:
                request.tokens.append(script[len(request.tokens)])
                request.confidences.append(1.0)
            request.finished = request.cancelled or request.tokens == script
            if request.finished:
                self._active.remove(request)
            request.listener(request)


def scripted_model(*parts):
    model = toy_model()
    model.engine = ScriptedEngine(model, parts)
    return model


@contextlib.contextmanager
def serving(model, api_key=None, **options):
    service = Service(model)
    server = make_server(create_app(service, "toy", api_key, **options))
    with listen("127.0.0.1", 0, api_key) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield address_of(listener)
        finally:
            model.engine.allowed = 10**6
            server.should_exit = True
            thread.join()
            service.close()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def geotiff(values):
    """Its pixels are a thousandth of a degree, from 10 east and 50 north."""
    height, width = values.shape
    place = {"crs": "EPSG:4326", "transform": rasterio.Affine(0.001, 0, 10, 0, -0.001, 50)}
    with rasterio.MemoryFile() as memory:
        with memory.open(
            driver="GTiff", width=width, height=height, count=1, dtype=values.dtype, **place
        ) as file:
            file.write(values, 1)
        return memory.read()


def data_url(content):
    content = png(content) if isinstance(content, np.ndarray) else content
    return f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"


def question(text, *files, **described):
    """A user's message. The text goes first, as most clients send it."""
    parts = [{"type": "image_url", "image_url": {"url": data_url(file), **described}} for file in files]
    return {"role": "user", "content": [{"type": "text", "text": text}, *parts]}
