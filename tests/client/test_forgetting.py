import asyncio
import contextlib
import json
import random
import sqlite3

import pytest
from kit.memories import extractor, texts
from kit.programs import KILLED
from kit.promises import events, read_records
from kit.stores import traces

import perdure
from perdure import Attachment, InputError, NotFound, PerdureError
from perdure.components import Memory
from perdure.components.memory.delivery import Delivery
from perdure.core import events as ev
from perdure.core.component import Component
from perdure.core.event import Source
from perdure.runtime import blocking
from perdure.store.sqlite import scrubber
from perdure.testing import Call, ScriptedModel

WORD, STEM = "zqwalking", "zqwalk"


def big(word: str) -> str:
    return f"{word} " + "filler " * 12_000


def script(request):
    last = request.messages[-1]
    if last["role"] == "user" and str(last["content"]).startswith("call "):
        _, name, arguments = last["content"].split(" ", 2)
        return Call(name, arguments)
    return "ok"


@pytest.fixture
def model():
    return ScriptedModel(script, side=extractor, context_window=4000)


@pytest.fixture
def agent(make, model):
    return make(model, tools=[big], components=[Memory()])


def spread(agent, db, user="ada"):
    """Put what `user` is known by into blocks, notes, tool results, summaries and the index."""
    agent.run_sync("hello", thread="other", user=user)
    agent.run_sync('call memory_search {"query": "has"}', thread="other", user=user)
    for _ in range(12):
        agent.run_sync("word " * 300, thread="other", user=user)
    db.search("hello", user=user)


def test_forgetting_a_thread_leaves_no_byte_and_other_threads_go_on(agent, model, db, store):
    agent.run_sync("early", thread="noted", user="ada")
    agent.run_sync("note kept.", thread="safe", user="ada")
    agent.run_sync(
        f"note {WORD}.", thread=f"t-{WORD}", user="ada", message_id=f"m-{WORD}", context=WORD
    )
    file = Attachment(f"{WORD} file".encode(), name=f"{WORD}.txt")
    agent.run_sync("look", thread=f"t-{WORD}", user="ada", attachments=[file])
    agent.run_sync(f'call big {{"word": "{WORD}"}}', thread=f"t-{WORD}", user="ada")
    agent.run_sync("late", thread="noted", user="ada")
    spread(agent, db)
    agent.run_sync("note theirs.", thread="t", user="bob")
    bob = list(db.export(user="bob"))
    planned = db.forget(user="ada", thread=f"t-{WORD}", dry_run=True)
    assert len(traces(store, STEM)) >= 3 and len(texts(store, "ada")) == 2
    receipt = db.forget(user="ada", thread=f"t-{WORD}")
    assert traces(store, STEM) == [] and receipt.unfinished is None
    assert (receipt.changed_threads, len(receipt.memories), receipt.objects) == (
        ("noted", "other"),
        1,
        2,
    )
    assert (planned.events, planned.memories) == (receipt.events, receipt.memories)
    assert list(db.export(user="bob")) == bob and texts(store, "ada") == ["Has kept."]
    for thread in ("noted", "other"):
        assert agent.run_sync("go on", thread=thread, user="ada").output == "ok"
        asked = [request for request in model.requests if not request.purpose][-1].text
        assert "Has kept" in asked and STEM not in asked and "[erased]" not in asked
    assert traces(store, STEM) == [] and db.search("hello", user="ada")
    with pytest.raises(PerdureError, match="erased"):
        db.explain("other", call=1, user="ada").body  # noqa: B018


def test_a_summary_that_was_made_from_a_copy_is_erased_too(make, db, store):
    model = ScriptedModel(script, side=extractor, context_window=4000)
    agent = make(model, components=[Memory()])
    memory = db.add_memory(f"Has {WORD}.")

    class Quoting(Component):
        name = "quoting"

        def prepare(self, state, moment):
            block = [r for r in records if getattr(r.event, "section", "") == "memory"]
            sources = (Source(block[0].seq, block[0].seq),)
            fresh = moment.thread.view.entries[-1].text == "quote"
            return [ev.NoteAdded("test", text=WORD, sources=sources)] if fresh else ()

    agent.run_sync("hello", thread="t")
    records = blocking.wait(read_records(store, "t"))
    make(model, components=[Memory(), Quoting()]).run_sync("quote", thread="t")
    while len(events(store, "t", ev.PrefixCut)) < 3:
        agent.run_sync("word " * 300, thread="t")
    assert all(WORD in cut.summary for cut in events(store, "t", ev.PrefixCut))
    db.forget(user="local", memory=memory.id)
    assert traces(store, STEM) == []
    while len(events(store, "t", ev.PrefixCut)) < 4:
        agent.run_sync("word " * 300, thread="t")


def test_forgetting_a_memory_takes_its_history_and_the_reply_that_proposed_it(agent, db, store):
    agent.run_sync("note zqold. note kept.", thread="t", user="ada")
    agent.run_sync("swap zqold for zqnew.", thread="t", user="ada")
    new = db.memories(user="ada")[-1]
    db.edit_memory(new.id, f"Has {WORD}.", user="ada")
    spread(agent, db)
    assert len(db.forget(user="ada", memory=new.id).memories) == 2
    assert [traces(store, word) for word in (STEM, "has zqold", "has zqnew", "spoke of zq")] == [
        []
    ] * 4
    assert texts(store, "ada", "all") == ["Has kept."] and db.memories(user="ada")[0].quote
    assert [message.text for message in db.history("t", user="ada")] == ["[erased]", "ok"] * 2
    assert traces(store, "zqold", "zqnew") == []


def test_a_thread_can_go_and_leave_its_memories_with_no_source(agent, db, store):
    agent.run_sync(f"note tea. {WORD}", thread=f"t-{WORD}", user="ada")
    spread(agent, db)
    assert db.forget(user="ada", thread=f"t-{WORD}", keep_memories=True).memories == ()
    (memory,) = db.memories(user="ada")
    assert (memory.text, memory.quote, memory.thread, memory.message_id) == (
        "Has tea.",
        None,
        None,
        None,
    )
    assert traces(store, STEM) == []


def test_forgetting_the_source_of_an_old_fact_leaves_the_new_one_its_quote(agent, db, store):
    agent.run_sync("note acme.", thread="a"), agent.run_sync("swap acme for globex.", thread="b")
    db.forget(user="local", thread="a")
    (memory,) = db.memories(which="all")
    assert (memory.quote, memory.reason, memory.supersedes) == ("swap acme for globex", None, None)


def test_forgetting_a_user_takes_their_name_and_spares_an_object_that_another_has(agent, db, store):
    for user in (WORD, "bob"):
        agent.run_sync("note tea.", thread="t", user=user, attachments=[b"shared"])
        spread(agent, db, user)
    rows = list(db.export(user=WORD))
    assert {row.get("type") for row in rows} == {None, "memory", "derivation", "event", "object"}
    receipt = db.forget(user=WORD)
    assert receipt.events == sum(row.get("type") == "event" for row in rows)
    assert (sorted(receipt.threads), receipt.objects, traces(store, STEM)) == (
        ["other", "t"],
        0,
        [],
    )
    assert list(db.export(user=WORD)) == [] and db.forget(user=WORD).events == 0
    assert agent.run_sync("again", thread="t", user="bob").output == "ok"
    assert agent.run_sync("anew", thread="t", user=WORD).output == "ok"


async def test_rows_that_moved_between_pages_leave_no_copy(store):
    rng = random.Random(0)
    async with perdure.open(store) as opened:
        logs = [(await opened._store.open_log("notes", f"u{n % 2}", str(n))).id for n in range(40)]
        writes = []
        for n in range(6000):
            index = rng.randrange(40)
            text = (WORD if index % 2 else "other") + "." * rng.randrange(600)
            writes.append(
                opened._store.append(logs[index], [ev.MessageReceived(str(n), text=text)])
            )
        await asyncio.gather(*writes)
        await opened.forget(user="u1")
        assert traces(store, STEM) == []


@pytest.mark.parametrize("scope", ["user", "thread"])
@pytest.mark.parametrize("stage", ["request", "tool", "extraction"])
async def test_work_in_flight_cannot_bring_it_back(make, store, scope, stage):
    reached, go = asyncio.Event(), asyncio.Event()

    async def at(here, value):
        if here == stage:
            reached.set()
            with contextlib.suppress(asyncio.CancelledError):  # an effect may ignore it
                await go.wait()
        return value

    async def slow() -> str:
        return await at("tool", big(WORD))

    steps = [lambda _: at("request", Call("slow")), WORD]
    model = ScriptedModel(steps, side=lambda r: at("extraction", extractor(r)))
    async with perdure.open(store) as opened:
        async with make(model, tools=[slow], components=[Memory()]) as agent:
            running = asyncio.ensure_future(agent.run(f"note {WORD}.", thread="t", user="zqada"))
            await reached.wait()
            await opened.forget(user="zqada", thread="t" if scope == "thread" else None)
            go.set()
            with contextlib.nullcontext() if stage == "extraction" else pytest.raises(NotFound):
                await running
        assert await opened.memories(user="zqada") == await opened.threads(user="zqada") == []
        assert traces(store, STEM, *(["zqada"] if scope == "user" else [])) == []


@pytest.mark.parametrize("stage", ["delivery", "tool", "summary", "extraction"])
async def test_a_running_thread_loses_an_erased_memory_and_finishes(
    make, store, monkeypatch, stage
):
    async def at(here, value=None):
        if here == stage and waiting:
            await opened.forget(user="local", memory=waiting.pop().id)
        return value

    async def work() -> str:
        runs.append(1)
        return await at("tool", "worked")

    async def deliver(self, runtime, plain=Delivery.run):
        return await at("delivery", await plain(self, runtime))

    monkeypatch.setattr(Delivery, "run", deliver)
    model = ScriptedModel(script, side=lambda r: at(r.purpose, extractor(r)), context_window=4000)
    async with perdure.open(store) as opened:
        waiting, runs = [await opened.add_memory(f"Has {WORD}.")], []
        async with make(model, tools=[work], components=[Memory()]) as agent:
            for text in ("call work {}", "note tea.", *["word " * 400] * 8):
                assert (await agent.run(text, thread="t")).output == "ok"
        assert (waiting, runs, traces(store, STEM)) == ([], [1], [])
        assert [memory.text for memory in await opened.memories()] == ["Has tea."]


@pytest.mark.sqlite
def test_an_open_reader_leaves_the_scrub_owed_until_the_next_opening(agent, store, monkeypatch):
    monkeypatch.setattr(scrubber, "WAIT_S", 0)
    agent.run_sync(WORD, thread="t")
    with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM events").fetchall()
        with perdure.open(store) as opened:
            assert "reading" in opened.forget(user="local").unfinished
            assert opened.threads() == [] and "erasure" in opened.verify().faults[0]
        assert traces(store, STEM)
        reader.rollback()
        with perdure.open(store):
            assert traces(store, STEM) == []


@pytest.mark.sqlite
@pytest.mark.parametrize("point", ["_scrub", "remove"])
def test_a_crash_midway_is_finished_by_the_next_opening(agent, folder, store, point):
    agent.run_sync(f'call big {{"word": "{WORD}"}}', thread="t")
    folder.write(f"""
        import perdure
        from perdure.store.sqlite import scrubber
        owner = scrubber.SqliteScrubber if {point!r} == "_scrub" else scrubber.ObjectFolder
        setattr(owner, {point!r}, lambda *_: die())
        with perdure.open() as store:
            store.forget(user="local")
    """)
    assert folder.run("app.py").returncode == KILLED and traces(store, STEM)
    assert folder.perdure("threads").returncode == 0 and traces(store, STEM) == []


def test_what_to_forget_must_be_named_clearly(db):
    with pytest.raises(InputError, match="user must be a string"):
        db.forget(user=None)
    for options in ({"thread": "t", "memory": "m"}, {"keep_memories": True}):
        with pytest.raises(InputError, match="not both"):
            db.forget(user="ada", **options)
    for options in ({"thread": "t"}, {"memory": db.add_memory("Has tea.", user="bob").id}):
        with pytest.raises(NotFound):
            db.forget(user="ada", **options)


@pytest.mark.slow
def test_the_commands_keep_and_erase_memories(agent, folder, store):
    def row(*arguments):
        result = folder.perdure(*arguments, "--user", "ada", "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    agent.run_sync(f"note {WORD}.", thread="t", user="ada")
    id = row("memory", "list")["id"]
    assert row("memory", "edit", id, "Has zqtea.")["text"] == "Has zqtea."
    assert row("memory", "delete", id)["status"] == "deleted"
    assert row("memory", "undo")["status"] == "active"
    assert f'"note {WORD}" (thread t' in folder.perdure("memory", "why", id, "--user", "ada").stdout
    assert row("memory", "off") == {"on": False}
    stranger = folder.perdure("memory", "why", id)
    assert stranger.returncode == 1 and "not found" in stranger.stderr
    assert "Has zqtea." in folder.perdure("export", "--user", "ada").stdout
    unasked = folder.perdure("forget", "--user", "ada")
    assert unasked.returncode == 2 and "the thread t, with 1 message" in unasked.stderr
    assert row("forget", "--dry-run")["memories"] == [id] and traces(store, STEM, "zqtea")
    assert row("forget", "--yes")["threads"] == ["t"] and traces(store, STEM, "zqtea") == []


def test_a_deleted_twin_is_erased_with_the_memory(db, store):
    db.delete_memory(db.add_memory(f"Has {WORD}.").id)
    db.forget(user="local", memory=db.add_memory(f"has {WORD}").id)
    assert traces(store, STEM) == []
