"""Memory beside `Agent(prompt=...)`, which is the whole system prompt."""

import pytest
from kit.memories import extractor
from kit.stores import traces

from perdure.components import Memory
from perdure.testing import ScriptedModel

PROMPT = "Before. {memories} After. {other}"
EMPTY = "Before.  After. {other}"


@pytest.fixture
def model():
    return ScriptedModel(lambda _: "ok", side=extractor)


def last(model):
    return [request for request in model.requests if not request.purpose][-1]


def system(model):
    return last(model).messages[0]["content"]


@pytest.mark.parametrize("prompt", [PROMPT, lambda: PROMPT], ids=["text", "function"])
def test_memories_stand_where_the_prompt_has_its_placeholder(make, model, caplog, prompt):
    agent = make(model, prompt=prompt, components=[Memory()])
    agent.run_sync("note tea.")
    assert system(model) == EMPTY
    agent.run_sync("hello")
    assert system(model).startswith("Before. What you remember")
    assert system(model).endswith("- fact: Has tea.\n</memories> After. {other}")
    assert not caplog.records


def test_a_later_memory_arrives_as_a_note_and_leaves_the_prompt_as_it_was(make, model, db):
    agent = make(model, prompt=PROMPT, components=[Memory()])
    agent.run_sync("hello", thread="t")
    db.add_memory("Has jam.")
    agent.run_sync("again", thread="t")
    assert system(model) == EMPTY and "Has jam." in last(model).text


def test_an_erased_memory_leaves_the_prompt_and_the_store(make, model, db, store):
    memory = db.add_memory("Has zqquince.")
    agent = make(model, prompt=PROMPT, components=[Memory()])
    agent.run_sync("hi", thread="t")
    db.forget(user="local", memory=memory.id)
    agent.run_sync("hi", thread="t")
    assert system(model) == EMPTY and traces(store, "zqquince") == []


@pytest.mark.parametrize("enabled", [True, False])
def test_the_placeholder_is_emptied_while_memory_is_off(make, model, db, enabled):
    db.add_memory("Has tea.")
    db.switch_memory(not enabled)
    make(model, prompt=lambda: PROMPT, components=[Memory(enabled=enabled)]).run_sync("hi")
    assert system(model) == EMPTY


def test_a_thread_follows_a_prompt_that_gains_and_loses_its_placeholder(make, model, db):
    db.add_memory("Has tea.")
    told = []
    for prompt in ("Only this.", PROMPT, "Only this.", PROMPT, None):
        make(model, prompt=prompt, components=[Memory()]).run_sync("hi", thread="t")
        told.append((system(model).count("Has tea."), last(model).text.count("Has tea.")))
    assert told == [(0, 0), (1, 1), (0, 0), (1, 1), (1, 1)]


def test_a_prompt_with_no_placeholder_is_reported_once(make, model, caplog):
    agent = make(model, name="shop", prompt="Only this.", components=[Memory()])
    for thread in "ttu":
        agent.run_sync("hello", thread=thread)
    (warning,) = caplog.records
    assert "'shop'" in warning.getMessage() and "Put {memories} in" in warning.getMessage()
