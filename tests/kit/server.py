"""A model server on loopback that refuses invalid requests, and misbehaves on demand."""

import contextlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from kit.rules import check_chat
from perdure import Model, Prices

DONE = b"data: [DONE]\n\n"
DROP = object()  # close the connection here
HANG = object()  # send nothing more


@dataclass
class Response:
    chunks: list
    status: int = 200
    headers: dict = field(default_factory=dict)


def sse(value):
    return b"data: " + json.dumps(value).encode() + b"\n\n"


def delta(finish=None, **fields):
    return sse({"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]})


def usage(prompt=10, completion=5, **details):
    counts = {"prompt_tokens": prompt, "completion_tokens": completion}
    return sse({"choices": [], "usage": counts | details})


def fragment(index=None, id=None, name=None, arguments=None):
    function = {k: v for k, v in {"name": name, "arguments": arguments}.items() if v is not None}
    call = {k: v for k, v in {"index": index, "id": id}.items() if v is not None}
    return delta(tool_calls=[call | {"function": function}])


def says(text, prompt=10):
    words = [delta(content=word) for word in text.replace(" ", " \0").split("\0")]
    return Response([*words, delta("stop"), usage(prompt), DONE])


def calls(*made, prompt=10):
    """Each of `made` is (id, name, arguments)."""
    parts = [fragment(i, id, name, json.dumps(args)) for i, (id, name, args) in enumerate(made)]
    return Response([*parts, delta("tool_calls"), usage(prompt), DONE])


def whole(value, status=200, headers=None):
    headers = {"content-type": "application/json", **(headers or {})}
    return Response([json.dumps(value).encode()], status, headers)


def refuses(status, message="no", code=None, headers=None, **fields):
    return whole({"error": {"message": message, "code": code, **fields}}, status, headers)


class Server:
    """`script` is a list of responses, or a function from a request's body to one.

    `pages` maps other paths to the JSON that they answer with. `visits` lists requests for those.
    """

    def __init__(self, script, check=check_chat, pages=None):
        self.pages = pages or {}
        self.visits = []
        self.script = script
        self.check = check
        self.bodies = []
        self.headers = []
        self.paths = []
        self.rejected = []
        self.closing = threading.Event()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self._http.handle_error = lambda *_: None  # a client that was killed
        self.origin = f"http://127.0.0.1:{self._http.server_port}"
        self.url = f"{self.origin}/v1"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def requests(self):
        return [json.loads(body) for body in self.bodies]

    def model(self, name="openai-chat:mock", **settings):
        defaults = {"context_window": 100_000, "prices": Prices(2.0, 10.0, 0.5)}
        return Model(name, base_url=self.url, **defaults | settings)

    def close(self):
        self.closing.set()
        self._http.shutdown()
        self._http.server_close()

    def answer(self, raw):
        body = json.loads(raw)
        try:
            self.check(body)
        except (ValueError, LookupError, TypeError) as error:
            self.rejected.append(repr(error))
            return refuses(400, repr(error))
        if callable(self.script):
            return self.script(body)
        return self.script.pop(0) if self.script else refuses(400, "the script has run out")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        owner = self.server.owner
        raw = self.rfile.read(int(self.headers["content-length"]))
        if self.path in owner.pages:
            self.do_GET()
            return
        owner.headers.append(self._headers())
        owner.paths.append(self.path)
        owner.bodies.append(raw)
        self._respond(owner.answer(raw))

    def do_GET(self):
        owner = self.server.owner
        owner.visits.append((self.command, self.path, self._headers()))
        page = owner.pages.get(self.path)
        self._respond(refuses(404) if page is None else whole(page))

    do_CONNECT = do_GET  # as a proxy, it opens no tunnel

    def _headers(self):
        return {name.lower(): value for name, value in self.headers.items()}

    def _respond(self, response):
        owner = self.server.owner
        self.send_response(response.status)
        for header in ({"content-type": "text/event-stream"} | response.headers).items():
            self.send_header(*header)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        with contextlib.suppress(OSError):
            for chunk in response.chunks:
                if chunk is HANG:
                    owner.closing.wait()
                if chunk is DROP or chunk is HANG:
                    self.close_connection = True
                    return
                if callable(chunk):
                    chunk(self)
                else:
                    self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass
