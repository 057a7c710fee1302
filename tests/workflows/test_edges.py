import asyncio

from kit.stores import sql
from kit.waiting import eventually

from perdure import WorkflowContext, tool, workflow
from perdure.agent.hosting import open_engine
from perdure.runtime.outcomes import ParkedTurn
from perdure.runtime.session import ThreadSession
from perdure.testing import Call, ScriptedModel


async def test_a_served_workflow_that_runs_itself_closes_its_store(store):
    @workflow(store=store)
    async def count(flow: WorkflowContext, left: int) -> int:
        return 1 + await flow.run(count, left - 1) if left else 0

    async with count, open_engine(count) as served:
        assert (await count.run(2)).output == 2
    async with open_engine(count) as later:
        assert later is not served


async def test_a_wait_that_is_cancelled_at_once_takes_no_signal(store):
    @workflow(store=store)
    async def impatient(flow: WorkflowContext) -> str:
        asyncio.create_task(flow.wait_for("word")).cancel()
        return await flow.wait_for("word")

    await impatient.run(id="w")
    await impatient.signal("w", "word", "go")
    assert (await impatient.resume("w")).output == "go"


def test_a_set_is_the_same_argument_in_every_process(folder, monkeypatch):
    folder.write("""
        from perdure import workflow

        @workflow
        async def child(flow, tags: set[str]):
            await flow.wait_for("go")

        @workflow
        async def parent(flow, tags: set[str]):
            await flow.run(child, tags)

        parent.signal_sync(run := parent.start_sync(set("abcdefgh"), id="w"), "wake")
        print(parent.resume_sync(run).status)
    """)
    for seed in ("1", "2"):
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        assert folder.run("app.py").stdout == "waiting\n"


async def test_a_run_does_not_wait_for_a_turn_that_came_after_its_own(store, make, monkeypatch):
    @tool(approval=True)
    def pay() -> str:
        return "paid"

    agent = make(ScriptedModel([Call("pay"), "Paid.", Call("pay")]), tools=[pay])
    plain = ThreadSession.wait_for_turn

    async def overtaken(session, ref, **options):
        outcome = await plain(session, ref, **options)
        if session.log.name == "t" and isinstance(outcome, ParkedTurn):
            monkeypatch.setattr(ThreadSession, "wait_for_turn", plain)
            await agent.thread("t").approve()
            await agent.run("Again.", thread="t")
        return outcome

    @workflow(store=store)
    async def paying(flow: WorkflowContext) -> str:
        return (await flow.run(agent, "Pay.", thread="t")).output

    monkeypatch.setattr(ThreadSession, "wait_for_turn", overtaken)
    assert (await paying.run()).output == "Paid."


async def test_a_child_whose_parent_was_cancelled_first_never_starts(store, monkeypatch):
    reached, started = asyncio.Event(), []

    @workflow(store=store)
    async def child(flow, word: str) -> None:
        started.append(word)

    @workflow(store=store)
    async def parent(flow) -> None:
        await flow.run(child, "late", id="c")

    async def pause(store, name, user, id, *rest, **options):
        reached.set()
        await asyncio.Event().wait()

    await parent.start(id="p")
    with monkeypatch.context() as patch:
        patch.setattr("perdure.workflows.workflow.open_run", pause)
        async with parent:
            await reached.wait()
            await parent.cancel("p")
            await eventually(
                lambda: sql(store, "SELECT 1 FROM events WHERE type = 'StepCancelled'")
            )
    # This is what a runner does that was paused just before it started the child.
    assert (await child.run("late", id="c")).status == "cancelled"
    assert started == []
