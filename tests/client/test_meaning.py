"""Search by meaning, against an embeddings server that knows a few subjects."""

import asyncio
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from kit.stores import contents, sql

import perdure
from perdure import ConfigError, Embedder
from perdure.components import Memory
from perdure.store.search.vectors import packed
from perdure.testing import Remember, ScriptedModel

SUBJECTS = [("vegetarian", "dinner", "food"), ("cello", "music"), ("parcel", "order")]


def vector(text):
    noise = [(byte - 128) / 4000 for byte in hashlib.sha256(text.encode()).digest()]
    subjects = [float(any(word in text.lower() for word in words)) for words in SUBJECTS]
    return [*subjects, float(not any(subjects)), *noise]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        server = self.server
        server.requests.append((self.path, dict(self.headers), body))
        texts = body.get("input") or [r["content"]["parts"][0]["text"] for r in body["requests"]]
        server.texts += texts
        server.before(texts)
        data = [{"index": at, "embedding": vector(text)} for at, text in enumerate(texts)]
        reply = {"data": data[::-1], "embeddings": [{"values": vector(text)} for text in texts]}
        status, reply = server.fault or (200, reply)
        try:
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())
        except ConnectionError:
            pass

    def log_message(self, *_):
        pass


@pytest.fixture
def api():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.texts, server.fault, server.before = [], [], None, lambda _: None
        url = f"http://127.0.0.1:{server.server_port}/v1"
        server.embedder = lambda name="openai:a", **more: Embedder(name, base_url=url, **more)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def said(*texts):
    return [{"thread": f"t{n}", "role": "user", "content": text} for n, text in enumerate(texts)]


def texts(found):
    return [each.text for each in found]


def holds(store, text):
    return any(packed(vector(text)) in data for data in contents(store).values())


def test_memories_and_messages_are_found_by_meaning_and_only_by_their_user(store, api):
    with perdure.open(store, embedder=api.embedder()) as db:
        db.import_messages(said("I am vegetarian.", "I play the cello."), user="ada")
        for text in ("Is vegetarian.", "Plays the cello."):
            db.add_memory(text, user="ada")
        db.add_memory("Awaits a parcel.", user="bob")
        assert texts(db.search("food", user="ada")) == ["I am vegetarian."]
        assert db.search("food", user="ada", thread="t1") == []
        assert texts(db.search_memories("food", user="ada")) == ["Is vegetarian."]
        assert db.search_memories("food", user="bob") == []
        assert db.search("", user="ada") == []


def test_an_exact_identifier_comes_before_any_likeness(store, api):
    with perdure.open(store, embedder=api.embedder()) as db:
        db.import_messages(said("AB-123", *(f"My order, a parcel {n}" for n in range(5))))
        assert db.search("order AB-123")[0].text == "AB-123"


def test_a_memory_behind_newer_ones_reaches_a_prompt_by_meaning(store, make, api):
    with perdure.open(store) as db:
        for text in ("Is vegetarian.", *(f"Has thing {n}." for n in range(30))):
            db.add_memory(text)
    for embedder in (None, api.embedder()):
        model = ScriptedModel(["ok"])
        make(model, components=[Memory(embedder=embedder, budget_tokens=50)]).run_sync("Dinner?")
        assert ("Is vegetarian." in str(model.requests[0].messages)) == bool(embedder)


def test_what_a_turn_taught_is_embedded_after_it(store, make, api):
    model = ScriptedModel(["ok"], side=lambda _: Remember("Plays the cello."))
    make(model, components=[Memory(embedder=api.embedder())]).run_sync("I play the cello.")
    assert holds(store, "Plays the cello.")
    assert holds(store, "I play the cello.")


def test_a_text_is_embedded_once_until_the_model_changes(store, api):
    for name, times in (("openai:a", 1), ("openai:a", 1), ("openai:b", 2)):
        with perdure.open(store, embedder=api.embedder(name)) as db:
            db.add_memory("Is vegetarian.")
            assert texts(db.search_memories("food")) == ["Is vegetarian."]
        assert api.texts.count("Is vegetarian.") == times
    assert sql(store, "SELECT count(*) FROM vectors") == [(1,)]


@pytest.mark.parametrize("what", ["memory", "thread", "user"])
def test_erasure_leaves_no_byte_of_a_vector_and_keeps_the_others(store, api, what):
    with perdure.open(store, embedder=api.embedder()) as db:
        db.import_messages(said("I am vegetarian.", "I play the cello."), user="ada")
        memory = db.add_memory("Is vegetarian.", user="ada")
        db.add_memory("Plays the cello.", user="ada")
        search = db.search if what == "thread" else db.search_memories
        gone = "I am vegetarian." if what == "thread" else "Is vegetarian."
        assert texts(search("food", user="ada")) == [gone]
        assert holds(store, gone)
        target = {"memory": {"memory": memory.id}, "thread": {"thread": "t0"}, "user": {}}[what]
        db.forget(user="ada", **target)
        assert not holds(store, gone)
        api.texts.clear()
        assert search("food", user="ada") == []
        assert len(search("music", user="ada")) == (what != "user")
        assert set(api.texts) <= {"food", "music"}


async def test_a_text_that_is_erased_while_it_is_embedded_leaves_no_vector(store, api):
    loop = asyncio.get_running_loop()
    async with perdure.open(store, embedder=api.embedder()) as db:
        memory = await db.add_memory("Is vegetarian.")

        def erase(given):
            if memory.text in given:
                asyncio.run_coroutine_threadsafe(db.forget(memory=memory.id), loop).result()

        api.before = erase
        assert await db.search_memories("food") == []
    assert memory.text in api.texts
    assert not holds(store, memory.text)


@pytest.mark.parametrize(
    "fault",
    [
        (500, {"error": "bad key hunter2-hunter2"}),
        (200, "no"),
        (200, {"data": []}),
        (200, {"data": [7]}),
        (200, {"data": [{"embedding": ["a", "b"]}]}),
    ],
)
def test_a_broken_embedder_leaves_search_by_words_and_one_warning(store, api, caplog, fault):
    api.fault = fault
    with perdure.open(store, embedder=api.embedder(api_key="hunter2-hunter2")) as db:
        db.add_memory("Is vegetarian.")
        assert db.search_memories("food") == []
        assert texts(db.search_memories("vegetarian")) == ["Is vegetarian."]
    assert caplog.text.count("so searches go by words") == len(api.requests) == 1
    assert "hunter2" not in caplog.text


@pytest.mark.slow(any_store=True)
def test_an_embedder_that_hangs_costs_no_turn(store, make, api):
    released = threading.Event()
    api.before = lambda _: released.wait()
    with perdure.open(store) as db:
        for n in range(9):
            db.add_memory(f"Has thing {n}.")
    agent = make(lambda _: "ok", components=[Memory(embedder=api.embedder(), budget_tokens=20)])
    try:
        assert [agent.run_sync("Dinner?").output for _ in range(2)] == ["ok", "ok"]
        assert len(api.requests) == 1
    finally:
        released.set()


@pytest.mark.parametrize(
    ("name", "path", "header"),
    [
        ("openai:a", "/v1/embeddings", ("authorization", "Bearer k")),
        ("google:a", "/v1/models/a:batchEmbedContents", ("x-goog-api-key", "k")),
    ],
)
async def test_a_provider_gets_its_own_request_and_no_secret(api, name, path, header):
    embedder = api.embedder(name, api_key="k", text_prefix="passage: ")
    secret = "ghp_" + hashlib.sha256().hexdigest()[:36]
    found = await embedder.embed(["food", f"My token is {secret}"])
    assert found[0] == vector("passage: food")
    assert api.requests[0][0] == path
    assert header in api.requests[0][1].items()
    assert secret not in str(api.texts)


@pytest.mark.parametrize(
    ("make_one", "message"),
    [
        (lambda: Embedder("anthropic:claude"), "cannot be an embedder"),
        (lambda: Embedder("openai:a"), "Set OPENAI_API_KEY"),
        (lambda: Embedder("minilm"), "provider:name"),
        (lambda: Embedder("local:default", base_url="http://a"), "takes no base_url"),
        (lambda: Embedder("local:default", min_similarity=2), "from -1 to 1"),
        (lambda: Memory(embedder=True), "must be an Embedder"),
    ],
)
def test_a_wrong_embedder_is_refused_at_once(make_one, message):
    with pytest.raises(ConfigError, match=message):
        make_one()


@pytest.mark.parametrize("newer", [["blue"], ["blue", "whale"], ["blue"] * 9 + ["whale"]])
def test_an_old_exact_match_is_found_behind_thousands_that_share_a_word(store, newer):
    rows = [{"thread": "old", "role": "user", "content": "I saw a blue whale"}]
    for n in range(9000):
        rows.append({"thread": "new", "role": "user", "content": f"{newer[n % len(newer)]} {n}"})
    with perdure.open(store) as db:
        db.import_messages(rows)
        assert db.search("blue whale")[0].thread == "old"


@pytest.mark.slow
async def test_the_local_model_gives_the_same_vectors_from_onnx_and_from_safetensors(store):
    names = ("local:default", "local:sentence-transformers/all-MiniLM-L6-v2")
    (one,), (other,) = [await Embedder(name).embed(["Is vegetarian."]) for name in names]
    product = sum(a * b for a, b in zip(one, other, strict=True))
    assert product**2 > 0.95 * sum(a * a for a in one) * sum(b * b for b in other)
    async with perdure.open(store, embedder=Embedder("local:default")) as db:
        for text in ("Is vegetarian.", "Plays the cello.", "Lives in Oslo."):
            await db.add_memory(text)
        assert (await db.search_memories("food"))[0].text == "Is vegetarian."
