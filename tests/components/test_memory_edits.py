"""What an edited message does to memories and to search."""

import asyncio

import pytest
from kit.documents import obedient, use
from kit.memories import extractor, texts
from kit.waiting import eventually

import perdure
from perdure.agent import thread as thread_module
from perdure.components import Memory
from perdure.testing import Fail, ScriptedModel


@pytest.fixture
def model():
    return ScriptedModel(obedient, side=extractor)


@pytest.fixture
def agent(make, model):
    return make(model, components=[Memory()])


def say(agent, *messages, thread="t"):
    for number, text in enumerate(messages, 1):
        agent.run_sync(text, thread=thread, message_id=f"m{number}")


def statuses(db):
    return {memory.text: memory.status for memory in db.memories(which="all")}


def id_of(db, text):
    return next(memory.id for memory in db.memories(which="all") if memory.text == text)


def last_turn(model):
    return [request for request in model.requests if not request.purpose][-1].text


def test_an_edit_withdraws_what_was_learned_from_that_message_and_the_later_ones(agent, model, db):
    say(agent, "note cat.", "note acme.", "note dog.")
    say(agent, "note bike.", thread="other")
    agent.thread("t").edit_sync("m2", "note apex.")
    assert [m.text for m in db.memories()] == ["Has cat.", "Has bike.", "Has apex."]
    assert "acme" not in last_turn(model) and "dog" not in last_turn(model)
    assert "acme" not in model.requests[-1].text  # nor is it context for the extractor
    receipt = db.why(id_of(db, "Has acme.")).history[-1]
    assert (receipt.action, receipt.thread, receipt.message_id) == ("withdrawn", "t", "m2")
    assert "replaced by an edit" in receipt.reason


def test_a_withdrawal_that_was_undone_is_not_made_again(agent, db):
    say(agent, "note acme.")
    agent.thread("t").edit_sync("m1", "hello", new_id="m9")
    db.undo_memory()
    agent.run_sync("more", thread="t")
    agent.thread("t").edit_sync("m9", "hello again")
    assert statuses(db) == {"Has acme.": "active"}


def test_what_the_withdrawn_memories_replaced_comes_back_until_that_is_undone(agent, model, db):
    say(agent, "note oslo.", thread="first")
    say(agent, "swap oslo for rome.", "swap rome for bern.")
    agent.thread("t").edit_sync("m1", "hello")
    gone = {"Has rome.": "withdrawn", "Has bern.": "withdrawn"}
    assert statuses(db) == {"Has oslo.": "active"} | gone
    assert "Has oslo." in last_turn(model)
    db.undo_memory(id_of(db, "Has bern."))
    assert [memory.text for memory in db.memories()] == ["Has bern."]


def test_a_memory_does_not_come_back_if_its_own_message_was_edited_away(agent, db):
    say(agent, "note oslo.", thread="a")
    say(agent, "swap oslo for rome.", thread="b")
    agent.thread("a").edit_sync("m1", "hello")
    assert [memory.text for memory in db.memories()] == ["Has rome."]
    agent.thread("b").edit_sync("m1", "hello")
    assert db.memories() == []


def test_a_request_to_drop_a_memory_is_taken_back_only_if_it_is_the_edited_message(agent, db):
    say(agent, "note cat. note dog. note eel.", thread="first")
    say(agent, "drop cat.", "drop eel.")
    agent.thread("t").edit_sync("m1", "drop dog.")
    assert [memory.text for memory in db.memories()] == ["Has cat."]


@pytest.mark.parametrize("said", ["note acme.", "swap oslo for acme."])
def test_a_fact_that_the_new_text_states_too_ends_up_in_force(agent, db, said):
    say(agent, "note oslo.", thread="first")
    say(agent, said)
    before = [memory.text for memory in db.memories()]
    agent.thread("t").edit_sync("m1", f"Well, {said}", new_id="new")
    assert [memory.text for memory in db.memories()] == before
    assert db.memories()[-1].message_id == "new"


def test_a_memory_that_the_user_reworded_stays_and_a_pending_one_goes(make, model, db):
    agent = make(model, components=[Memory(review=True)])
    say(agent, "note cat. note dog.")
    db.edit_memory(id_of(db, "Has cat."), "Has two cats.")
    agent.thread("t").edit_sync("m1", "hello")
    assert statuses(db) == {"Has two cats.": "pending", "Has dog.": "withdrawn"}
    assert db.undo_memory(id_of(db, "Has dog.")).status == "pending"


def test_an_agent_without_memory_withdraws_too(agent, make, db):
    say(agent, "note acme.")
    make(obedient).thread("t").edit_sync("m1", "note apex.")
    assert statuses(db) == {"Has acme.": "withdrawn"}


@pytest.mark.parametrize("next_thread", ["t", "other"])
def test_an_edit_that_a_crash_cut_short_reaches_the_next_request_of_any_thread(
    agent, model, db, monkeypatch, next_thread
):
    async def crash(*_):
        raise OSError("killed")

    say(agent, "note acme.")
    monkeypatch.setattr(thread_module, "apply_stored_edits", crash)
    with pytest.raises(OSError, match="killed"):
        agent.thread("t").edit_sync("m1", "hello")
    assert statuses(db) == {"Has acme.": "active"}
    agent.run_sync("hello", thread=next_thread)
    assert statuses(db) == {"Has acme.": "withdrawn"}
    assert "acme" not in last_turn(model)


def test_a_message_that_was_still_to_be_extracted_is_never_read(make, store):
    broken = make(ScriptedModel(obedient, side=lambda _: Fail(400)), components=[Memory()])
    say(broken, "note acme.")
    model = ScriptedModel(obedient, side=extractor)
    make(model, components=[Memory()]).thread("t").edit_sync("m1", "note apex.")
    assert texts(store, which="all") == ["Has apex."]
    assert not any("acme" in request.text for request in model.requests)


async def test_an_extraction_that_is_under_way_adds_nothing_after_the_edit(make, store):
    asked, edited = asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()

    async def slow(request):
        loop.call_soon_threadsafe(asked.set)
        await eventually(edited.is_set)
        return extractor(request)

    def reply(request):
        if "apex" in request.text:
            edited.set()
        return "ok"

    agent = make(ScriptedModel(reply, side=slow), components=[Memory(catch_up_s=0.01)])
    async with agent:
        await agent.run("note acme.", thread="t", message_id="m1")
        await asked.wait()
        await agent.thread("t").edit("m1", "note apex.")
    async with perdure.open(store) as db:
        assert [memory.text for memory in await db.memories(which="all")] == ["Has apex."]


def test_no_search_lists_a_superseded_message_but_a_fork_that_shows_it_is_found(agent, db):
    say(agent, "My plan is zqold", "and then zqlater")
    assert [hit.thread for hit in db.search("zqold")] == ["t"]
    agent.thread("t").fork_sync(thread="before", at="m1")
    agent.thread("t").edit_sync("m1", "My plan is zqnew")
    agent.thread("t").fork_sync(thread="after")
    assert [hit.thread for hit in db.search("zqold")] == ["before"]
    assert db.search("zqlater") == db.search("zqold", thread="t") == []
    assert sorted(hit.thread for hit in db.search("zqnew")) == ["after", "t"]
    assert "and then" not in use(agent, "memory_search", query="zqlater")


def test_every_change_can_be_undone_after_an_edit_took_back_a_replacement(agent, db):
    say(agent, "note cat.", "swap cat for dog.")
    agent.thread("t").edit_sync("m1", "Never mind.")
    for _ in range(4):
        db.undo_memory()
    assert db.memories() == []
