import asyncio
import json

import pytest
from kit.memories import extractor, texts
from kit.programs import KILLED
from kit.promises import events
from kit.server import Response, delta
from kit.stores import traces
from kit.waiting import eventually, forever

import perdure
from perdure import (
    ChildEvent,
    ConfigError,
    InputError,
    Limits,
    TextDelta,
    ToolContext,
    ToolResult,
    TurnFailed,
    tool,
)
from perdure.components import Budget, Delegate, Memory
from perdure.core import events as ev
from perdure.testing import Call, Fail, ScriptedModel


def once(*calls):
    """Makes these calls, and then reports their results."""

    def script(request):
        results = [m["content"] for m in request.messages if m["role"] == "tool"]
        return " | ".join(results) if results else list(calls)

    return script


def tasks(*texts, to="kid"):
    return once(*(Call(to, {"task": text}) for text in texts))


def children(store, user=None):
    with perdure.open(store) as opened:
        return [thread for thread in opened.threads(user=user) if thread.parent]


def test_children_run_side_by_side_see_only_their_task_and_return_only_a_report(make, store):
    together = asyncio.Barrier(3)

    async def meet(call: ToolContext) -> str:
        await together.wait()
        return f"PRIVATE {call.user} {call.context}"

    def script(request):
        first, last = request.messages[0]["content"], request.messages[-1]
        return f"{first}: {last['content'][8:]}" if last["role"] == "tool" else Call("meet")

    inner, outer = ScriptedModel(script), ScriptedModel(tasks("a", "b", "c"))
    agent = make(outer, components=[Delegate(make(inner, name="kid", tools=[meet]))])
    reply = agent.run_sync("SECRET", thread="t", user="ada", context=7)
    assert reply.output == "a: ada 7 | b: ada 7 | c: ada 7" and reply.usage.requests == 8
    assert "PRIVATE" not in outer.requests[-1].text
    assert all("SECRET" not in r.text and r.tools == ["meet"] for r in inner.requests)
    assert [(t.parent, t.agent, t.status) for t in children(store, "ada")] == [
        ("t", "kid", "idle")
    ] * 3


def test_a_childs_typed_answer_and_its_failure_both_become_results(make):
    typed = make(['{"value": 3}'], name="kid", output=int)
    broken = make([Fail(402)], name="other")
    calls = once(
        Call("kid", {"task": "x"}), Call("other", {"task": "x"}), Call("kid", {"task": " "})
    )
    output = make(calls, components=[Delegate(typed), Delegate(broken)]).run_sync("go").output
    assert output.startswith("3 | Error: other failed (quota_exhausted)") and "is empty" in output


def test_children_stream_under_their_parent_at_any_depth(make):
    leaf = make(["deep words"], name="leaf")
    kid = make(tasks("x", to="leaf"), name="kid", components=[Delegate(leaf)])
    told = list(make(tasks("x"), components=[Delegate(kid)]).stream_sync("go"))
    own = [event.event for event in told if isinstance(event, ChildEvent)]
    deep = [event.event for event in own if isinstance(event, ChildEvent) and event.agent == "leaf"]
    assert "".join(event.text for event in deep if isinstance(event, TextDelta)) == "deep words"
    (result,) = [index for index, event in enumerate(told) if isinstance(event, ToolResult)]
    assert all(isinstance(e, ChildEvent) and e.id == told[0].id for e in told[1:result])
    assert len(own) == result - 1


async def test_a_childs_text_arrives_while_it_is_being_written(make, serve):
    def stalls():
        yield delta(content="so far")
        server.closing.wait()

    server = serve([Response(stalls())])
    agent = make(tasks("x"), components=[Delegate(make(server.model(), name="kid"))])
    async for event in agent.stream("go", thread="t"):
        if isinstance(event, ChildEvent) and event.event == TextDelta("so far"):
            await agent.thread("t").cancel()
    assert event.status == "cancelled"


def test_approvals_pass_up_through_two_generations_and_other_children_go_on(make, store):
    paid = []

    @tool(approval="operator")
    def pay(amount: int) -> str:
        paid.append(amount)
        return f"paid {amount}"

    leaf = make(once(*(Call("pay", {"amount": n}) for n in (1, 2))), name="leaf", tools=[pay])
    kid = make(tasks("x", to="leaf"), name="kid", components=[Delegate(leaf)])
    calls = once(Call("kid", {"task": "x"}), Call("free", {"task": "x"}))
    agent = make(calls, components=[Delegate(kid), Delegate(make(["free"], name="free"))])
    first, second = agent.run_sync("go", thread="t").pending
    assert (first.child, first.tool, first.operator, first.thread) == ("leaf", "pay", True, "t")
    with perdure.open(store) as opened:
        assert opened.pending() == [first, second]
        with pytest.raises(InputError, match="child's"):
            opened.thread(next(t.id for t in children(store) if t.agent == "leaf")).approve_sync()
    agent.thread("t").approve_sync(first.id, arguments={"amount": 5}, by="olga")
    assert (agent.resume_sync("t").pending, paid) == ((second,), [5])
    agent.thread("t").deny_sync(by="olga")
    output = agent.resume_sync("t").output
    assert "paid 5" in output and "denied" in output and output.endswith("free") and paid == [5]


@pytest.mark.slow(any_store=True)
def test_a_child_runs_a_tool_once_across_a_crash_a_wait_and_a_restart(folder):
    folder.write("""
        def a() -> str:
            return str(trace("a"))
        @tool(approval=True)
        def b() -> str:
            return str(trace("b"))
        def inner(request):
            done = results(request)
            if done and trace("deaths", "other") <= 4:
                die()
            return [Call("a"), Call("b"), " ".join(done)][len(done)]
        limits = Limits(max_crashes=9)
        kid = Agent(ScriptedModel(inner), name="kid", tools=[a, b], limits=limits)
        outer = ScriptedModel(lambda r: "".join(results(r)) or Call("kid", {"task": "x"}))
        agent = Agent(outer, components=[Delegate(kid)])
    """)
    run = ("run", "go", "--agent", "app:agent", "--thread", "t", "--message-id", "m", "--json")
    assert [folder.perdure(*run).returncode for _ in range(5)] == [KILLED] * 4 + [3]
    assert folder.command("approve", "t").returncode == 0
    assert json.loads(folder.perdure(*run).stdout)["output"] == "1 1"
    assert folder.lines() == ["a", "b"]


@pytest.mark.parametrize("state", ["running", "parked"])
async def test_cancelling_the_parent_ends_its_children(make, store, state):
    inner = ScriptedModel(forever if state == "running" else once(Call("gate")))
    kid = make(inner, name="kid", tools=[tool(name="gate", approval=True)(lambda: 1)])
    agent = make(tasks("a", "b"), components=[Delegate(kid)])
    running = asyncio.ensure_future(agent.run("go", thread="t"))
    await eventually(lambda: running.done() or (state == "running" and len(inner.requests) == 2))
    assert await agent.thread("t").cancel()
    await running
    ends = [events(store, child.id, ev.TurnEnded)[0].status for child in children(store)]
    assert ends == ["cancelled"] * 2


def test_children_together_spend_no_more_than_their_parent_has_or_than_they_were_given(make):
    inner = ScriptedModel(lambda _: Call("step"))
    kid = make(inner, name="kid", tools=[tool(name="step")(lambda: 1)])
    with pytest.raises(TurnFailed, match="budget of steps"):
        make(tasks("a", "b", "c"), components=[Delegate(kid), Budget(steps=10)]).run_sync("go")
    assert len(inner.requests) == 9
    given = make(tasks("a"), components=[Delegate(kid, budget=Budget(steps=2))])
    assert "budget_exceeded" in given.run_sync("go").output and len(inner.requests) == 11


def test_depth_is_bounded_by_the_first_parent(make):
    inner = ScriptedModel(tasks("x", to="leaf"))
    kid = make(inner, name="kid", components=[Delegate(make([], name="leaf"))])
    agent = make(tasks("x"), components=[Delegate(kid)], limits=Limits(max_depth=1))
    assert "no tool named 'leaf'" in agent.run_sync("go").output and inner.requests[0].tools == []


def test_explore_has_the_parents_model_and_deps_and_only_its_read_only_tools(make):
    @tool(read_only=True)
    def look(call: ToolContext) -> str:
        return call.deps

    def wreck() -> None:
        raise AssertionError

    def script(request):
        exploring = "explore" not in request.tools
        return (once(Call("look"), Call("wreck")) if exploring else tasks("x", to="explore"))(
            request
        )

    agent = make(script, tools=[look, wreck], deps="seen", components=[Delegate.explore()])
    assert (
        agent.run_sync("go").output
        == "seen | Error: There is no tool named 'wreck'. The tools are: look."
    )
    with pytest.raises(ConfigError, match="takes an Agent"):
        Delegate("explore")


def test_a_task_is_never_mined_and_forgetting_the_parent_takes_its_children(make, store):
    leaf = make(["zqreport"], name="leaf")
    inner = ScriptedModel(tasks("zqtask", to="leaf"), side=extractor)
    kid = make(inner, name="kid", components=[Memory(), Delegate(leaf)])
    make(tasks("note zqtask."), components=[Delegate(kid)]).run_sync("go", thread="t")
    assert texts(store) == [] and not any(request.purpose for request in inner.requests)
    with perdure.open(store) as opened:
        assert len(opened.forget(user="local", thread="t").threads) == 3
    assert traces(store, "zqtask", "zqreport") == []


@pytest.mark.parametrize("how", ["cancel", "deploy"])
def test_an_abandoned_child_is_ended_and_what_it_spent_still_counts(make, store, how):
    steps = [Call("step"), Call("step"), Call("gate")]
    tools = [tool(name="step")(lambda: 1), tool(name="gate", approval=True)(lambda: 1)]
    kid, budget = make(steps, name="kid", tools=tools), Budget(steps=20, per="thread")
    agent = make(tasks("a"), components=[Delegate(kid), budget])
    agent.run_sync("go", thread="t")
    agent.thread("t").fork_sync(thread="f")
    make(["ok"]).run_sync("go on", thread="f")
    assert [child.status for child in children(store)] == ["waiting"]
    agent.thread("t").cancel_sync() if how == "cancel" else agent.thread("t").approve_sync()
    with pytest.raises(TurnFailed, match="budget of steps"):
        make(lambda _: "ok", components=[Budget(steps=4, per="thread")]).run_sync(
            "go on", thread="t"
        )
    assert [child.status for child in children(store)] == ["idle"]


def test_a_child_with_no_price_cannot_spend_under_a_limit_of_cost(make, caplog):
    inner = ScriptedModel(["report"])
    agent = make(tasks("a"), components=[Delegate(make(inner, name="kid"), budget=Budget(cost=1))])
    assert "budget_exceeded" in agent.run_sync("go").output and inner.requests == []
    assert "price of" in caplog.text


def test_a_child_goes_on_when_its_parent_is_given_more_time(make):
    inner = ScriptedModel(lambda request: forever() if stuck else "report")
    agent, stuck = (
        make(tasks("a"), components=[Delegate(make(inner, name="kid")), Budget(seconds=0.3)]),
        True,
    )
    with pytest.raises(TurnFailed, match="seconds"):
        agent.run_sync("go", thread="t")
    stuck = False
    assert agent.resume_sync("t", budget=Budget(seconds=600)).output == "report"


def test_only_its_parent_runs_a_child_and_one_that_was_erased_is_not_started_again(make, store):
    inner = ScriptedModel(once(Call("gate")))
    kid = make(inner, name="kid", tools=[tool(name="gate", approval=True)(lambda: 1)])
    agent = make(tasks("a"), components=[Delegate(kid)])
    agent.run_sync("go", thread="t")
    with pytest.raises(InputError, match="child's"):
        kid.resume_sync(children(store)[0].id)
    with perdure.open(store) as opened:
        opened.forget(user="local", thread=children(store)[0].id)
    agent.thread("t").deny_sync()
    assert "erased" in agent.resume_sync("t").output and len(inner.requests) == 1
