"""P1, with real processes and SIGKILL."""

import json
import os
import random
from collections import Counter

import pytest
from kit.programs import KILLED, Folder
from kit.promises import events
from kit.server import HANG, Response, Server, calls, delta, says

from perdure.core import events as ev

# Every SQL statement, commit, streamed word and side of a tool's effect is a point to die at.
EVERYWHERE = """
    import itertools, re
    from perdure.models.reply_buffer import ReplyBuffer
    from perdure.store.sqlite import schema, store

    points = itertools.count(1)
    def point(*_):
        if next(points) == int(sys.argv[2]):
            die()

    def then_point(function):
        return lambda *args: (function(*args), point())[0]

    def connect(path, plain=schema.connect):
        db = plain(path)
        db.set_trace_callback(lambda sql: sql.startswith("SELECT") or point())
        return db

    schema.connect = connect
    store.SqliteStore._committed = then_point(store.SqliteStore._committed)
    if "PERDURE_STORE" in os.environ:
        import psycopg

        def execute(self, query, *args, plain=psycopg.Connection.execute, **options):
            writes = re.search(r"append\\(|acquire\\(|release\\(|INTO logs|CREATE", str(query))
            if writes:
                point()
            cursor = plain(self, query, *args, **options)
            if writes:
                point()
            return cursor

        psycopg.Connection.execute = execute
    ReplyBuffer.add = then_point(ReplyBuffer.add)

    @tool(on_crash="rerun")
    def square(n: int, call: ToolContext) -> int:
        point()
        trace(f"{n} {call.idempotency_key}")
        point()
        return n * n

    model = Model("openai-chat:m", base_url=sys.argv[1], context_window=9000, prices=Prices(1, 1))
    print(Agent(model, tools=[square]).run_sync("go", thread="t", message_id="m").output)
    trace(str(next(points)), "points")
"""
STEPS = [[1], [2, 3], [4], [5, 6, 7], [8]]
ANSWER = "the squares are 1 4 9 16 25 36 49 64"


def step_of(body):
    return sum(message["role"] == "assistant" for message in body["messages"])


def squares(body):
    if (step := step_of(body)) < len(STEPS):
        return calls(*((f"id{i}", "square", {"n": n}) for i, n in enumerate(STEPS[step])))
    results = [message["content"] for message in body["messages"] if message["role"] == "tool"]
    return says("the squares are " + " ".join(results))


@pytest.fixture(scope="module")
def kill_points(tmp_path_factory, request):
    folder, server = Folder(tmp_path_factory.mktemp("whole")), Server(squares)
    folder.write(EVERYWHERE)
    env = {name: value for name, value in os.environ.items() if name != "PERDURE_STORE"}
    if request.config.getoption("store") != "sqlite":
        env["PERDURE_STORE"] = f"{request.getfixturevalue('cluster').url}?schema=kill_points"
    assert folder.run("app.py", server.url, 0, env=env).stdout == ANSWER + "\n"
    folder.close(), server.close()
    # Concurrent tools share commits or not as they finish, so a run may have a few points fewer.
    points = range(1, int(folder.lines("points")[0]) - 12)
    return sorted(random.Random(7).sample(points, 50, counts=[-(-50 // len(points))] * len(points)))


@pytest.mark.parametrize(
    "number", [pytest.param(n, marks=[pytest.mark.slow] if n % 17 else []) for n in range(50)]
)
def test_a_kill_at_any_point_changes_no_answer_and_repeats_nothing_recorded(
    folder, serve, store, kill_points, number
):
    server = serve(squares)
    folder.write(EVERYWHERE)
    assert folder.run("app.py", server.url, kill_points[number]).returncode == KILLED
    asked, ran = len(server.bodies), len(folder.lines())
    replies = events(store, "t", ev.ModelReplied)
    recorded = {result.text for result in events(store, "t", ev.ToolReturned)}

    assert folder.run("app.py", server.url, 0).stdout == ANSWER + "\n"
    assert all(step_of(body) >= len(replies) for body in server.requests[asked:])
    assert not {str(int(line.split()[0]) ** 2) for line in folder.lines()[ran:]} & recorded
    keys = {tuple(line.split()) for line in folder.lines()}
    assert len(keys) == len({n for n, _ in keys}) == len({key for _, key in keys}) == 8
    assert len(events(store, "t", ev.ToolReturned)) == 8
    assert len(events(store, "t", ev.MessageReceived, ev.TurnEnded)) == 2


def run_to_the_end(folder, *arguments):
    """Start the program until it survives. Returns its output, and how often it died."""
    for deaths in range(10):
        if (result := folder.run("app.py", *arguments)).returncode != KILLED:
            assert result.stderr == ""
            return result.stdout.strip(), deaths
    raise AssertionError("it never survived")


def test_a_finished_turn_is_returned_from_the_store_with_no_request(folder):
    folder.write("""
        agent = Agent(ScriptedModel(lambda request: f"answer {trace('asked')}"))
        print(agent.run_sync("hi", thread="t", message_id="m").output)
    """)
    assert [folder.run("app.py").stdout for _ in range(2)] == ["answer 1\n"] * 2


@pytest.mark.parametrize(
    ("policy", "runs", "seen"), [("rerun", 2, "sent"), ("report", 1, "unknown")]
)
@pytest.mark.slow(any_store=True)
def test_a_call_cut_short_is_rerun_or_reported_by_its_policy(folder, policy, runs, seen):
    folder.write("""
        @tool(on_crash=sys.argv[1])
        def send(call: ToolContext) -> str:
            return die() if trace(call.idempotency_key) == 1 else "sent"
        model = ScriptedModel(lambda request: "".join(results(request)) or Call("send"))
        print(Agent(model, tools=[send]).run_sync("go", thread="t").output)
    """)
    output, deaths = run_to_the_end(folder, policy)
    assert (seen in output, deaths, list(Counter(folder.lines()).values())) == (True, 1, [runs])


def test_another_message_after_a_crash_waits_for_the_open_turn_and_can_be_compacted(folder, store):
    folder.write("""
        @tool(read_only=True)
        def slow() -> str:
            return die() if trace("slow") == 1 else "word " * 600
        def script(request):
            return Call("slow") if request.messages[-1]["content"] == "first" else "ok"
        agent = Agent(ScriptedModel(script, context_window=2000), tools=[slow])
        print(agent.run_sync(sys.argv[1] * int(sys.argv[2]), thread="t").output)
    """)
    assert folder.run("app.py", "first", 1).returncode == KILLED
    assert folder.run("app.py", "second ", 500).stdout == "ok\n"
    assert [end.status for end in events(store, "t", ev.TurnEnded)] == ["completed"] * 2
    assert [edit.reason for edit in events(store, "t", ev.EntriesClipped)] == ["old result"]


@pytest.mark.slow(any_store=True)
def test_a_call_that_keeps_killing_the_process_is_reported_and_its_neighbours_are_not(folder):
    folder.write("""
        async def saved() -> str:
            return f"saved {trace('saved')}"
        @tool(read_only=True)
        async def innocent() -> str:
            if trace("innocent") == 1:
                await asyncio.Event().wait()
            return "innocent"
        @tool(read_only=True)
        async def killer() -> str:
            import perdure
            async with perdure.open() as store:
                while not any(m.role == "tool" for m in await store.history("t")):
                    await asyncio.sleep(0.01)
            trace("killer"), die()
        step = [Call("killer"), Call("saved"), Call("innocent")]
        model = ScriptedModel(lambda request: "|".join(results(request)) or step)
        print(Agent(model, tools=[saved, innocent, killer]).run_sync("go", thread="t").output)
    """)
    output, deaths = run_to_the_end(folder)
    killer, saved, innocent = output.split("|")
    assert ("died during this call 3 times" in killer, saved, innocent) == (
        1,
        "saved 1",
        "innocent",
    )
    assert (deaths, Counter(folder.lines())) == (3, {"killer": 3, "saved": 1, "innocent": 2})


@pytest.mark.slow(any_store=True)
def test_three_crashes_in_one_request_fail_the_turn_and_sending_it_again_starts_afresh(folder):
    folder.write("""
        first = ScriptedModel(lambda _: die() if trace("first") <= 3 else "ok", name="first")
        spare = ScriptedModel(lambda _: str(trace("spare")), name="spare")
        try:
            print(Agent([first, spare]).run_sync("go", thread="t", message_id="m").output)
        except TurnFailed as failure:
            print(failure.cause)
    """)
    assert run_to_the_end(folder) == ("crash_loop", 3)
    assert run_to_the_end(folder) == ("ok", 0)
    assert folder.lines() == ["first"] * 4


@pytest.mark.slow
def test_ctrl_c_is_not_a_crash_and_keeps_partial_text_as_evidence(folder, serve, store):
    server = serve([Response([delta(content="Half an"), HANG])] * 4 + [says("whole")])
    folder.write("""
        model = Model("openai-chat:m", base_url=sys.argv[1], context_window=9000)
        for event in Agent(model).stream_sync("go", thread="t"):
            if event == TextDelta("Half an") and sys.argv[2] == "stop":
                signal.raise_signal(signal.SIGINT)
        print(event.output)
    """)
    for _ in range(4):
        assert "KeyboardInterrupt" in folder.run("app.py", server.url, "stop").stderr
    assert folder.run("app.py", server.url, "go on").stdout == "whole\n"
    assert [e.partial for e in events(store, "t", ev.ModelInterrupted)] == ["Half an"] * 4
    assert len(set(server.bodies)) == 1


def test_context_and_fresh_deps_reach_a_tool_after_a_restart(folder):
    folder.write("""
        @tool(read_only=True)
        def whoami(call: ToolContext) -> list:
            return die() if trace("ran") == 1 else [call.user, call.thread, call.context, call.deps]
        model = ScriptedModel(lambda request: "".join(results(request)) or Call("whoami"))
        agent = Agent(model, tools=[whoami], deps=lambda context: f"{context['org']} {sys.argv[1]}")
        if sys.argv[1] == "old":
            agent.run_sync("go", thread="t", user="ada", context={"org": "acme"})
        print(agent.resume_sync("t", user="ada").output)
    """)
    assert folder.run("app.py", "old").returncode == KILLED
    assert json.loads(folder.run("app.py", "new").stdout) == [
        "ada",
        "t",
        {"org": "acme"},
        "acme new",
    ]
