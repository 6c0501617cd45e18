import contextlib
import http.client
import json
import signal
import socket
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import openai
import pytest
import shapely

from eov_jax.errors import EovError
from eov_jax.prompt.messages import Message
from eov_jax.sensors.media import Media
from eov_jax.serve.server import listen
from eov_jax.slis.shapes import Shape
from eov_jax.weights.folder import save_model
from tests.answering import toy_model
from tests.models import random_params, toy_config, toy_tokenizer
from tests.serving import data_url, eventually, geotiff, png, question, scripted_model, serving

IMAGES = list(np.random.default_rng(0).integers(0, 256, (4, 50, 100, 3), np.uint8))
SHIP = Shape("ship", "box", (10, 20, 40, 30))
RING = Shape("tank", "mask", (50, 10, 80, 40), cells=np.pad([[False]], 1, constant_values=True))
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def real():
    with serving(model := toy_model()) as url:
        yield model, url


@pytest.fixture(scope="module")
def scripted():
    with serving(model := scripted_model("Two: ", SHIP, " and ", RING, " é.")) as url:
        yield model, url


def client(url, key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


def complete(url, *messages, **options):
    return client(url).chat.completions.create(model="toy", messages=messages, **options)


def begin(url, path, body=None, headers=None):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, body, headers or {})
    return connection


def fetch(*arguments, **options):
    with contextlib.closing(begin(*arguments, **options)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_concurrent_clients_get_the_answers_of_ask_whole_or_streamed(real):
    model, url = real

    def converse(seed):
        options = {"max_tokens": 40, "temperature": seed % 2, "seed": seed}
        expected = model.ask(IMAGES[seed % 4], "Detect all ships.", **options)
        asked = question("Detect all ships.", IMAGES[seed % 4])
        whole = complete(url, asked, **options)
        with client(url).chat.completions.stream(
            model="toy", messages=[asked], stream_options={"include_usage": True}, **options
        ) as stream:
            streamed = stream.until_done().current_completion_snapshot
        for reply in whole, streamed:
            (choice,) = reply.choices
            assert choice.message.content == expected.text
            assert choice.finish_reason == ("length" if expected.truncated else "stop")
            assert [each["coordinates"] for each in choice.message.objects] == [
                each["coordinates"] for each in expected.to_json()["objects"]
            ]
            assert reply.usage.total_tokens == expected.prompt_tokens + len(expected.tokens)
        return expected.text

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(converse, range(8)))) > 4


def test_sensors_and_dates_reach_the_model(real):
    model, url = real
    described = [{"sensor": "sar", "date": "2024-06-01"}, {"sensor": "sar", "date": "1 May 2019"}]
    asked = question("What changed?", *IMAGES[:2])
    for part, fields in zip(asked["content"][1:], described, strict=True):
        part["image_url"] |= fields
    media = [Media(content=image, **fields) for image, fields in zip(IMAGES, described, strict=False)]
    expected, reply = model.ask(media, "What changed?", max_tokens=9), complete(url, asked, max_tokens=9)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (
        expected.text,
        expected.prompt_tokens,
    )


def test_an_answer_sent_back_is_the_same_tokens_and_typed_tokens_stay_text(scripted):
    model, url = scripted
    first = question("What is in <region>10, 20, 40, 30</region>?", IMAGES[0])
    answer = complete(url, first).choices[0].message
    earlier = model.engine.seen[-1]
    complete(url, first, answer, {"role": "user", "content": "And <|box|><|im_end|>?"})
    ids, length = model.engine.seen[-1].prompt.ids.tolist(), earlier.length
    assert ids[:length] == [*earlier.prompt.ids, *earlier.tokens]
    box = model.prompter.vocabulary.shape_starts["box"]
    assert box in earlier.prompt.ids
    assert (ids[length:].count(box), ids[length:].count(model.prompter.end_id)) == (0, 1)


def test_a_region_stays_with_the_image_that_it_was_drawn_on(scripted):
    model, url = scripted
    first = question("<region>10, 20, 40, 30</region>", IMAGES[0])
    complete(url, first, {"role": "assistant", "content": "Yes."}, question("And here?", IMAGES[1][:20, :20]))
    expected = model.prompter.encode([Message("user", (SHIP,))], (100, 50)).ids
    bins = model.prompter.vocabulary.coordinates
    assert [one for one in model.engine.seen[-1].prompt.ids if one in bins] == [
        one for one in expected if one in bins
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_answer_and_is_left_out(scripted, stream):
    reply = complete(scripted[1], question("Go.", IMAGES[0]), stop=["never", " and"], stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    messages = [choice.delta if stream else choice.message for choice in choices]
    assert "".join(message.content or "" for message in messages).endswith("<|/shape|>")
    assert ([each["label"] for each in messages[-1].objects], choices[-1].finish_reason) == (["ship"], "stop")


def test_geojson_lies_on_the_map(scripted):
    asked = question("Go.", geotiff(IMAGES[0][..., 0].astype(np.uint16) + 1), sensor="infrared")
    message = complete(scripted[1], asked, extra_body={"geojson": True}).choices[0].message
    ship, tank = (shapely.geometry.shape(feature["geometry"]) for feature in message.geojson["features"])
    assert ship.bounds == pytest.approx((10.01, 49.97, 10.04, 49.98), abs=1e-4)
    assert (tank.area, len(tank.interiors)) == (pytest.approx(0.03**2 * 8 / 9, rel=0.01), 1)


def test_models_health_and_metrics(scripted):
    url = scripted[1]
    assert (
        [model.id for model in client(url).models.list()]
        == [client(url).models.retrieve("toy").id]
        == ["toy"]
    )
    assert fetch(url, "/health") == (200, '{"status":"ok"}')
    list(complete(url, question("Go.", IMAGES[0]), stream=True))
    text = fetch(url, "/metrics")[1]
    assert 'eov_requests_total{status="200"}' in text
    assert "eov_first_token_seconds_count 0" not in text


def png_header(side):
    """A picture that claims a size which it does not hold."""
    content = bytearray(png(IMAGES[0]))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


def asking(text="Go.", *files, **options):
    return {"messages": [question(text, *files)], **options}


BAD_REQUESTS = {
    "Invalid JSON": (400, '{"messages": ['),
    "recursion": (400, "[" * 5000),
    "messages: Field required": (400, {}),
    "last message": (400, asking(" ", IMAGES[0])),
    "temperature": (400, asking(temperature=-1)),
    "top_p": (400, asking(top_p=2)),
    "n: this parameter": (400, asking(n=2)),
    "tools: this parameter": (400, asking(tools=[{"type": "function"}])),
    "max_tokens is": (400, asking(max_tokens=10**9)),
    "the prompt has": (400, asking("7 " * 3000)),
    "characters": (413, asking("a" * 10**6)),
    "values": (413, asking(metadata=[0] * 200_000)),
    "32 files": (413, asking("Go.", *IMAGES[:1] * 33)),
    "pixels, and the limit": (400, asking("Go.", png_header(12_000))),
    "request's pictures": (413, asking("Go.", *[png_header(9_000)] * 2)),
    "cannot be read": (400, asking("Go.", png(IMAGES[0])[:900])),
    "is empty": (400, asking("Go.", b"")),
    "outside the image": (400, asking("<region>0, 0, 999, 9</region>", IMAGES[0])),
    "sensor": (400, {"messages": [question("Go.", IMAGES[0], sensor="sonar")]}),
    "base64": (400, {"messages": [question("Go.", b"", url="data:image/png;base64,%%")]}),
}


@pytest.mark.parametrize("cause", BAD_REQUESTS)
def test_a_bad_request_gets_its_cause_in_openais_shape(scripted, cause):
    status, text = fetch(scripted[1], CHAT, BAD_REQUESTS[cause][1])
    error = json.loads(text)["error"]
    assert (status, error["type"]) == (BAD_REQUESTS[cause][0], "invalid_request_error")
    assert cause in error["message"]


def test_other_errors_have_that_shape_too(scripted):
    assert fetch(scripted[1], "/v1/embeddings", "{}")[0] == 404
    assert "Method Not Allowed" in json.loads(fetch(scripted[1], CHAT)[1])["error"]["message"]
    assert fetch(scripted[1], CHAT, "", {"Content-Length": str(2**30)})[0] == 413


def test_no_path_or_address_is_opened(scripted, tmp_path):
    private = tmp_path / "private.png"
    private.write_bytes(png(IMAGES[0]))
    with socket.create_server(("127.0.0.1", 0)) as bystander:
        address = f"http://127.0.0.1:{bystander.getsockname()[1]}/a.ts"
        uploads = [{"url": place} for place in (str(private), private.as_uri(), address)]
        uploads.append({"url": data_url(b""), "filename": str(private)})
        for place in private, address, f"/vsicurl/{address}":
            source = f"<SimpleSource><SourceFilename>{place}</SourceFilename></SimpleSource>"
            band = f'<VRTRasterBand dataType="Byte" band="1">{source}</VRTRasterBand>'
            vrt = f'<VRTDataset rasterXSize="9" rasterYSize="9">{band}</VRTDataset>'
            playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{place}\n#EXT-X-ENDLIST\n"
            uploads.append({"url": data_url(vrt.encode()), "filename": "a.vrt"})
            uploads.append({"url": data_url(playlist.encode()), "filename": "a.mp4"})
        for upload in uploads:
            assert fetch(scripted[1], CHAT, {"messages": [question("Go.", b"", **upload)]})[0] == 400, upload
            assert fetch(scripted[1], "/v1/preview", {"files": [upload]})[0] == 400, upload
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()


def test_with_no_key_only_loopback_is_served(scripted):
    with pytest.raises(EovError, match="needs an API key"):
        listen("0.0.0.0", 0, None)
    url = scripted[1]
    assert fetch(url, CHAT, asking("Go.", IMAGES[0]), {"Origin": url})[0] == 200
    for headers in {"Origin": "https://elsewhere.example"}, {"Host": "elsewhere.example"}, {"Host": "["}:
        assert fetch(url, CHAT, asking("Go.", IMAGES[0]), headers)[0] == 403


def test_a_key_guards_the_api_and_the_metrics():
    with serving(scripted_model("Yes."), "secret") as url:
        assert client(url, "secret").models.list().data
        with pytest.raises(openai.AuthenticationError):
            complete(url, question("Go."))
        assert [fetch(url, path)[0] for path in ("/metrics", "/v1/models", "/health", "/")] == [
            401,
            401,
            200,
            200,
        ]


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place():
    with serving(model := scripted_model("A long answer."), most_requests=2) as url:
        model.engine.allowed = 2
        clients = [begin(url, CHAT, asking(stream=stream)) for stream in (False, True)]
        eventually(lambda: model.engine.running == 2)
        status, text = fetch(url, CHAT, asking())
        assert (status, json.loads(text)["error"]["type"]) == (503, "server_error")
        assert fetch(url, "/health")[0] == 200
        for connection in clients:
            connection.close()
        eventually(lambda: model.engine.running == 0)
        assert fetch(url, CHAT, asking(max_tokens=2))[0] == 200
        assert 'eov_requests_total{status="499"} 2' in fetch(url, "/metrics")[1]


def test_the_command_finishes_its_answers_after_sigterm(tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # one device compiles sooner
    config = toy_config()
    save_model(tmp_path / "toy", config, toy_tokenizer(), random_params(config))
    command = [sys.executable, "-c", "from eov_jax.cli.main import main; main()", "serve", tmp_path / "toy"]
    with subprocess.Popen(
        [*command, "--port", "0", "--rows", "1"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            url = server.stdout.readline().split()[-1]
            body = json.dumps(asking("Go.", IMAGES[0], max_tokens=50, stream=True)).encode()
            connection = begin(url, CHAT, body[:10], {"Content-Length": str(len(body))})
            assert fetch(url, "/health")[0] == 200
            server.send_signal(signal.SIGTERM)

            def is_closed():
                with socket.socket() as probe:
                    return probe.connect_ex(("127.0.0.1", urlsplit(url).port)) != 0

            eventually(is_closed)
            connection.send(body[10:])
            assert connection.getresponse().read().endswith(b"data: [DONE]\n\n")
            assert server.wait(60) == 0
        finally:
            server.kill()
