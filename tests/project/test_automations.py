import asyncio
import base64
import contextlib
import hmac
import json
import os
import sys
from datetime import datetime
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest
from click.testing import CliRunner
from kit.server import HANG, Response, whole
from kit.services import Anthropic, Say
from kit.slack import LOST, TOKEN, Workspace
from kit.stores import traces
from kit.waiting import eventually
from kit.web import running

from perdure import ConfigError, NotFound, Project, StoreError
from perdure.agent.hosting import open_engine
from perdure.channels.deliveries import DeliveryOwed, DeliveryPart
from perdure.channels.migration import DeliveryFailed, DeliveryTried
from perdure.channels.slack import poster
from perdure.channels.webhooks import Webhook
from perdure.cli import main
from perdure.client.store import AsyncStore
from perdure.core.log import PROJECT
from perdure.project.automations.overview import overview
from perdure.project.automations.runner import AutomationRunner
from perdure.project.automations.runs import RunClaimed, RunEnded, claim_now
from perdure.project.automations.schedule import Schedule
from perdure.project.automations.scheduling import TickClaimer, run_now
from perdure.project.automations.settings import Automations
from perdure.store.contract import LogStatus
from perdure.system import clock
from perdure.testing import Call, ScriptedModel
from perdure.testing.crashing_store import crashing_store

KEY = bytes(range(32))
HOURLY = '[automations.digest]\nprompt = "I love quinces. Report."\nschedule = "0 * * * *"\n'
HOURLY += 'user = "ada"\n'
TOOLS = """
from perdure import tool

@tool(approval=True)
def pay() -> str:
    return "paid"

def look() -> str:
    return "seen"
"""


def instant(text):
    return round(datetime.fromisoformat(text).timestamp() * 1000)


class Scene:
    """A project, a clock, and processes that do all that is due whenever the clock is set."""

    def __init__(self, root):
        self.root, self.now_ms = root, instant("2026-01-01T00:00Z")
        self.model = ScriptedModel(lambda request: "Zebrafish are up.")

    def project(self, text=None):
        if text is not None:
            (self.root / "perdure.toml").write_text(text, newline="")
        return Project(self.root, model=self.model)

    @contextlib.asynccontextmanager
    async def process(self, text=None, store=None):
        project = self.project(text)
        agent = project._agent_on(None, AsyncStore(store)) if store else project.agent
        async with open_engine(agent) as engine:
            self.store, self.known = engine.store, Automations(project)
            scheduler = TickClaimer(self.known, engine.store)
            work = AutomationRunner(project, self.known, engine)
            await work.recover()

            async def at(*times):
                for time in times:
                    self.now_ms = instant(f"2026-{time}Z")
                    await scheduler.claim_due()
                    for run in await engine.store.owed("workflow:\tautomations", self.now_ms):
                        await work.workflow.advance(run)
                    await work.outbox.try_due()
                await engine.sessions.finish_follow_ups(5)

            yield at

    async def runs(self):
        return (await overview(self.store, self.known.named("digest"), self.now_ms)).runs[::-1]

    async def story(self):
        return [f"{run.scheduled:%H:%M} {run.status}" for run in await self.runs()]


@pytest.fixture
def scene(tmp_path, _agents, monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "SLACK" not in k})
    monkeypatch.setattr(poster, "PACE_S", 0)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tools.py").write_text(TOOLS)
    scene = Scene(tmp_path)
    # Unlike skip_time, this clock stands still, and can be set back.
    monkeypatch.setattr(clock, "time", SimpleNamespace(time_ns=lambda: scene.now_ms * 10**6))
    return scene


@pytest.fixture
def hook(serve):
    """Gives a receiver, and the settings that send the automation's results to it."""

    def hook(script):
        server, secret = serve(script, check=dict), base64.b64encode(KEY).decode()
        table = f'[webhooks.ops]\nurl = "{server.url}?key=hidden"\nsecret = "whsec_{secret}"\n'
        return server, f'{table}{HOURLY}webhook = "ops"\n'

    return hook


def to_slack(workspace):
    return f'slack = "C100"\n[slack]\nbot_token = "{TOKEN}"\nbase_url = "{workspace.url}"\n'


@pytest.mark.parametrize(
    ("cron", "start", "ticks"),
    [
        ("30 2 * * *", "03-28T12:00", ["03-29 01:00", "03-30 00:30"]),
        ("30 2 * * *", "10-24T12:00", ["10-25 00:30", "10-26 01:30"]),
        ("0 * 25 10 *", "10-24T23:30", [f"10-25 {hour:02}:00" for hour in range(23)]),
    ],
)
def test_daylight_saving_neither_drops_nor_doubles_a_tick(cron, start, ticks):
    schedule, begin = Schedule(cron, ZoneInfo("Europe/Berlin")), instant(f"2026-{start}Z")
    looks = range(begin, begin + 40 * 3_600_000, 600_000)
    seen = [schedule.around(now) for now in looks]
    assert all(latest <= now < coming for now, (latest, coming) in zip(looks, seen, strict=True))
    assert [tick for tick in dict(seen) if tick > begin] == [instant(f"2026-{t}Z") for t in ticks]


@pytest.mark.parametrize(
    ("zone", "cron", "start", "ticks"),
    [
        ("Australia/Lord_Howe", "*/30 9 * * *", "10-03T12:00", ["10-03 22:00", "10-03 22:30"]),
        ("Australia/Lord_Howe", "*/30 9 * * *", "04-04T12:00", ["04-04 22:30", "04-04 23:00"]),
        ("Australia/Lord_Howe", "15 2 * * *", "10-03T12:00", ["10-03 15:30"]),
        ("Pacific/Chatham", "*/15 3 * * *", "09-26T12:00", ["09-26 14:00"]),
        (
            "Pacific/Chatham",
            "0 */2 * * *",
            "04-04T04:00",
            [f"04-04 {hour:02}:15" for hour in (4, 6, 8, 10, 12, 15, 17, 19, 21, 23)],
        ),
        ("America/Havana", "*/30 0 * * 0", "03-08T00:00", []),
        ("Asia/Kolkata", "@daily", "03-08T12:00", ["03-08 18:30"]),
    ],
)
def test_ticks_are_right_where_clocks_move_at_odd_times(zone, cron, start, ticks):
    schedule, begin = Schedule(cron, ZoneInfo(zone)), instant(f"2026-{start}Z")
    seen = {schedule.around(now)[0] for now in range(begin, begin + 20 * 3_600_000, 900_000)}
    assert {tick for tick in seen if tick > begin} == {instant(f"2026-{t}Z") for t in ticks}


@pytest.mark.parametrize(
    ("typed", "cron"),
    [
        (" @Midnight ", "0 0 * * *"),
        ("0 9 * * Monday - Friday", "0 9 * * mon-fri"),
        ("0  9 ? January tues, thurs", "0 9 * jan tue,thu"),
        ("0 9 * * SAT-SUN", "0 9 * * sat-7"),
        ("0 9 * * sun-sun", "0 9 * * sun-sun"),
    ],
)
def test_a_schedule_is_read_as_people_type_it(typed, cron):
    assert Schedule(typed, ZoneInfo("UTC")).cron == cron


async def test_a_tick_fires_once_across_processes_restarts_and_a_clock_that_is_set(scene):
    async with scene.process(HOURLY) as one, scene.process() as two:
        await one("01-05T08:30")
        assert await scene.story() == []
        await asyncio.gather(one("01-05T09:00"), two("01-05T09:00"))
        await one("01-05T10:00", "01-05T08:59", "01-05T09:00", "01-05T10:01")
    async with scene.process() as at:
        await at("01-05T10:02", "01-05T14:10", "12-01T20:00", "01-05T14:20", "01-05T15:00")
        hours = ("09", "10", "14", "20", "15")
        assert await scene.story() == [f"{hour}:00 completed" for hour in hours]
    assert len(scene.model.requests) == 5


async def test_a_late_tick_can_be_left_out_and_a_changed_schedule_owes_nothing_past(scene):
    async with scene.process(HOURLY + "catch_up = false") as at:
        await at("01-05T08:30", "01-05T11:06", "01-05T12:04")
    async with scene.process(HOURLY + "enabled = false") as at:
        await at("01-05T12:30", "01-05T13:00")
    async with scene.process(HOURLY) as at:
        await at("01-05T14:01")
        assert await scene.story() == ["11:00 missed", "12:00 completed"]


async def test_a_run_is_a_titled_thread_with_a_budget_and_is_not_mined(scene):
    scene.model = ScriptedModel(["Fine.", Call("look"), Call("look")])
    more = 'timezone = "asia/tokyo"\nbudget = { steps = 2 }\n[memory]\n[titles]'
    async with scene.process(HOURLY + more) as at:
        await at("01-05T08:30", "01-05T09:00", "01-05T10:00", "01-05T10:30")
        done, spent = await scene.runs()
        thread = AsyncStore(scene.store).thread("digest-20260105T0900Z", "ada")
        assert await thread.title() == "Digest, 2026-01-05 18:00"
    assert (done.thread, spent.status, spent.cause) == (thread.id, "failed", "budget_exceeded")
    assert [request.purpose for request in scene.model.requests] == [""] * 3


async def test_ticks_are_skipped_while_a_run_waits_and_its_receiver_is_told(scene, hook):
    scene.model = ScriptedModel([Call("pay"), "Paid.", "Next."])
    server, text = hook(lambda body: whole({}))
    async with scene.process(text) as at:
        await at("01-05T08:30", "01-05T09:00", "01-05T10:00", "01-05T10:10")
        assert await scene.story() == ["09:00 waiting", "10:00 skipped"]
        await AsyncStore(scene.store).thread("digest-20260105T0900Z", "ada").approve()
        await at("01-05T10:20", "01-05T11:00")
        assert await scene.story() == ["09:00 completed", "10:00 skipped", "11:00 completed"]
    assert [body["type"][11:] for body in server.requests] == ["waiting", "completed", "completed"]


async def test_a_webhook_is_signed_and_retried_under_one_id_across_restarts(scene, hook):
    moved = whole({}, 307, {"location": "/elsewhere"})
    endless = Response([b"x" * 1000, HANG])
    server, text = hook([moved, whole({}, 503, {"retry-after": "1200"}), endless])
    for time, tries in {"08:30": 0, "09:00": 1, "09:01": 2, "09:20": 2, "09:24": 3}.items():
        async with scene.process(text) as at:
            await at(f"01-05T{time}")
            assert len(server.bodies) == tries
            runs = await scene.runs()
    assert runs[0].deliveries[0].state == "delivered" and set(server.paths) == {"/v1?key=hidden"}
    assert len({*server.bodies}) == len({sent["webhook-id"] for sent in server.headers}) == 1
    assert server.requests[0]["data"]["text"] == "Zebrafish are up."
    sent = server.headers[2]
    assert int(sent["webhook-timestamp"]) * 1000 == scene.now_ms
    signed = f"{sent['webhook-id']}.{sent['webhook-timestamp']}.".encode() + server.bodies[2]
    digest = base64.b64encode(hmac.digest(KEY, signed, "sha256")).decode()
    assert sent["webhook-signature"] == f"v1,{digest}"


async def test_a_webhooks_signature_is_that_of_the_published_test_vector(serve):
    server = serve([whole({})], check=dict)
    parcel = DeliveryPart(
        "msg_p5jXN8AQM9LWM0D4loKWxJek", '{"test": 2432232314}', None, None, 1614265330_000, None
    )
    await Webhook(server.url, "MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw").send(parcel)
    signature = server.headers[0]["webhook-signature"]
    assert signature == "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="


@pytest.mark.parametrize("sequence", [list, tuple])
async def test_each_of_a_webhooks_secrets_signs_the_request(serve, sequence):
    server, keys = serve([whole({})], check=dict), (b"a" * 24, b"b" * 64)
    secrets = sequence(base64.b64encode(key).decode() for key in keys)
    await Webhook(server.url, secrets).send(DeliveryPart("id", "{}", None, None, 1000, None))
    digests = (base64.b64encode(hmac.digest(key, b"id.1.{}", "sha256")).decode() for key in keys)
    assert server.headers[0]["webhook-signature"].split() == [f"v1,{one}" for one in digests]
    with pytest.raises(ConfigError, match="secret must be"):
        Webhook(server.url, sequence())


async def test_a_delivered_answer_ends_with_the_pages_that_it_cites(scene, serve):
    scene.model = Anthropic(serve, [Say("It is cold.", search="oslo")]).model()
    with Workspace() as workspace:
        project = scene.project(HOURLY + to_slack(workspace) + "\n[web_search]\n")
        await run_now(project, project.agent, "digest")
    assert (
        "Sources: " in workspace.texts[0] and "https://weather.example/oslo" in workspace.texts[0]
    )


async def test_a_run_on_request_posts_every_part_of_a_long_answer(scene):
    scene.model = ScriptedModel(["word\n" * 1500])
    with Workspace() as workspace:
        project = scene.project(HOURLY + to_slack(workspace))
        run = await run_now(project, project.agent, "digest")
    assert run.deliveries[0].state == "delivered"
    assert "".join(workspace.texts).count("word") == 1500


@pytest.mark.parametrize(("status", "tries"), [(410, 1), (500, 10)])
async def test_a_delivery_is_given_up_in_the_end(scene, hook, status, tries):
    server, text = hook(lambda body: whole({}, status))
    async with scene.process(text.replace("0 * * * *", "@monthly")) as at:
        await at("01-31T00:00", *(f"02-{day:02}T00:00" for day in range(1, 26, 2)))
        (sent,) = (await scene.runs())[0].deliveries
    assert (sent.state, sent.cause, len(server.bodies)) == ("failed", f"HTTP {status}", tries)


async def test_slack_gets_a_result_once_and_not_before_retry_after(scene):
    with Workspace() as workspace:
        workspace.faults["chat.postMessage"] = [600, LOST]
        async with scene.process(HOURLY + to_slack(workspace)) as at:
            await at("01-05T08:30", "01-05T09:00", "01-05T09:09")
            assert len(workspace.calls) == 1
            await at("01-05T09:12", "01-05T09:13")
            assert (await scene.runs())[0].deliveries[0].state == "delivered"
    assert workspace.texts == ["*Digest, 2026-01-05 09:00*\n\nZebrafish are up."]


async def test_erasing_the_user_leaves_nothing_of_theirs_and_ends_the_delivery(scene, hook, store):
    server, text = hook([whole({}, 500)])
    async with scene.process(text.replace('"ada"', '"lovelace"')) as at:
        await at("01-05T08:30", "01-05T09:00")
        await AsyncStore(scene.store).forget(user="lovelace")
        await at("01-05T09:30")
        (run,) = await scene.runs()
    assert (run.user, run.deliveries[0].state, len(server.bodies)) == (None, "erased", 1)
    for word in (b"lovelace", b"quinces", b"Zebrafish", b"hidden"):
        assert traces(store, word.decode()) == []


@pytest.fixture
def names(monkeypatch):
    """Has crash points name runs by number, as their ids are random. Clear it for each process."""
    names = {}
    numbered = SimpleNamespace(sub=lambda _, name: names.setdefault(name, len(names)))
    monkeypatch.setattr("perdure.testing.crashing_store._VARYING_PART", numbered)
    return names


@pytest.mark.slow(any_store=True)
async def test_a_run_finishes_once_whichever_commit_its_process_dies_at(scene, hook, names):
    async def life(path, fatal):
        names.clear()
        store = crashing_store(path, fatal)
        try:
            async with scene.process(text, store) as at:
                with contextlib.suppress(StoreError):
                    await at("01-05T08:30", "01-05T09:00", "01-05T09:01")
                    return store.points, await scene.runs()
        finally:
            await store.close_and_wait()

    server, text = hook(lambda body: whole({}))
    with Workspace() as workspace:
        text += to_slack(workspace)
        points, _ = await life(scene.root / "whole.db", None)
        assert len(points) > 12
        for number, point in enumerate(points):
            for seen in (workspace.posts, server.headers):
                seen.clear()
            path = scene.root / f"{number}.db"
            assert await life(path, point) is None, point
            _, (run,) = await life(path, None)
            assert run.status == "completed", point
            assert [sent.state for sent in run.deliveries] == ["delivered"] * 2, point
            assert len(workspace.posts) == len({h["webhook-id"] for h in server.headers}) == 1


async def test_a_run_whose_thread_is_erased_ends_and_the_next_tick_fires(scene):
    scene.model = ScriptedModel([Call("pay"), "Fine."])
    async with scene.process(HOURLY) as at:
        await at("01-05T08:30", "01-05T09:00")
        await AsyncStore(scene.store).forget(user="ada")
        await at("01-05T09:30", "01-05T10:00")
        assert await scene.story() == ["09:00 erased", "10:00 completed"]


async def test_a_served_run_goes_on_at_its_approval_with_no_time_passing(scene, hook):
    scene.model = ScriptedModel([Call("pay"), Call("pay"), "Paid."])
    server, text = hook(lambda body: whole({}))
    async with running(scene.project(text)) as site:
        olga, data = await site.user("olga", True), AsyncStore(site.store)
        run = await olga.ok("POST", "/api/operator/automations/digest/runs")
        for told in (1, 2):
            await eventually(lambda told=told: len(server.requests) == told)
            assert len(await data.pending(everyone=True)) == 1
            await data.thread(run["id"], "ada").approve()
        await eventually(lambda: len(server.requests) == 3)
        assert await data.runs(user="ada") == []
    assert [body["type"][11:] for body in server.requests] == ["waiting", "waiting", "completed"]


async def test_deleting_a_waiting_runs_thread_ends_the_run_and_its_delivery(scene, hook, store):
    scene.model = ScriptedModel([Call("pay")])
    server, text = hook([whole({}, 500)])
    async with scene.process(text.replace('"ada"', '"lovelace"')) as at:
        await at("01-05T08:30", "01-05T09:00")
        data = AsyncStore(scene.store)
        gone = await data.delete_thread("digest-20260105T0900Z", user="lovelace")
        await at("01-05T09:30")
        assert await scene.story() == ["09:00 erased"] and len(server.bodies) == 1
        assert await scene.store.busy_logs("workflow", None) == []
    assert "run" not in {item.kind for item in gone.items} and traces(store, "`pay`") == []


async def test_a_run_of_an_automation_that_was_removed_is_given_up_after_an_hour(scene):
    async with scene.process(HOURLY) as at:
        await at("01-05T08:30")
        await claim_now(scene.store, "digest", scene.now_ms)
    async with scene.process(HOURLY.replace("digest", "other") + "enabled = false") as at:
        await at("01-05T08:31", "01-05T09:20")
        assert await scene.store.busy_logs("workflow", None)
        await at("01-05T09:31")
    async with scene.process(HOURLY):
        assert [run.cause for run in await scene.runs()] == ["automation_removed"]


async def test_a_fault_in_watching_a_turn_only_delays_its_run(scene, monkeypatch):
    async with scene.process(HOURLY) as at:
        with monkeypatch.context() as patched:
            patched.setattr("perdure.workflows.watching.watch_turn", None)
            await at("01-05T08:30", *(f"01-05T09:{minute:02}" for minute in range(0, 40, 5)))
        assert await scene.story() == ["09:00 running"]
        await at("01-05T09:50")
        assert await scene.story() == ["09:00 completed"]


JOBS = """
from perdure import workflow

@workflow
async def report(flow, topic: str, days: int = 1) -> dict:
    await flow.sleep(1200)
    return {"topic": topic, "note": await flow.wait_for("note"), "user": flow.user}
"""


@pytest.fixture
def jobs(scene, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (scene.root / "jobs.py").write_text(JOBS)
    yield lambda text, setting: text.replace('prompt = "I love quinces. Report."', setting)
    sys.modules.pop("jobs", None)


async def test_a_workflow_is_run_as_the_user_and_its_result_delivered(scene, hook, jobs, store):
    server, text = hook(lambda body: whole({}))
    text = jobs(text, 'workflow = "jobs:report"\narguments = { topic = "sales" }')
    async with scene.process(text) as at:
        await at("01-05T08:30", "01-05T09:00", "01-05T09:21", "01-05T10:00")
        assert await scene.story() == ["09:00 waiting", "10:00 skipped"]
        data, id = AsyncStore(scene.store), "digest-20260105T0900Z"
        await data.signal(id, "note", "Zebrafish", user="ada")
        await at("01-05T10:01")
        run, _ = await scene.runs()
        assert (run.status, run.user, run.thread) == ("completed", "ada", None)
        assert [run.id for run in await data.runs(user="ada")] == [id]
        await data.forget(user="ada")
    (sent,) = server.requests
    assert json.loads(sent["data"]["text"]) == {
        "topic": "sales",
        "note": "Zebrafish",
        "user": "ada",
    }
    assert traces(store, "Zebrafish") == []


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ('workflow = "report"', "line 2: name the workflow with its module"),
        ('workflow = "jbos:report"', "line 2: importing jbos raised ModuleNotFoundError"),
        ('workflow = "jobs:other"', "line 2: jobs has no workflow other"),
        ('workflow = "jobs:report"', "line 2: .*missing a required argument: 'topic'"),
        ('workflow = "jobs.py:report"\narguments = { topic = 1 }', "line 3: The argument topic"),
        ('workflow = "jobs:report"\narguments = 1', "line 3: arguments must be a table"),
    ],
)
def test_a_wrong_workflow_is_named_with_its_line(scene, jobs, setting, said):
    with pytest.raises(ConfigError, match=said):
        Automations(scene.project(jobs(HOURLY, setting)))


async def test_a_run_and_a_delivery_from_before_workflows_finish_whenever_a_process_dies(
    scene, hook, names
):
    async def as_released(path):
        store, due = crashing_store(path, None), LogStatus("running", 0)
        log = await store.open_log("automation", PROJECT, "digest", agent="\tautomations")
        old = await store.open_log("delivery", "ada", "a", agent="\tdeliveries of automations")
        failed = DeliveryFailed("HTTP 500", instant("2026-01-05T09:05Z"))
        owed = DeliveryOwed("webhook ops", '{"type": "old"}')
        await store.append(old.id, [owed, DeliveryTried(), failed], status=due)
        ended = RunEnded(1, "completed", "", (("webhook ops", old.id),))
        await store.append(log.id, [RunClaimed(1), ended, RunClaimed(2)], status=due)
        await store.close_and_wait()
        return old.id

    async def life(path, fatal, *times):
        names.clear()
        store = crashing_store(path, fatal)
        try:
            with contextlib.suppress(StoreError):
                async with scene.process(text, store) as at:
                    points = [*store.points]
                    await at(*times)
                    busy = [log for log in await store.list_logs() if log.status != "idle"]
                    return points, await scene.runs(), {log.kind for log in busy}
        finally:
            await store.close_and_wait()

    server, text = hook(lambda body: whole({}))
    await as_released(scene.root / "whole.db")
    points, (first, _), busy = await life(scene.root / "whole.db", None, "01-05T09:01")
    assert (first.deliveries[0].state, first.deliveries[0].cause) == ("retrying", "HTTP 500")
    assert busy == {"workflow"} and len(server.bodies) == 1 and len(points) == 2
    for number, point in enumerate(points):
        server.headers.clear()
        old = await as_released(path := scene.root / f"{number}.db")
        assert await life(path, point) is None
        _, runs, busy = await life(path, None, "01-05T09:06")
        assert [run.deliveries[0].state for run in runs] == ["delivered"] * 2 and not busy
        ids = [sent["webhook-id"] for sent in server.headers]
        assert len(ids) == 2 and f"msg_{old}_0" in ids


async def test_a_review_is_run_under_its_ticks_key(scene, hook, monkeypatch):
    async def review(project, store, key):
        if key.endswith("1000Z"):
            raise NotFound("No model.")
        return f"2 findings in {key}"

    monkeypatch.setattr("perdure.project.recommend.review.scheduled_review", review)
    server, text = hook(lambda body: whole({}))
    text = text.replace('prompt = "I love quinces. Report."', "review = true")
    async with scene.process(text.replace('user = "ada"', "")) as at:
        await at("01-05T08:30", "01-05T09:00", "01-05T10:00")
        assert await scene.story() == ["09:00 completed", "10:00 failed"]
    assert server.requests[0]["data"]["text"] == "2 findings in digest-20260105T0900Z"


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ('Schedule = "61 * * * *"', "line 7: The schedule '61 . . . .' is wrong .bad minute"),
        ('schedule = "0 0 30 2 *"', "line 7: .*day-of-month"),
        ('schedule = "* * * * * *"', "line 7: .*five fields"),
        ('schedule = "*/90 * * * *"', "line 7: .*longer than an hour"),
        ('schedule = "0 9 * * monkey"', "line 7: .*bad day-of-week"),
        ('schedule = "* 2 25-31 3 */7"\ntimezone = "Europe/Berlin"', "line 7: .*never comes"),
        ('schedule = "@daily"\ntimezone = "GMT+2"', "line 8: .*'Europe/Berlin'"),
        ('schedule = "@daily"\ntimezone = "localtime"', "line 8: There is no time zone"),
        ('schedule = "@daily"\n[[webhooks]]\nsecret = "hush"', "line 8: it must be a table with"),
        ('schedule = "@daily"\n[webhooks]\nurl = "hush"', r"line 9: url must .*webhooks.NAME..$"),
        (
            'schedule = "@daily"\nslack = "C100"\n[slack]\nbot_token = "x"',
            "line 8: all in the channel .* Name a user",
        ),
        ("", "line 2: give it a schedule"),
        ('schedule = "@daily"\ntimezone = "berlin"', "line 8: .*'Europe/Berlin'"),
        ('schedule = "@daily"\nbudget.cost = -1', "line 8: .*cost is -1"),
        ('schedule = "@daily"\nreview = true', "line 3: a review has no prompt"),
        ('schedule = "@daily"\nworkflow = "a:b"', "line 3: a workflow has no prompt"),
        ('schedule = "@daily"\narguments.a = 1', "line 8: a prompt has no arguments"),
        ('schedule = "@daily"\nwebhook = "ops"', "line 8: webhook must name"),
        ('schedule = "@daily"\nslack = "#ops"', "line 8: slack must be the id"),
        ('schedule = "@daily"\nslack = "C100"', "line 8: Slack is not set up"),
        ('shedule = "@daily"', "line 7: .*Did you mean 'schedule'"),
        (
            'schedule = "@daily"\nwebhook = "a"\n[webhooks.a]\nurl = "http://a"\nsecret = "hush"',
            "line 11: secret must be(?!.*hush)",
        ),
    ],
)
def test_a_wrong_setting_is_named_with_its_line(scene, setting, said):
    text = f'\ufeff\n[automations.a]\nprompt = """\nschedule = "x"\n"""\n\n{setting}\n'
    with pytest.raises(ConfigError, match=said):
        Automations(scene.project(text.replace("\n", "\r\n")))


def test_the_command_lists_automations_and_runs_one(scene, hook, monkeypatch):
    monkeypatch.setattr(Project, "model", lambda *_: [scene.model])
    server, text = hook([whole({})])
    scene.project(text)

    def perdure(*arguments):
        return CliRunner().invoke(main, ["automations", *arguments])

    assert "never" in perdure().stdout and not (scene.root / ".perdure").exists()
    ran = perdure("Digest", "--run", "--json")
    assert ran.exit_code == 0 and json.loads(ran.stdout)["deliveries"][0]["state"] == "delivered"
    assert json.loads(perdure("--json").stdout)["runs"] == [json.loads(ran.stdout)]
    assert "webhook ops: delivered" in perdure("digest").stdout and len(server.bodies) == 1
    assert "There are: digest" in perdure("other").stderr


async def test_an_operator_runs_one_now_and_sees_statuses_but_no_content(scene):
    scene.model = ScriptedModel([Call("pay"), "Zebrafish are up."])
    text = HOURLY.replace("0 * * * *", "0 0 29 2 *") + 'title = "<i>Digest"'
    async with running(scene.project(text)) as site:
        olga, ada = await site.user("olga", True), await site.user("ada")
        run = await olga.ok("POST", path := "/api/operator/automations/digest/runs")
        while "waiting" not in (listed := await olga.ask("GET", "/api/operator/automations")).text:
            await asyncio.sleep(0.01)
        assert (await olga.ask("POST", path)).status == 409
        assert (await olga.ask("POST", path.replace("digest", "other"))).status == 404
        page = (await olga.ask("GET", "/operator/automations")).text
        (thread,) = (await ada.ok("GET", "/api/threads"))["items"]
    assert thread["id"] == run["id"] and thread["title"].startswith("<i>Digest, ")
    assert "&lt;i&gt;Digest" in page and "waiting" in page and "quinces" not in page + listed.text
