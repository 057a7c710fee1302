import asyncio
import json

import pytest
from kit import services
from kit.memories import extractor, texts
from kit.programs import finished
from kit.promises import events
from kit.server import Response, delta
from kit.stores import traces
from kit.waiting import eventually, forever, until

import perdure
from perdure import InputError, NotFound, TextDelta, ToolContext, TurnFailed, tool
from perdure.components import Memory
from perdure.core import events as ev
from perdure.testing import Call, Fail, ScriptedModel


def echo(request):
    return f"re {request.messages[-1]['content'][:12]}"


def shown(model):
    request = [request for request in model.requests if not request.purpose][-1]
    return [message["content"] for message in request.messages]


def said(thread, **options):
    return [message.text for message in thread.history_sync(**options)]


async def test_a_cancel_keeps_partial_text_out_of_the_models_view(make, serve):
    def stalls():
        yield delta(content="Half an ans")
        server.closing.wait()

    server = serve([Response(stalls())])
    agent = make(server.model())
    async for event in agent.stream("go", thread="t"):
        if isinstance(event, TextDelta):
            await make([]).thread("t").cancel()
    assert (event.status, event.partial) == ("cancelled", "Half an ans")
    cut = (await agent.thread("t").history())[-1]
    assert (cut.text, cut.error) == ("Half an ans", True)
    await make(model := ScriptedModel(["ok"])).run("next", thread="t")
    assert "Half" not in model.requests[0].text


@pytest.mark.slow(any_store=True)
def test_the_command_cancels_a_turn_in_another_process_or_in_none(folder, store):
    folder.write("""
        async def slow() -> str:
            trace("started")
            await asyncio.sleep(600)
        agent = Agent(ScriptedModel([Call("slow")]), tools=[slow])
        print(agent.run_sync("go", thread=sys.argv[1]).status)
    """)
    live, dead = folder.start("app.py", "live"), folder.start("app.py", "dead")
    until(lambda: len(folder.lines()) == 2)
    dead.kill(), dead.wait()
    for thread in ("live", "dead"):
        assert "Cancelled" in folder.perdure("cancel", thread).stderr
        assert [end.status for end in events(store, thread, ev.TurnEnded)] == ["cancelled"]
    assert finished(live).stdout == "cancelled\n"
    assert "no such turn" in folder.perdure("cancel", "dead").stderr


@pytest.mark.parametrize("steer", [True, False])
async def test_a_message_in_mid_turn_steers_or_queues_as_its_sender_chooses(make, store, steer):
    async def work() -> str:
        sent.append(asyncio.ensure_future(listen()))
        await eventually(lambda: len(events(store, "t", ev.MessageReceived)) == 2)
        return "worked"

    async def listen():
        return [
            e async for e in agent.stream("note blue.", thread="t", message_id="m", steer=steer)
        ]

    model, sent = ScriptedModel([Call("work"), echo, echo], side=extractor), []
    async with make(model, tools=[work], components=[Memory()]) as agent:
        first, (*told, second) = await agent.run("paint", thread="t"), await sent[0]
        assert second.output == "re note blue." == "".join(event.text for event in told)
        assert first.output == (second.output if steer else "re worked")
        assert await agent.run("note blue.", thread="t", message_id="m") == second
    assert len(events(store, "t", ev.TurnEnded)) == (1 if steer else 2)
    assert [m.text for m in await agent.thread("t").history()].index("note blue.") == 4 - steer
    assert texts(store) == ["Has blue."]


def test_steering_with_no_turn_under_way_is_an_ordinary_message(make):
    assert make(echo).run_sync("hi", steer=True).output == "re hi"


def test_steering_a_parked_turn_waits_for_it_and_outlives_compaction(make):
    page = tool(name="page")(lambda: "word " * 150)
    gate = tool(name="gate", approval=True)(lambda: "open")
    model = ScriptedModel([Call("gate"), *[Call("page")] * 40, "done"], context_window=2000)
    agent = make(model, tools=[gate, page])
    agent.run_sync("go", thread="t")
    assert agent.run_sync("in blue", thread="t", steer=True).status == "waiting"
    agent.thread("t").approve_sync()
    assert agent.resume_sync("t").output == "done"
    assert shown(model)[:2] == ["go", "in blue"] and "Summary" in shown(model)[2]


def test_a_queued_message_that_is_refused_breaks_nothing(make):
    agent = make(lambda request: Fail(400) if "poison" in request.text else "ok")
    agent.send_sync("one", thread="t"), agent.send_sync("poison", thread="t")
    with pytest.raises(TurnFailed):
        agent.resume_sync("t")
    assert agent.run_sync("three", thread="t").output == "ok"


def test_a_fork_repeats_no_effect_and_shares_no_key(make, store):
    keys = []

    def act(call: ToolContext) -> str:
        keys.append(call.idempotency_key)
        return "acted"

    def script(request):
        return "done" if request.messages[-1]["role"] == "tool" else Call("act")

    model, other = ScriptedModel(script), ScriptedModel(script, name="other")
    agent = make([model, other], tools=[act])
    for name in ("one", "two"):
        agent.run_sync(name, thread="t", message_id=name)
    fork = agent.thread("t").fork_sync("one", thread="f", model=other)
    assert said(fork) == ["one", "", "acted", "done"] and len(keys) == 2
    assert agent.run_sync("one", thread="f", message_id="one").output == "done" and len(keys) == 2
    agent.run_sync("deux", thread="f", message_id="two")
    assert len(set(keys)) == 3 and shown(other)[-3] == "deux" and len(said(agent.thread("t"))) == 8
    with pytest.raises(InputError, match="already"):
        agent.thread("t").fork_sync(thread="f")
    for at in ("nope", 999):
        with pytest.raises(NotFound):
            agent.thread("t").fork_sync(at)


@pytest.mark.parametrize("kind", [services.Chat, services.Anthropic, services.Responses])
def test_a_fork_at_any_position_is_idle_valid_and_runs_nothing(make, serve, store, kind):
    runs = []
    act = tool(name="act")(lambda: runs.append(1))
    steps = iter([services.Say("Both.", [("act", {}), ("act", {})]), "done"])
    agent = make(kind(serve, lambda _: next(steps, "ok")).model(), tools=[act])
    agent.send_sync("one", thread="t"), agent.send_sync("queued", thread="t", message_id="q")
    agent.resume_sync("t")
    lengths = set()
    for seq in range(1, len(events(store)) + 1):
        fork = agent.thread("t").fork_sync(seq)
        lengths.add(len(said(fork)))
        assert agent.run_sync("go on", thread=fork.id).output == "ok"
    assert lengths == {1, 4, 5, 6, 7} and len(runs) == 2
    with pytest.raises(InputError, match="still waiting"):
        agent.run_sync("queued", thread=agent.thread("t").fork_sync(1).id, message_id="q")


def test_a_fork_of_a_parked_turn_waits_for_nothing_and_the_source_still_does(make, folder):
    agent = make([Call("gate")], tools=[tool(name="gate", approval=True)(lambda: 1)])
    agent.run_sync("go", thread="t")
    name = json.loads(folder.perdure("fork", "t", "--json").stdout)["thread"]
    assert agent.thread(name).pending_sync() == () != agent.thread("t").pending_sync()
    assert "it was not run" in said(agent.thread(name))[-1]


def long_thread(make):
    written = iter(range(99))
    model = ScriptedModel(echo, side=lambda _: f"S{next(written)}.", context_window=2000)
    agent = make(model)
    for n in range(40):
        agent.run_sync(f"<{n}> " + "word " * 80, thread="t", message_id=str(n))
    asked = [request.messages for request in model.requests if not request.purpose]
    return agent, model, asked


def test_a_fork_and_an_edit_go_on_from_the_checkpoint_that_applied_then(make):
    agent, model, asked = long_thread(make)
    n = next(n for n in range(40) if "S0." in asked[n][0]["content"]) + 1
    agent.run_sync("instead", thread=agent.thread("t").fork_sync(str(n - 1)).id)
    forked = shown(model)
    agent.thread("t").edit_sync(str(n), "instead")
    assert forked == shown(model) == [*(m["content"] for m in asked[n][:-1]), "instead"]


def test_an_edit_supersedes_what_followed_and_the_old_branch_stays_readable(make, store):
    model = ScriptedModel([echo] * 4 + [Call("recall", {"query": "two three"}), echo])
    agent = make(model)
    thread = agent.thread("t")
    for name in ("one", "two", "three"):
        agent.run_sync(name, thread="t", message_id=name, context={"n": name})
    reply = thread.edit_sync("two", "deux", new_id="e")
    assert reply.output == "re deux" and shown(model) == ["one", "re one", "deux"]
    assert thread.edit_sync("two", "deux", new_id="e") == reply
    assert said(thread) == ["one", "re one", "deux", "re deux"]
    old = [message.text for message in thread.history_sync(superseded=True) if message.superseded]
    assert old == ["two", "re two", "three", "re three"]
    assert events(store, "t", ev.MessageReceived)[-1].context == '{"n": "two"}'
    assert not events(store, "t", ev.EntryRestored)
    agent.run_sync("look", thread="t")
    assert "three" not in shown(model)[-1]
    with pytest.raises(InputError, match="already superseded"):
        thread.edit_sync("three", "trois")


async def test_an_edit_cancels_the_turn_that_is_running(make):
    model = ScriptedModel([forever, echo])
    agent = make(model)
    running = asyncio.ensure_future(agent.run("tpyo", thread="t", message_id="m"))
    await eventually(lambda: model.requests)
    assert (await agent.thread("t").edit("m", "typo")).output == "re typo"
    assert (await running).status == "cancelled" and shown(model) == ["typo"]


def test_a_fork_is_not_mined_and_forgetting_reaches_it(make, store):
    model = ScriptedModel(lambda _: "ok", side=extractor)
    agent = make(model, components=[Memory()])
    agent.run_sync("note zqtea.", thread="other")
    agent.run_sync("note zqjam.", thread="t", attachments=[b"zqjam file"], message_id="m")
    agent.thread("t").fork_sync(thread="e").edit_sync("m", "ok")
    agent.thread("t").fork_sync(thread="f").fork_sync(thread="g")
    agent.run_sync("note own.", thread="g")
    assert (
        sum('"note zqjam."' in r.text.split("New (")[-1] for r in model.requests if r.purpose) == 1
    )
    with perdure.open(store) as opened:
        opened.forget(user="local", thread="other")
        assert traces(store, "zqtea") == []
        assert opened.forget(user="local", thread="t").changed_threads == ("e", "f", "g")
    assert traces(store, "zqjam") == [] and texts(store) == ["Has own."]
    agent.thread("g").fork_sync(thread="h")
    assert {agent.run_sync("go on", thread=thread).output for thread in "fgh"} == {"ok"}
