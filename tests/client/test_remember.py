"""Memory without an agent: `remember`, `search_memories` and a block for a prompt."""

import json
from datetime import UTC, datetime
from functools import partial
from urllib.parse import quote

import pytest
from kit.memories import extractor
from kit.stores import traces

from perdure import InputError, PerdureError
from perdure.components import Hooks, Memory
from perdure.testing import Fail, Remember, ScriptedModel, Withdraw


def chat(*texts, **more):
    pairs = (
        [{"role": "user", "content": t} | more, {"role": "assistant", "content": "Ok."}]
        for t in texts
    )
    return [message for pair in pairs for message in pair]


def test_a_conversation_is_read_once_and_keeps_its_dates_and_receipts(db):
    model, when = ScriptedModel([], side=extractor), datetime(2020, 5, 4, tzinfo=UTC)
    options = {"user": "ada", "model": model, "metadata": {"app": "shop"}}
    (tea,) = db.remember(chat("Hello there", "note tea.", at=when), **options)
    assert (tea.text, tea.at, tea.quote, tea.metadata) == (
        "Has tea.",
        when,
        "note tea",
        {"app": "shop"},
    )
    assert "note tea." in [message.text for message in db.history(tea.thread, user="ada")]
    assert db.remember(chat("Hello there", "note tea.", at=when), **options) == []
    assert len(model.requests) == 1
    grown = chat("Hello there", "note tea.", at=when) + chat("swap tea for jam.")
    (jam,) = db.remember(grown, **options)
    assert jam.supersedes == tea.id and len(model.requests) == 2
    assert db.search_memories("jam", user="ada", metadata={"app": ["shop", "x"]}) == [jam]
    assert db.search_memories("jam", user="ada", metadata={"app": "mail"}) == []
    assert db.search_memories("jam", user="bo") == [] and db.verify().faults == []
    older = db.remember(chat("swap jam for oats.", at="2019-01-01T00:00:00Z"), **options)
    assert older == [] and db.memories(user="ada") == [jam]


def test_it_goes_on_after_an_outage_and_one_bad_message_costs_only_itself(db):
    is_down, seen = [False, True], []

    def side(request):
        if is_down and is_down.pop(0):
            return Fail(401)
        return "???" if "poison" in request.text.rpartition("New (")[2] else extractor(request)

    options = {"model": ScriptedModel([], side=side), "memory": Memory(max_messages=2)}
    messages = chat("note a1.", "note b2.", "poison", "note c3.")
    with pytest.raises(PerdureError, match=r"401.*Run this again"):
        db.remember(messages, **options)
    assert [memory.text for memory in db.memories()] == ["Has a1.", "Has b2."]
    changed = db.remember(messages, progress=lambda *counts: seen.append(counts), **options)
    assert [memory.text for memory in changed] == ["Has c3."] and seen == [(1, 2), (2, 2)]


def test_a_killed_call_asks_nothing_twice_and_adds_nothing_twice(folder):
    folder.write("""
        import perdure
        from perdure.testing import Remember

        def side(request):
            word = request.text.split()[-1].strip('".')
            if trace(word) == 1 and word == "jam":
                os.kill(os.getpid(), 9)
            return Remember(f"Likes {word}.")

        def main():
            said = [{"role": "user", "content": f"I like {word}."} for word in ("tea", "jam")]
            with perdure.open() as db:
                db.remember(said, model=ScriptedModel([], side=side), memory=Memory(max_messages=1))
                print([memory.text for memory in db.memories()])
    """)
    outputs = [folder.start("-c", "import app; app.main()").communicate()[0] for _ in range(2)]
    assert outputs == ["", "['Likes tea.', 'Likes jam.']\n"]
    assert folder.lines() == ["tea", "jam", "jam"]


@pytest.mark.parametrize("scope", ["memory", "thread", "user"])
def test_erasure_takes_the_memory_its_topics_and_the_requests_that_made_it(db, store, scope):
    model = ScriptedModel([], side=[Remember("Is zqvegan.", topics="zqfood, diet")])
    (memory,) = db.remember("I am zqvegan", user="ada", model=model, metadata={"k": "zqmeta"})
    assert db.search_memories("zqfood", user="ada") == [memory]
    named = {"memory": {"memory": memory.id}, "thread": {"thread": memory.thread}, "user": {}}
    db.forget(user="ada", **named[scope])
    assert traces(store, "zqvegan", "zqfood") == [] and db.verify().faults == []
    assert scope == "memory" or traces(store, "zqmeta") == []  # the conversation has it too


def test_an_export_restores_topics_ends_and_metadata(db):
    model = ScriptedModel([], side=[Remember("In Rome until 2090-01-01.", topics="travel")])
    (memory,) = db.remember("In Rome for long", user="ada", model=model, metadata={"k": 1})
    db.import_messages(json.loads(json.dumps([*db.export(user="ada")])), user="bo")
    assert db.memories(user="bo") == [memory] and memory.until.year in (2089, 2090)


def test_topics_bring_a_memory_to_a_prompt_from_behind_newer_ones(make, db):
    side = [Remember("Is vegetarian.", topics="food, dinner, diet")]
    db.remember("I am vegetarian.", model=ScriptedModel([], side=side))
    for number in range(30):
        db.add_memory(f"Owns stamp number {number}.")
    make(model := ScriptedModel(["ok"]), components=[Memory(budget_tokens=60)]).run_sync("Dinner?")
    assert "Is vegetarian." in model.requests[0].text
    assert "Is vegetarian." in db.memory_prompt("Dinner?", budget_tokens=60)
    assert "Is vegetarian." not in db.memory_prompt(budget_tokens=60)


@pytest.mark.parametrize(
    ("said", "text", "quote"),
    [
        ("I am a vet, and my bank asks for the word walnut.", "Is a vet.", "I am a vet"),
        ("Hi! What a day. I keep bees and goats", "Keeps goats and bees.", "I keep bees and goats"),
        ("我在Google做设计师", "用户在Google做设计师", "我在Google做设计师"),
        ("No meat for me", "Is vegetarian.", "No meat for me"),
    ],
)
def test_code_quotes_the_words_that_a_memory_rests_on(db, said, text, quote):
    model = ScriptedModel([], side=[Remember(text, quote)])
    assert [memory.quote for memory in db.remember(said, model=model)] == [quote]


def test_bad_input_is_refused_and_nothing_is_stored(db):
    model = ScriptedModel([])
    for messages, options, cause in [
        (3, {}, "list of messages"),
        (["hi"], {}, "Message 1"),
        ([{"role": "user", "content": "x", "at": "soon"}], {}, "at"),
        ("hi", {"metadata": {"k": object()}}, "metadata"),
        ("hi", {"timezone": "Mars"}, "time zone"),
    ]:
        with pytest.raises(InputError, match=cause):
            db.remember(messages, model=model, **options)
    db.switch_memory(False)
    with pytest.raises(InputError, match="Memory is off"):
        db.remember("hi", model=model)
    assert db.threads() == []


async def test_over_http_it_uses_the_agents_model_and_hooks(host, store):
    hooks = Hooks(on_message=lambda text: text.replace("zqcard", "[card]"))
    site = await host(ScriptedModel([], side=extractor), components=[Memory(), hooks])
    ada = await site.user("ada")
    body = {"messages": chat("note tea. zqcard"), "metadata": {"app": "shop"}}
    (tea,) = (await ada.ok("POST", "/api/memory/remember", body))["items"]
    search = {"query": "tea", "metadata": {"app": "shop"}}
    assert (await ada.ok("POST", "/api/memory/search", search))["items"] == [tea]
    assert "- fact: Has tea." in (await ada.ok("GET", "/api/memory/prompt"))["text"]
    assert traces(store, "zqcard") == []
    for app, is_given in [("shop", True), ("mail", False)]:
        block = await ada.ok(
            "GET", f"/api/memory/prompt?metadata={quote(json.dumps({'app': app}))}"
        )
        assert ("Has tea." in block["text"]) == is_given
    moved = await ada.ok("PATCH", f"/api/memories/{tea['id']}", {"metadata": {"app": "mail"}})
    assert (moved["text"], moved["metadata"]) == ("Has tea.", {"app": "mail"})


def test_a_filter_matches_the_items_of_lists_and_refuses_operators(db):
    tea = db.add_memory("Has tea.", metadata={"tags": ["a", "b"], "size": {"cups": 2}})
    db.add_memory("Has jam.", metadata={"tags": "c"})
    for wanted in [{"tags": "a"}, {"tags": ["a"]}, {"tags": ["b", "z"]}, {"size": {"cups": 2}}]:
        assert db.memories(metadata=wanted) == db.search_memories("tea", metadata=wanted) == [tea]
        block = db.memory_prompt(metadata=wanted)
        assert "Has tea." in block and "jam" not in block
    assert db.memory_prompt("jam", budget_tokens=10, metadata={"tags": "z"}) == ""
    for wanted in [{"n": {"gt": 1}}, {"n": {"$in": [1]}}, {"OR": [{"n": 1}]}, {"n": "*"}]:
        for read in (db.memories, db.memory_prompt, partial(db.search_memories, "tea")):
            with pytest.raises(InputError, match="has no operators"):
                read(metadata=wanted)


def test_metadata_is_edited_and_passes_to_a_replacement(db, folder):
    tea = db.add_memory("Has tea.", metadata={"app": "mail"})
    assert db.edit_memory(tea.id, metadata={}).metadata == {}
    assert db.undo_memory(tea.id).metadata == {"app": "mail"}
    assert folder.command("memory", "edit", tea.id, "--metadata", '{"app": "shop"}').returncode == 0
    assert db.edit_memory(tea.id, kind="rule").metadata == {"app": "shop"}
    for command in ("prompt", "list"):
        assert "tea" in folder.command("memory", command, "--metadata", '{"app": "shop"}').stdout
        assert "tea" not in folder.command("memory", command, "--metadata", '{"app": 1}').stdout

    def remember(text, change, **options):
        return db.remember(text, model=ScriptedModel([], side=[change]), **options)

    (jam,) = remember("I swapped tea for jam.", Remember("Has jam.", replaces=tea))
    assert (jam.supersedes, jam.metadata) == (tea.id, {"app": "shop"})
    (oats,) = remember("Oats, not jam.", Remember("Has oats.", replaces=jam), metadata={"n": 1})
    assert oats.metadata == {"n": 1}
    assert remember("Forget the oats.", Withdraw(oats))[0].status == "withdrawn"


def test_a_refusal_has_a_cause_and_a_conversation_is_one_thread(db, folder):
    assert db.refused_memories() == []
    db.add_memory("Has tea.")
    model = ScriptedModel([], side=[Remember("Has tea.")])
    assert db.remember("I have tea.", model=model, thread="t") == []
    assert [(r.cause, r.thread) for r in db.refused_memories()] == [("duplicate", "t")]
    assert "duplicate" in folder.command("memory", "refused").stdout
    assert [thread.id for thread in db.threads()] == ["t"]


def test_inherited_metadata_is_erased_with_the_memory_that_gave_it(db, store):
    def remember(text, answer, **options):
        db.remember(chat(text), model=ScriptedModel([], side=[answer]), **options)

    remember("I live in Oslo.", Remember("In Oslo."), metadata={"street": "zqstorgata"})
    [old] = db.memories()
    remember("I moved to Bergen.", Remember("In Bergen.", replaces="In Oslo."))
    assert db.memories()[0].metadata == {"street": "zqstorgata"}
    db.forget(user="local", thread=old.thread)
    assert [(memory.text, memory.metadata) for memory in db.memories()] == [("In Bergen.", {})]
    assert traces(store, "zqstorgata") == []
