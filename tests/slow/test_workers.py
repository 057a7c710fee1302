"""Real worker processes on a real PostgreSQL."""

import asyncio
import contextlib
import os
import signal

import pytest
from kit.postgres import Cluster, cluster, postgres  # noqa: F401
from kit.server import HANG, Response, Server, delta, says
from kit.stores import sql
from kit.waiting import eventually, forever, until
from kit.web import Client, session, start
from psycopg_pool import AsyncConnectionPool

import perdure
from perdure import Agent, Limits
from perdure.cluster.worker import Worker
from perdure.project.automations import runs
from perdure.server import Identity, tokens
from perdure.testing import ScriptedModel

pytestmark = pytest.mark.slow

APP = """
    time.time_ns = lambda real=time.time_ns: real() + Path("later").exists() * 7200 * 10**9

    def wait_for(name):
        while not Path(name).exists():
            time.sleep(0.02)

    @tool(on_crash="rerun")
    def first() -> str:
        trace(f"first {os.getpid()}")
        wait_for("go")
        return "1"

    async def blocking() -> str:
        return first()

    def second() -> str:
        trace(f"second {os.getpid()}")
        return "2"

    @tool(approval=True, approval_timeout=3600)
    def gated() -> str:
        return "passed"

    def play(request):
        steps = next(m["content"] for m in request.messages if m["role"] == "user").split()
        step, done = (steps + ["end"])[len(results(request))], " ".join(results(request))
        if step == "busy":
            return Fail(429, retry_after=3600) if trace("busy", "requests") == 1 else "later"
        return done if step == "end" else Call(step, {"task": "second"} if step == "child" else {})

    child = Agent(ScriptedModel(play), name="child", tools=[second])
    tools = [first, blocking, second, gated]
    limits = Limits(drain_s=60, max_retry_after_s=3600)
    agent = Agent(ScriptedModel(play), tools=tools, components=[Delegate(child)], limits=limits)
    from perdure import workflow

    @workflow
    async def job(flow) -> str:
        await flow.step(second)
        reply = await flow.run(agent, "gated", thread="t")
        await flow.sleep(3600)
        return reply.output + await flow.wait_for("go")

    other = Agent(ScriptedModel(lambda _: "other"), name="a name / of any kind \u00e9" * 5)
"""


class Rig:
    def __init__(self, folder, database):
        self.folder, self.database = folder, database
        self.env = os.environ | {"PERDURE_STORE": database.url}
        folder.write(APP)

    def worker(self, *arguments):
        command = ("-m", "perdure", "worker", *(arguments or ("--agent", "app:agent")))
        child = self.folder.start(*command, env=self.env)
        assert child.stdout.readline().startswith("Working for"), child.stderr.read()
        return child

    def send(self, text, thread="t", name="default"):
        Agent(ScriptedModel([]), name=name, store=self.database.url).send_sync(text, thread=thread)

    def query(self, statement):
        return sql(self.database.url, statement)

    def jobs(self):
        return self.query(
            "SELECT task_name, status::text, lock IS NOT NULL FROM procrastinate_jobs"
        )

    def answer(self, thread="t"):
        until(lambda: self.query(f"SELECT 1 FROM logs WHERE name = '{thread}' AND due_ms IS NULL"))
        with perdure.open(self.database.url) as store:
            assert store.verify().faults == []
            return store.history(thread)[-1].text

    def types(self):
        return [name for (name,) in self.query("SELECT type FROM events ORDER BY place")]

    def running(self, workers):
        """The worker that is in the first tool."""
        pid = int(until(self.folder.lines)[0].split()[1])
        return next(worker for worker in workers if worker.pid == pid)

    def go(self):
        (self.folder.path / "go").touch()


@pytest.fixture
def rig(folder, postgres):  # noqa: F811
    return Rig(folder, postgres)


def test_a_message_and_its_wake_up_commit_together_and_only_its_agents_worker_takes_it(rig):
    for _ in range(2):
        rig.send("second child")
    rig.send("Hello.", "o", name="a name / of any kind \u00e9" * 5)
    assert rig.jobs() == [("wake", "todo", True)] * 2
    rig.worker()
    assert rig.answer() == "2 2"
    until(lambda: len(rig.jobs()) == 1)
    assert rig.query("SELECT head FROM logs WHERE name = 'o'") == [(1,)]
    rig.worker("--agent", "app:agent", "--also", "app:other")
    assert rig.answer("o") == "other"
    until(lambda: rig.jobs() == [])


@pytest.mark.parametrize(
    ("text", "answer"), [("gated", "Nobody approved this call in time"), ("busy", "later")]
)
def test_a_parked_turn_or_a_long_retry_holds_no_worker_and_a_timer_brings_it_back(
    rig, text, answer
):
    rig.worker()
    rig.send(text)
    until(lambda: rig.jobs() == [("timer", "todo", False)])
    assert rig.query("SELECT holder FROM logs") == [(None,)]
    (rig.folder.path / "later").touch()
    rig.query("UPDATE procrastinate_jobs SET scheduled_at = now()")
    assert answer in rig.answer()


@pytest.mark.parametrize("job", ["todo", "doing"], ids=["queued", "with a worker that died"])
def test_an_answer_does_not_wait_behind_the_threads_timer(rig, job):
    first = rig.worker()
    rig.send("gated")
    until(lambda: rig.jobs() == [("timer", "todo", False)])
    first.terminate()
    first.wait()
    with perdure.open(rig.database.url) as store:
        store.thread("t").approve_sync()
    rig.query(f"UPDATE procrastinate_jobs SET status = '{job}' WHERE task_name = 'wake'")
    rig.worker()
    assert rig.answer() == "passed"


def test_a_run_moves_between_workers_through_an_approval_a_timer_and_a_signal(rig):
    async def job(flow) -> str: ...

    def waits_for(kind):
        return until(lambda: [p for p in store.thread("w").pending_sync() if p.kind == kind])

    arguments = ("--agent", "app:agent", "--also", "app:job")
    first = rig.worker(*arguments)
    perdure.workflow(job, store=rig.database.url).start_sync(id="w")
    with perdure.open(rig.database.url) as store:
        waits_for("approval")
        first.kill()
        rig.worker(*arguments)
        store.thread("t").approve_sync()
        waits_for("sleep")
        until(lambda: rig.jobs() == [("timer", "todo", False)])
        (rig.folder.path / "later").touch()
        rig.query("UPDATE procrastinate_jobs SET scheduled_at = now()")
        waits_for("signal")
        store.signal("w", "go", "!")
        until(lambda: store.runs()[0].status == "completed")
        assert store.verify().faults == []
    assert [line.split()[0] for line in rig.folder.lines()] == ["second"]


def test_a_thread_that_no_runner_can_read_waits_for_its_timer(rig):
    rig.send("second")
    rig.query("UPDATE events SET type = 'FromTheFuture'")
    worker = rig.worker()
    assert "FromTheFuture" in worker.stderr.readline()
    until(lambda: rig.jobs() == [("timer", "todo", False)])
    timers = "SELECT id, scheduled_at FROM procrastinate_jobs WHERE task_name = 'timer'"
    ((job, due),) = until(lambda: rig.query(timers))
    until(lambda: job not in dict(rig.query(timers)))
    assert rig.query(f"SELECT now() >= '{due}'") == [(True,)]


def test_a_worker_that_cannot_use_the_queue_says_why(rig):
    rig.send("second")
    rig.query("ALTER TABLE procrastinate_workers RENAME TO away")
    worker = rig.worker()
    assert "procrastinate_workers" in worker.stderr.readline()
    rig.query("ALTER TABLE away RENAME TO procrastinate_workers")
    assert rig.answer() == "2"


async def test_a_worker_that_stops_as_it_connects_leaves_nothing_running(rig, monkeypatch):
    opening = asyncio.Event()
    monkeypatch.setattr(AsyncConnectionPool, "wait", lambda *_, **__: opening.set() or forever())
    before = asyncio.all_tasks()
    async with Worker([Agent(ScriptedModel([]), store=rig.database.url)], threads=1).running():
        await opening.wait()
    assert asyncio.all_tasks() == before


async def test_one_users_hung_threads_do_not_keep_a_worker_from_another_user(rig, monkeypatch):
    monkeypatch.setattr("perdure.cluster.worker.OVERDUE_MS", 100)
    hung, answered = [], asyncio.Event()

    async def play(request):
        if request.messages[-1]["content"] == "hang":
            hung.append(request)
            await forever()
        answered.set()
        return "ok"

    agent = Agent(ScriptedModel(play), store=rig.database.url, limits=Limits(drain_s=0))
    for number in range(7):
        await agent.send("hang", thread=str(number), user="ada")
    await agent.send("hello", thread="t", user="bob")
    async with Worker([agent], threads=4).running():
        await answered.wait()
        await eventually(lambda: len(hung) >= 4)
        assert len(hung) == 4


def test_a_killed_workers_thread_moves_to_another(rig):
    workers = [rig.worker(), rig.worker()]
    rig.send("second first second")
    until(lambda: len(rig.folder.lines()) == 2)
    workers.remove(dead := rig.running(workers))
    dead.kill()
    rig.send("second", "t")  # so that a wake-up may be queued behind the dead one's job
    rig.go()
    rig.answer()
    gone, left = dead.pid, workers[0].pid
    assert rig.folder.lines() == [
        f"second {gone}",
        f"first {gone}",
        f"first {left}",
        f"second {left}",
    ]
    until(lambda: rig.jobs() == [])


def test_a_tool_that_blocks_its_worker_for_longer_than_a_lease_is_not_dispatched_twice(rig):
    workers = [rig.worker(), rig.worker()]
    rig.send("blocking")
    rig.running(workers)
    ((since,),) = rig.query("SELECT now()")
    until(lambda: rig.query(f"SELECT 1 WHERE now() > '{since}'::timestamptz + interval '12 s'"))
    rig.go()
    assert (rig.answer(), len(rig.folder.lines())) == ("1", 1)


@pytest.mark.parametrize("moment", ["in a tool", "between a mark and its tool"])
def test_a_paused_worker_that_has_lost_its_thread_records_and_starts_nothing(rig, moment):
    freeze = """
    from perdure.store.postgres.store import PostgresStore

    async def append(self, log, events, plain=PostgresStore.append, **conditions):
        head = await plain(self, log, events, **conditions)
        if any(event.type == "ToolStarted" for event in events) and trace("mark", "marks") == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        return head

    PostgresStore.append = append
    """
    rig.folder.write(APP + freeze * (moment != "in a tool"))
    paused = rig.worker()
    rig.send("first second")
    if moment == "in a tool":
        rig.running([paused]).send_signal(signal.SIGSTOP)
    until(lambda: "ToolStarted" in rig.types())
    other = rig.worker()
    rig.go()
    assert rig.answer() == "1 2"
    effects, recorded = rig.folder.lines(), rig.types()
    other.terminate()
    other.wait()
    paused.send_signal(signal.SIGCONT)
    rig.send("second", "again")  # and it is a worker still
    assert rig.answer("again") == "2"
    assert rig.folder.lines() == [*effects, f"second {paused.pid}"]
    assert rig.types()[: len(recorded) + 1] == [*recorded, "MessageReceived"]


def test_sigterm_lets_a_call_finish_and_hands_the_turn_on(rig):
    leaving = rig.worker()
    rig.send("first second")
    rig.running([leaving])
    staying = rig.worker()
    leaving.terminate()
    assert "Stopping" in leaving.stderr.readline()
    rig.go()
    assert (leaving.wait(), leaving.stderr.read()) == (0, "")
    assert rig.answer() == "1 2"
    assert rig.folder.lines()[0] == f"first {leaving.pid}" and len(rig.folder.lines()) == 2
    assert staying.poll() is None


def test_workers_ride_out_a_restart_of_the_database_and_lose_no_result(folder):
    with Cluster() as server:
        rig = Rig(folder, server.database)
        workers = [rig.worker(), rig.worker()]
        rig.send("first second")
        rig.running(workers)
        server.stop()
        said = []
        assert any(said.append(line) or "job queue" in line for line in workers[0].stderr)
        rig.go()
        server.start()
        assert rig.answer() == "1 2"
        assert len(folder.lines()) == 2 and "TurnTakenUp" not in rig.types()
        rig.send("second", "after")
        assert rig.answer("after") == "2"
        for worker in workers:
            worker.terminate()
        assert [worker.wait() for worker in workers] == [0, 0]
        assert "Traceback" not in "".join([*said, *workers[0].stderr, *workers[1].stderr])


def test_an_automation_is_run_by_a_workers_job(rig):
    settings = """
        [models]
        main = { name = "openai-chat:m", base_url = "URL", context_window = 9000 }
        [automations.digest]
        prompt = "Sum up."
        schedule = "0 0 1 1 *"
    """
    with contextlib.closing(Server(lambda _: says("Summed up."))) as model:
        (rig.folder.path / "perdure.toml").write_text(settings.replace("URL", model.url))
        rig.worker("--threads", "1")

        async def claim():
            async with perdure.open(rig.database.url) as store:
                await runs.claim_tick(store._store, "digest", 2**41, missed=False)

        asyncio.run(claim())
        ((thread,),) = until(
            lambda: rig.query("SELECT name FROM logs WHERE kind = 'thread' AND head > 3")
        )
        assert rig.answer(thread) == "Summed up."


async def test_live_text_reaches_a_client_of_any_server_even_one_who_joins_in_mid_reply(
    rig, serve, monkeypatch
):
    long = "\U0001f600\x01" * 3000
    model = serve([Response([delta(content="Hello "), delta(content=long), HANG])])
    rig.folder.write(
        f'agent = Agent(Model("openai-chat:m", base_url="{model.url}", context_window=99000))'
    )
    monkeypatch.setenv("PERDURE_STORE", rig.database.url)
    worker = rig.worker()
    urls = [start(rig.folder)[1] for _ in range(2)]
    async with perdure.open(rig.database.url) as store, session() as http:
        token = await tokens.issue(store._store, Identity("ada"))
        clients = [Client(http, url, token) for url in urls]
        await clients[0].ok("POST", "/api/threads/t/messages", {"text": "Hi."})
        for client in clients:
            text = ""
            async with client.events("/api/threads/t/events") as events:
                while len(text) < len(long) + 6:
                    event = await anext(events)
                    text += event.data["text"] if event.name == "delta" else ""
            assert text == f"Hello {long}"
        held = "SELECT queues FROM holders JOIN logs ON holder = holders.id"
        assert rig.query(held) == [(["default"],)]

        follower = Agent(ScriptedModel([]), store=store)
        (sent,) = await store.history("t", user="ada")
        stream = follower.stream("Hi.", thread="t", user="ada", message_id=sent.message_id)
        async with contextlib.aclosing(stream):
            assert (await anext(stream)).text.startswith("Hello ")
        worker.kill()


def test_a_server_with_no_workers_runs_turns_itself(rig, monkeypatch):
    monkeypatch.setenv("PERDURE_STORE", rig.database.url)
    server, *_ = start(rig.folder)
    rig.send("second")
    assert (rig.answer(), rig.folder.lines(), rig.jobs()) == ("2", [f"second {server.pid}"], [])


def test_a_worker_on_sqlite_says_what_it_needs(rig):
    done = rig.folder.perdure("worker", "--agent", "app:agent", "--store", "s.db")
    assert done.returncode == 1 and "postgresql:// URL" in done.stderr
