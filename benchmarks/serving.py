"""A soak test of `eov serve`: one client, then many, with bad requests and disconnects among them.

    python -m benchmarks.serving runs/quickstart --seconds 300

Every answer must equal the one that the Python interface gives. The simulated scenes come round in turn,
and by default there are more of them than a small model's cache holds, so each request encodes its picture.
"""

import argparse
import base64
import http.client
import io
import itertools
import json
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import numpy as np
import psutil
from PIL import Image

import eov_jax
from benchmarks.processes import EOV
from eov_jax.data.simulator import simulate
from eov_jax.data.tasks.derive import evaluation_conversations
from eov_jax.infer.answers import Inquiry

CHAT = "/v1/chat/completions"
MAX_TOKENS = 128
TASKS = ("classify", "ground", "segment")
BAD_SHARE = LEAVING_SHARE = 0.05
BAD_BODIES = (
    '{"messages": [',
    '{"messages": [{"role": "user", "content": "Hello."}], "temperature": -1}',
    '{"messages": [{"role": "user", "content": [{"type": "text", "text": "What is it?"}, '
    '{"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}]}]}',
)


@dataclass
class Tally:
    outcomes: list[str] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    first_text: list[float] = field(default_factory=list)
    memory: list[float] = field(default_factory=list)
    rate: float = 0.0


def make_cases(name: str, count: int) -> list[tuple[str, str]]:
    """The messages of each request as JSON, and the right answer."""
    model, inquiries, messages = eov_jax.load(name, "float32"), [], []
    for index in range(count):
        record = simulate("optical", 7, index)
        scene = model.open(list(record.media))
        asked = evaluation_conversations(record, scene, [TASKS[index % len(TASKS)], "classify"])[-1].messages[
            0
        ]
        inquiries.append(Inquiry(scene.panels, scene.read(), scene.size, [[asked]]))
        Image.fromarray(scene.read()[0]).save(png := io.BytesIO(), "png")
        url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": asked.parts[0]}]
        messages.append(json.dumps([{"role": "user", "content": parts}]))
    return list(
        zip(messages, (answer.text for (answer,) in model.answer(inquiries, MAX_TOKENS)), strict=True)
    )


def exchange(
    connection: http.client.HTTPConnection, case: tuple[str, str], dice: random.Random, tally: Tally
) -> str:
    messages, expected = case
    stream, fate, start = dice.random() < 0.5, dice.random(), time.perf_counter()
    if fate < BAD_SHARE:
        connection.request("POST", CHAT, dice.choice(BAD_BODIES).encode())
        response = connection.getresponse()
        return "refused" if "error" in json.load(response) and response.status == 400 else "wrong"
    body = f'{{"messages": {messages}, "max_tokens": {MAX_TOKENS}, "stream": {json.dumps(stream)}}}'
    connection.request("POST", CHAT, body.encode())
    if fate > 1 - LEAVING_SHARE:
        if stream:
            connection.getresponse().close()
        connection.close()
        return "left"
    response, text = connection.getresponse(), ""
    if response.status != 200:
        response.read()
        return "wrong"
    if stream:
        for line in response:
            if line.startswith(b"data: {") and (
                piece := json.loads(line[6:])["choices"][0]["delta"].get("content")
            ):
                if not text:
                    tally.first_text.append(time.perf_counter() - start)
                text += piece
    else:
        text = json.load(response)["choices"][0]["message"]["content"]
    tally.seconds.append(time.perf_counter() - start)
    return "right" if text == expected else "wrong"


def soak(
    address: str, server: psutil.Process, cases: list[tuple[str, str]], clients: int, seconds: float
) -> Tally:
    tally, turns, end = Tally(), itertools.cycle(cases), time.perf_counter() + seconds

    def client(seed: int) -> None:
        connection, dice = http.client.HTTPConnection(address, timeout=600), random.Random(seed)
        while time.perf_counter() < end:
            tally.outcomes.append(exchange(connection, next(turns), dice, tally))
        connection.close()

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        running = pool.map(client, range(clients))
        for _ in range(10):
            time.sleep(seconds / 10)
            tally.memory.append(server.memory_info().rss / 2**20)
        list(running)
    tally.rate = len(tally.seconds) / (time.perf_counter() - start)
    print(
        f"{clients} at once for {seconds:.0f} s: {tally.rate:.1f} answers/s; {dict(Counter(tally.outcomes))}"
    )
    for name, values in ("whole answer", tally.seconds), ("first text", tally.first_text):
        median, slow, slowest = np.percentile(values or [np.nan], [50, 95, 99]) * 1000
        print(f"  {name}: median {median:.0f} ms, 95% {slow:.0f} ms, 99% {slowest:.0f} ms")
    print(f"  memory, MiB: {' '.join(f'{value:.0f}' for value in tally.memory)}", flush=True)
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--scenes", type=int, default=1500)
    options = parser.parse_args()

    cases = make_cases(options.model, options.scenes)
    command = [*EOV, "serve", options.model]
    with psutil.Popen(
        [*command, "--port", "0", "--precision", "float32"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            address = urlsplit(server.stdout.readline().split()[-1]).netloc
            alone = soak(address, server, cases[::-1], 1, max(options.seconds / 10, 10))
            together = soak(address, server, cases, options.clients, options.seconds)
        finally:
            server.terminate()

    wrong = (alone.outcomes + together.outcomes).count("wrong")
    growth, gain = together.memory[-1] / together.memory[2] - 1, together.rate / alone.rate
    print(
        f"wrong: {wrong}; memory over the last 70%: {growth:+.1%}; throughput: {gain:.1f} times one client's"
    )
    sys.exit(bool(wrong or growth > 0.05 or gain < 3 or server.returncode))


if __name__ == "__main__":
    main()
