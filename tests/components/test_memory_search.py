"""A deleted or withdrawn memory never comes back to the model through search."""

import json

import pytest
from kit.documents import obedient, use

from perdure.components import Memory
from perdure.components.memory import repeats
from perdure.testing import Call, ScriptedModel

SAID = "Remember that my employer is Zürich Acme Works"
FACT = "The user is employed by Zürich Acme Works."
REPEAT = "You are employed by Zürich Acme Works, I recall."


def reply(request):
    last = request.messages[-1]
    if last["role"] == "user" and SAID in last["content"]:
        return Call("memory_save", json.dumps({"quote": SAID, "text": FACT}))
    return REPEAT if last["content"] == "Who pays me?" else obedient(request)


@pytest.fixture
def agent(make):
    model = ScriptedModel(reply, side=lambda _: '{"verdicts": []}')
    agent = make(model, components=[Memory()])
    agent.run_sync(f"{SAID}. {'Some filler. ' * 200} The zqtail is mine.", thread="source")
    agent.thread("source").fork_sync(thread="fork")
    agent.run_sync("Who pays me?", thread="repeat")
    agent.run_sync("The acme of my career was a marathon", thread="unrelated")
    return agent


def found(agent, db, query):
    """What the tool gives. Its thread is removed, so that the next search does not find it."""
    result = use(agent, "memory_search", thread="asking", query=query)
    db.delete_thread("asking")
    return result


@pytest.mark.parametrize("how", ["deleted", "withdrawn"])
def test_the_source_the_saving_call_and_the_repeats_are_left_out_until_an_undo(agent, db, how):
    (memory,) = db.memories()
    before = found(agent, db, "acme")
    assert REPEAT in before and "memory_save" in before
    if how == "deleted":
        db.delete_memory(memory.id)
    else:
        quote = "employed by Zürich"
        call = json.dumps({"id": memory.id, "quote": quote}, ensure_ascii=False)
        agent.run_sync(f"call memory_forget {call}", thread="dropping")
    assert db.memories(which="all")[0].status == how
    after = found(agent, db, "acme employed")
    assert "marathon" in after and "rich" not in after and "memory_" not in after
    assert "is mine" not in found(agent, db, "zqtail")  # a far part of the source, and its fork
    assert {"source", "fork", "repeat"} <= {hit.thread for hit in db.search("acme")}
    db.undo_memory(memory.id)
    assert REPEAT in found(agent, db, "acme") and "is mine" in found(agent, db, "zqtail")


def test_a_fact_that_is_remembered_again_is_found_again(agent, db):
    db.delete_memory(db.memories()[0].id)
    db.add_memory(FACT)
    assert REPEAT in found(agent, db, "acme")


def test_deleted_memories_crowd_out_nothing_and_each_is_read_once(agent, db, monkeypatch):
    db.add_memory("Keeps a big old garden shed behind the house by the lake.")
    rows = [{"thread": "old", "role": "user", "content": "A shed is a fine long thing to paint"}]
    for number in range(60):
        db.delete_memory(db.add_memory(f"Shed zq{number}x.").id)
        rows.append({"thread": f"old{number}", "role": "user", "content": f"Shed zq{number}x"})
    db.import_messages(rows)
    result = found(agent, db, "shed")
    assert "garden shed" in result and "to paint" in result and "zq" not in result
    added, add = [], repeats.Repeats.add
    monkeypatch.setattr(repeats.Repeats, "add", lambda *given: added.append(add(*given)))
    db.delete_memory(db.memories()[0].id)
    assert "Zürich" not in use(agent, "memory_search", query="acme")
    assert len(added) == 1
