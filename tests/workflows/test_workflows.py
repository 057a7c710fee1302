import asyncio
import dataclasses
from datetime import date

import pytest
from kit.programs import KILLED
from kit.stores import traces
from kit.waiting import eventually
from pydantic import BaseModel

import perdure
from perdure import (
    ConfigError,
    Conflict,
    InputError,
    NotFound,
    StepContext,
    TurnFailed,
    WorkflowContext,
    WorkflowFailed,
    step,
    tool,
    workflow,
)
from perdure.testing import Call, Fail, ScriptedModel


class Order(BaseModel):
    id: int
    day: date


@dataclasses.dataclass
class Total:
    amount: float


class Declined(Exception):
    def __init__(self, code, *, hint):
        super().__init__(f"{code}: {hint}")


@pytest.fixture
def flow(store):
    return workflow(store=store)


@pytest.fixture
def db(store):
    with perdure.open(store) as opened:
        yield opened


def test_a_replay_gives_each_step_its_typed_result_and_runs_none_again(flow, db):
    calls, seen = [], []

    def load(id: int) -> Order:
        calls.append(id)
        return Order(id=id, day=date(2026, 1, 2))

    async def add(order: Order, context: StepContext) -> Total:
        calls.append((context.run, context.attempt))
        return Total(order.id * 1.5)

    @flow
    async def bill(flow: WorkflowContext, id: int) -> Total:
        order = await flow.step(load, id)
        seen.append((order, flow.now(), flow.random.random(), flow.uuid()))
        total = await flow.step(add, order)
        return Total(total.amount + (await flow.wait_for("tip"))["amount"])

    run = bill.run_sync(2, id="w")
    assert (run.status, [(p.kind, p.tool) for p in run.pending]) == ("waiting", [("signal", "tip")])
    db.signal("w", "tip", {"amount": 1})
    assert bill.run_sync(2, id="w").output == Total(4) == bill.resume_sync("w").output
    assert calls == [2, ("w", 1)] and seen[0] == seen[1] and seen[0][0].day == date(2026, 1, 2)
    with pytest.raises(Conflict, match="other arguments"):
        bill.run_sync(3, id="w")
    with pytest.raises(Conflict, match="has ended"):
        db.signal("w", "tip")
    with pytest.raises(NotFound, match="no workflow run"):
        db.signal("nope", "tip")
    with pytest.raises(InputError, match="argument id"):
        bill.run_sync(object())
    assert db.verify().faults == []


async def test_parallel_branches_get_their_own_results_in_the_logged_order(flow, store):
    gates, orders = {name: asyncio.Event() for name in "abc"}, []

    async def work(name: str) -> str:
        if name in "ab":
            await gates[name].wait()
        return name.upper()

    async def open_gate(name: str) -> None:
        if name:
            gates[name].set()

    @flow
    async def fan(flow: WorkflowContext) -> list[str]:
        order = []

        async def branch(name, then):
            order.append(result := await flow.step(work, name))
            await flow.step(open_gate, then)
            return result

        results = await asyncio.gather(branch("a", ""), branch("b", "a"), branch("c", "b"))
        orders.append(order)
        await flow.wait_for("go")
        return results

    await fan.run(id="w")
    async with perdure.open(store) as db:
        await db.signal("w", "go")
    assert (await fan.run(id="w")).output == ["A", "B", "C"] and orders == [["C", "B", "A"]] * 2


def test_short_sleeps_and_time_outs_are_waited_through_and_a_long_sleep_parks(flow):
    async def hang() -> None:
        await asyncio.Event().wait()

    @flow
    async def nap(flow: WorkflowContext, seconds: float) -> str:
        await flow.sleep(0.01)
        await asyncio.sleep(0.01)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(flow.step(hang), 0.02)
        await flow.sleep(seconds)
        return "up"

    assert nap.run_sync(0).output == "up"
    run = nap.run_sync(86_400, id="long")
    assert (run.status, run.pending[0].kind) == ("waiting", "sleep")
    assert nap.cancel_sync("long") and nap.resume_sync("long").status == "cancelled"


async def test_a_server_goes_on_at_a_signal_or_its_time_out(flow, store):
    ended = []

    @flow
    async def review(flow: WorkflowContext, timeout_s: float) -> None:
        try:
            verdict = await flow.wait_for("review", timeout_s=timeout_s)
        except TimeoutError:
            verdict = "late"
        await flow.step(ended.append, verdict)

    async with perdure.open(store) as db, review:
        await review.start(60, id="early")
        await db.signal("early", "review", "ok", signal_id="s")
        await db.signal("early", "review", "ok", signal_id="s")
        await review.start(0.05)
        await eventually(lambda: sorted(ended) == ["late", "ok"])


def test_an_exception_keeps_its_type_and_only_resume_runs_its_step_again(flow):
    outcomes = [Declined(7, hint="no funds"), KeyError("k"), "paid"]

    def charge() -> str:
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    @flow
    async def pay(flow: WorkflowContext) -> str:
        with pytest.raises(Declined, match="7: no funds"):
            await flow.step(charge)
        return await flow.step(charge)

    for _ in range(2):
        with pytest.raises(WorkflowFailed, match="KeyError: 'k'") as raised:
            pay.run_sync(id="w")
    assert (raised.value.cause, outcomes) == ("workflow_raised", ["paid"])
    assert pay.resume_sync("w").output == "paid"


def test_a_step_with_retries_keeps_its_key(flow):
    keys = []

    @step(retries=2, backoff_s=0.001)
    def flaky(context: StepContext) -> int:
        keys.append(context.idempotency_key)
        return 1 // (context.attempt == 3)

    @flow
    async def once(flow: WorkflowContext) -> int:
        return await flow.step(flaky)

    assert once.run_sync().output == 1 and len(keys) == 3 and len(set(keys)) == 1


def test_changed_code_stops_the_run_and_a_patch_or_an_added_end_does_not(flow, db):
    ran = []

    def version(*names, patched=""):
        @flow
        async def job(flow: WorkflowContext) -> None:
            if patched and flow.patched("new"):
                await flow.step(step(name=patched)(ran.append), patched)
            for name in names:
                if name == "wait":
                    await flow.wait_for("go")
                else:
                    await flow.step(step(name=name[0])(ran.append), name)

        return job

    version("a", "wait").run_sync(id="w")
    db.signal("w", "go")
    changes = {
        ("b", "wait"): "was the call 'a', and the code now asks for the call 'b'",
        ("a2", "wait"): "other arguments",
        ("a",): "returns before it",
    }
    for names, said in changes.items():
        with pytest.raises(WorkflowFailed, match=said):
            version(*names).run_sync(id="w")
    assert version("a", "wait", "z", patched="p").run_sync(id="w").status == "completed"
    version("a", patched="p").run_sync(id="new")
    assert ran == ["a", "z", "p", "a"]


def test_nothing_is_recorded_while_a_parked_run_unwinds(flow, db):
    ran = []

    @flow
    async def tidy(flow: WorkflowContext) -> None:
        try:
            await flow.wait_for("go")
        finally:
            await flow.step(ran.append, "cleanup")

    tidy.run_sync(id="w")
    assert ran == []
    db.signal("w", "go")
    assert tidy.run_sync(id="w").status == "completed" and ran == ["cleanup"]


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (lambda flow: flow.step(object), "result cannot be stored"),
        (lambda flow: asyncio.to_thread(print), "cannot do I/O"),
        (lambda flow: asyncio.Event().wait(), "no step"),
    ],
)
def test_a_mistake_in_a_workflow_is_named(flow, body, said):
    @flow
    async def wrong(flow: WorkflowContext) -> None:
        await body(flow)

    with pytest.raises(WorkflowFailed, match=said):
        wrong.run_sync()
    with pytest.raises(ConfigError, match="async def"):
        workflow(lambda flow: None)


@pytest.mark.parametrize(
    ("options", "decide", "sent", "output"),
    [
        ("", "approve", 2, "sent"),
        ("", "deny", 1, "unknown"),
        ("on_crash='report'", "", 1, "unknown"),
        ("retries=1", "", 2, "sent"),
    ],
)
@pytest.mark.slow(any_store=True)
def test_a_step_that_a_crash_cut_short_runs_again_only_if_allowed(
    folder, db, options, decide, sent, output
):
    folder.write(f"""
        import pathlib
        from perdure import OutcomeUnknown, step, workflow

        def note(name):
            with open("log.txt", "a") as file:
                file.write(name + " ")

        @step({options})
        def send():
            note("send")
            return die() if pathlib.Path("log.txt").read_text().count("send") == 1 else "sent"

        @workflow
        async def mail(flow):
            await flow.step(note, "first")
            try:
                return await flow.step(send)
            except OutcomeUnknown:
                return "unknown"

        run = mail.run_sync(id="w")
        print(run.output if run.status == "completed" else run.pending[0].kind)
    """)
    assert folder.run("app.py").returncode == KILLED
    if decide:
        assert folder.run("app.py").stdout == "rerun\n"
        (pending,) = db.pending()
        getattr(db.thread(pending.thread), f"{decide}_sync")(pending.id)
    assert folder.run("app.py").stdout == f"{output}\n"
    assert (folder.path / "log.txt").read_text().split() == ["first", *["send"] * sent]


def refunding(make):
    @tool(approval=True)
    def refund() -> str:
        return "refunded"

    def script(request):
        return (
            '{"id": 1, "day": "2026-01-02"}'
            if request.messages[-1]["role"] == "tool"
            else Call("refund")
        )

    return make(ScriptedModel(script), tools=[refund], output=Order)


async def test_an_approval_in_an_awaited_turn_wakes_a_chain_of_runs(flow, make, store):
    agent, done = refunding(make), []

    @flow
    async def inner(flow: WorkflowContext) -> Order:
        return (await flow.run(agent, "Refund it")).output

    @flow
    async def outer(flow: WorkflowContext) -> None:
        await flow.step(done.append, await flow.run(inner))

    (pending,) = (await outer.run(id="w", user="ada")).pending
    async with perdure.open(store) as db, outer:
        assert await db.pending(user="ada") == [pending] and pending.tool == "refund"
        await agent.thread(pending.thread, "ada").approve(pending.id)
        await eventually(lambda: done)
        run = await outer.run(id="w", user="ada")
    assert done == [Order(id=1, day=date(2026, 1, 2))] and run.usage.requests == 2


def test_cancelling_a_run_cancels_the_turn_that_it_awaits(flow, make, db):
    agent = refunding(make)

    @flow
    async def job(flow: WorkflowContext) -> None:
        await flow.run(agent, "Refund it", thread="t")

    job.run_sync(id="w")
    assert (
        job.cancel_sync("w") and db.pending() == [] and agent.resume_sync("t").status == "cancelled"
    )


def test_a_failed_turn_raises_in_the_workflow_and_resume_tries_it_again(flow, make):
    agent = make([Fail(401), "fine"])

    @flow
    async def job(flow: WorkflowContext, catch: bool) -> str:
        try:
            return (await flow.run(agent, "Hi")).output
        except TurnFailed as error:
            assert error.cause == "auth_failed"
            raise

    with pytest.raises(WorkflowFailed, match="TurnFailed"):
        job.run_sync(False, id="w")
    assert job.resume_sync("w").output == "fine"


def test_a_workflow_is_a_tool_for_which_the_turn_waits(flow, make, db):
    @flow
    async def ship(flow: WorkflowContext, order: Order) -> str:
        """Ship an order."""
        return f"{order.day} by {await flow.wait_for('carrier')}"

    script = [
        Call("ship", {"order": {"id": 1, "day": "2026-01-02"}}),
        lambda r: r.messages[-1]["content"],
    ]
    agent = make(script, tools=[ship])
    (pending,) = agent.run_sync("Ship it", thread="t").pending
    db.signal(pending.thread, "carrier", "boat")
    assert agent.resume_sync("t").output == "2026-01-02 by boat"


def test_erasing_what_a_run_read_drops_it_and_deleting_spares_what_it_awaits(flow, make, db, store):
    writer, refunder = make(["zqdraft", "zqdraft"], name="writer"), refunding(make)

    @flow
    async def job(flow: WorkflowContext, thread: str) -> None:
        draft = await flow.run(writer, "Write", thread=thread)
        await flow.step(str, draft.output)
        await flow.run(refunder, "Refund it", thread=f"{thread}-refund")

    job.run_sync("a", id="erased"), job.run_sync("b", id="kept")
    with pytest.raises(Conflict, match="run 'kept' awaits"):
        db.delete_thread("b-refund")
    assert [item.kind for item in db.delete_thread("b").items] == ["thread"]
    assert job.run_sync("b", id="kept").status == "waiting"
    assert ("run", "erased") in [
        (i.kind, i.name) for i in db.forget(user="local", thread="a").items
    ]
    assert [pending.thread for pending in db.pending()] == ["b-refund"]
    with pytest.raises(NotFound, match="cannot start over"):
        job.run_sync("a", id="erased")
    db.forget(user="local")
    assert traces(store, "zqdraft") == []
