"""A tiny random Llama model that llama.cpp really loads, and a hub on loopback that serves it."""

import hashlib
import json
import socket
import threading
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from gguf.vocab import bytes_to_unicode
from huggingface_hub import constants

from perdure.models import local

COMMIT = "c" * 40
OWN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PERDURE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(local, "_by_request", {})
    return tmp_path / "cache" / "models"


class Checkpoint:
    """Change the attributes, then call `save`."""

    def __init__(self, folder):
        self.folder = folder
        self.template = OWN_TEMPLATE
        self.config = {
            "model_type": "llama",
            "hidden_size": 64,
            "intermediate_size": 72,  # Not a multiple of Q8_0's block.
            "num_hidden_layers": 1,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "vocab_size": 264,
            "max_position_embeddings": 16384,
            "tie_word_embeddings": True,
            "bos_token_id": 1,
            "eos_token_id": 2,
        }
        tokens = [*SPECIAL, *bytes_to_unicode().values(), "ab"]
        self.tokenizer = {
            "added_tokens": [
                {"id": number, "content": text, "special": True}
                for number, text in enumerate(SPECIAL)
            ],
            "pre_tokenizer": {
                "type": "Sequence",
                "pretokenizers": [
                    {"type": "Digits", "individual_digits": True},
                    {"type": "ByteLevel", "add_prefix_space": False},
                ],
            },
            "model": {
                "type": "BPE",
                "vocab": {text: number for number, text in enumerate(tokens)},
                "merges": ["a b"],
            },
        }
        layer = {
            "input_layernorm": (64,),
            "post_attention_layernorm": (64,),
            "self_attn.q_proj": (64, 64),
            "self_attn.k_proj": (32, 64),
            "self_attn.v_proj": (32, 64),
            "self_attn.o_proj": (64, 64),
            "mlp.gate_proj": (72, 64),
            "mlp.up_proj": (72, 64),
            "mlp.down_proj": (64, 72),
        }
        shapes = {"embed_tokens": (264, 64), "norm": (64,)}
        shapes |= {f"layers.0.{name}": shape for name, shape in layer.items()}
        random = np.random.default_rng(0)
        self.weights = {
            f"model.{name}.weight": random.normal(len(shape) == 1, 0.2, shape).astype("<f4")
            for name, shape in shapes.items()
        }

    def save(self, dtype="BF16", shards=1):
        self.folder.mkdir(exist_ok=True)
        documents = {
            "config.json": self.config,
            "tokenizer.json": self.tokenizer,
            "tokenizer_config.json": {"chat_template": self.template},
        }
        files = {
            name: f"model-{number % shards}.safetensors" if shards > 1 else "model.safetensors"
            for number, name in enumerate(self.weights)
        }
        if shards > 1:
            documents["model.safetensors.index.json"] = {"weight_map": files}
        for name, document in documents.items():
            (self.folder / name).write_text(json.dumps(document))
        for file in set(files.values()):
            self._save_weights(file, [name for name in files if files[name] == file], dtype)
        return self.folder

    def _save_weights(self, file, names, dtype):
        entries, data = {}, b""
        for name in names:
            values = self.weights[name]
            if dtype == "BF16":
                raw = (values.view("<u4") >> 16).astype("<u2").tobytes()
            else:
                raw = values.astype({"F16": "<f2", "F32": "<f4", "I8": "i1"}[dtype]).tobytes()
            span = [len(data), len(data) + len(raw)]
            entries[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": span}
            data += raw
        head = json.dumps(entries).encode()
        (self.folder / file).write_bytes(len(head).to_bytes(8, "little") + head + data)


@pytest.fixture
def tiny(tmp_path):
    return Checkpoint(tmp_path / "tiny")


@pytest.fixture
def tiny_gguf(tiny, tmp_path, capfd):
    from perdure.models.local.convert import convert

    path = convert(tiny.save(), "tiny").rename(tmp_path / "tiny.gguf")
    capfd.readouterr()
    return path


@pytest.fixture
def post():
    """Send JSON to a path of a `LocalServer`, and return the status and the body."""

    def send(server, path, body, key=None):
        with closing(HTTPConnection(urlsplit(server.base_url).netloc)) as connection:
            headers = {"Authorization": f"Bearer {key or server.api_key}"}
            connection.request("POST", path, json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, json.load(response)

    return send


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        name = path.partition(f"/resolve/{COMMIT}/")[2]
        if path == "/api/models/acme/tiny":
            files = [{"rfilename": name, "size": len(data)} for name, data in hub.files.items()]
            listing = {"id": "acme/tiny", "sha": COMMIT, "siblings": files}
            self.answer(200, json.dumps(listing).encode())
        elif not name:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif hub.gated:
            self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            etag = hashlib.sha256(hub.files[name]).hexdigest()
            self.answer(200, hub.files[name], {"ETag": etag, "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    """Holds one repository, acme/tiny."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.files, self.requests, self.gated = {}, [], False

    def publish(self, folder):
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}

    def downloaded(self):
        return {path.partition(f"{COMMIT}/")[2] for path in self.requests} - {""}

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    # The client derives this template from the endpoint when it is imported.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    resolve = socket.getaddrinfo

    def loopback_only(host, *rest, **options):
        if host != "127.0.0.1":
            pytest.fail(f"The test tried to reach {host}")
        return resolve(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield server
    server.stop()
