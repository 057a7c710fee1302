import json

from perdure import Agent, tool, workflow
from perdure.testing import Call, ScriptedModel


def test_a_run_is_started_signalled_listed_and_read(folder):
    folder.write("""
        from perdure import workflow

        @workflow
        async def greet(flow, name: str) -> dict[str, str]:
            await flow.step(print, "noise")
            return {name: await flow.wait_for("word")}
    """)
    waiting = folder.perdure("workflows", "run", "app:greet", '{"name": "ada"}', "--id", "w")
    assert (
        waiting.returncode == 3
        and "signal word: w" in waiting.stdout
        and "noise" not in waiting.stdout
    )
    assert json.loads(folder.command("workflows", "list", "--json").stdout)["status"] == "waiting"
    assert folder.command("signal", "w", "word", '"hi"').returncode == 0
    assert json.loads(folder.perdure("workflows", "resume", "app:greet", "w").stdout) == {
        "ada": "hi"
    }
    assert "#1 call print" in folder.command("log", "w").stdout
    late = folder.command("signal", "w", "word")
    assert late.returncode == 1 and "has ended" in late.stderr
    assert "completed" in folder.command("workflows", "list").stdout


def test_each_hint_names_the_command_that_goes_on(folder, store, _agents):
    @tool(approval=True)
    def refund() -> str:
        return "Refunded."

    agent = Agent(ScriptedModel(lambda _: Call("refund")), tools=[refund], store=store)

    @workflow(store=store)
    async def order(flow) -> None:
        await flow.wait_for("review")
        await flow.run(agent, "Refund it.", thread=f"in-{flow.id}")

    def said(*arguments):
        return folder.command(*arguments, "--user", "ada").stderr

    for id in ("o1", "o2"):
        order.run_sync(id=id, user="ada")
    assert "o1: This waits for the signal review." in said("pending")
    assert "waits for the signal review" in said("signal", "o1", "reveiw")
    for id, decided in [("o1", "o1"), ("o2", "in-o2")]:
        command = f"`perdure workflows resume MODULE:NAME {id} --user ada`"
        assert command in said("signal", id, "review")
        order.resume_sync(id, user="ada")
        assert command in said("approve", decided)
        assert command in said("resume", id)
        assert command in said("resume", id, "--model", "openai:any")
    agent.run_sync("Refund it.", thread="t", user="ada")
    assert "--user" in folder.command("log", "t").stderr
    hint = said("approve", "t", "--store", store)
    assert "`perdure resume t --agent MODULE:NAME --user ada --store " in hint


def test_a_deferred_call_is_completed_once(folder):
    folder.write("""
        from perdure import Deferred

        def render() -> Deferred:
            return Deferred()

        script = lambda r: r.messages[-1]["content"] if len(r.messages) > 1 else Call("render")
        agent = Agent(ScriptedModel(script), tools=[render])
    """)
    waiting = folder.perdure("run", "go", "--thread", "t", "--json", "--agent", "app:agent")
    id = json.loads(waiting.stdout)["pending"][0]["id"]
    assert "Recorded" in folder.command("complete", "t", id, "frames").stderr
    assert "already" in folder.command("complete", "t", id, "other").stderr
    assert folder.perdure("resume", "t", "--agent", "app:agent").stdout == "frames\n"
