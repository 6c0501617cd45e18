"""An OpenAI-compatible server on loopback, whose replies a test scripts."""

import contextlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Raw:
    """A response exactly as given, in place of a chat completion."""

    status: int
    body: str = "{}"
    headers: dict = field(default_factory=dict)


def completion(text, finish_reason="stop"):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return Raw(200, json.dumps({"id": "1", "object": "chat.completion", "choices": [choice]}))


class MockEndpoint:
    """`reply(request)` gives text or a `Raw`. A request is its body, plus "prompt", "pictures" and "key"."""

    def __init__(self, reply):
        self.requests = requests = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                content = request["messages"][-1]["content"]
                parts = [{"text": content}] if isinstance(content, str) else content
                request["prompt"] = "".join(part.get("text", "") for part in parts)
                request["pictures"] = [part["image_url"]["url"] for part in parts if "image_url" in part]
                request["key"] = self.headers.get("Authorization", "").removeprefix("Bearer ")
                requests.append(request)
                answer = reply(request)
                answer = completion(answer) if isinstance(answer, str) else answer
                with contextlib.suppress(ConnectionError):  # the client may have given up
                    self.send_response(answer.status)
                    for name, value in {"Content-Type": "application/json", **answer.headers}.items():
                        self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write(answer.body.encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
