import asyncio
import contextlib
import json
import os
import re
import shlex
import signal
import sys
from decimal import Decimal
from functools import partial

import pytest
from kit.media import picture
from kit.programs import finished
from kit.promises import events
from kit.stores import traces
from kit.waiting import eventually, forever, until
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.shared.exceptions import MCPError
from pydantic import BaseModel

import perdure
from perdure import Agent, Blocked, ask_user, tool
from perdure.client.store import AsyncStore
from perdure.components import SQL, Files, Handoff, Hooks, Memory, Stories
from perdure.components.project_context import Context
from perdure.core import events as ev
from perdure.server.mcp import server as served
from perdure.testing import Call, Fail, Remember, ScriptedModel

COMMAND = ("-m", "perdure", "mcp", "--agent", "app:agent", "--user", "ada")
TALKING = ["ask", "resume", "approve", "deny", "answer", "cancel", "list_threads", "search_threads"]
NOISY = '''
import subprocess

def noise(when):
    print(when, "print")
    print(when, "dunder", file=sys.__stdout__, flush=True)
    os.write(1, f"{when} descriptor\\n".encode())
    subprocess.run([sys.executable, "-c", f"import sys; print('{when} child', sys.stdin.read())"])

noise("import")

def lookup(key: str) -> str:
    """Return the record stored under a key."""
    noise("tool")
    return "42"

async def reply(request):
    if "Hang." in request.text and trace("hung") == 1:
        await asyncio.Event().wait()
    found = results(request)
    return f"It holds {found[0]} €." if found else Call("lookup", {"key": "k"})

agent = Agent(ScriptedModel(reply), tools=[lookup])
'''


class Caller:
    def __init__(self, client):
        self.client = client

    async def __call__(self, name, /, **arguments):
        """A result's data, or else its text."""
        result = await self.client.call_tool(name, arguments)
        assert not result.is_error, result
        if result.structured_content:
            assert json.loads(result.content[0].text) == result.structured_content
        return result.structured_content or result.content[0].text

    async def refusal(self, name, /, **arguments):
        result = await self.client.call_tool(name, arguments)
        assert result.is_error, result
        return result.content[0].text

    async def tools(self):
        return {one.name: one for one in (await self.client.list_tools()).tools}


@contextlib.asynccontextmanager
async def connected(agent, user="ada", **options):
    """With no process between, as starting one takes seconds."""
    async with served.server_for(agent, user) as server, Client(server, **options) as client:
        yield Caller(client)


@contextlib.asynccontextmanager
async def launched(folder, **options):
    command = StdioServerParameters(
        env=dict(os.environ), command=sys.executable, args=[*COMMAND], cwd=folder.path
    )
    with (folder.path / "stderr").open("a", encoding="utf-8") as errors:
        async with Client(stdio_client(command, errors), **options) as client:
            yield Caller(client)


def send(child, method, id=None, **params):
    message = {"jsonrpc": "2.0", "method": method, "params": params} | ({"id": id} if id else {})
    print(json.dumps(message), file=child.stdin, flush=True)


def greeted(folder):
    child, who = folder.start(*COMMAND), {"name": "test", "version": "1"}
    send(child, "initialize", 1, protocolVersion="2025-06-18", capabilities={}, clientInfo=who)
    assert json.loads(child.stdout.readline())["result"]["serverInfo"]["name"] == "perdure"
    send(child, "notifications/initialized")
    return child


@tool(approval=lambda amount: "operator" if amount > 100 else True)
def refund(amount: int) -> str:
    """Pay money back."""
    return f"paid {amount}"


def echo(request):
    return request.messages[-1]["content"]


@pytest.mark.slow(any_store=True)
async def test_the_official_client_asks_a_real_process_whose_agent_prints(folder, store):
    folder.write(NOISY)
    async with launched(folder) as call:
        assert [*await call.tools()] == [*TALKING, "search_memory"]
        reply = await call("ask", message="What is in k?")
    assert (reply["status"], reply["output"]) == ("completed", "It holds 42 €.")
    ways = ("print", "dunder", "descriptor", "child")
    noise = {f"{when} {way}" for when in ("import", "tool") for way in ways}
    assert {line.strip() for line in folder.lines("stderr")} == noise
    async with perdure.open(store) as opened:
        assert [t.id for t in await opened.threads(user="ada")] == [reply["thread"]]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_a_real_process_asks_the_person_before_a_call_runs(folder, mode):
    folder.write(NOISY.replace("[lookup]", "[tool(lookup, approval=True)]"))
    person = Person(decision="approve")
    async with launched(folder, mode=mode, elicitation_callback=person) as call:
        assert (await call("approve", **await park(call)))["output"] == "It holds 42 €."
    assert len(person.read) == 1


@pytest.mark.slow
def test_standard_output_has_only_the_protocol_and_a_bad_line_breaks_nothing(folder):
    folder.write(NOISY)
    child = greeted(folder)
    print("not JSON", "[]", "[" * 5000, sep="\n", file=child.stdin)
    send(child, "tools/call", 2, name="ask", arguments={"message": "Go."})
    while (line := json.loads(child.stdout.readline())).get("id") != 2:
        assert line["jsonrpc"] == "2.0"
    assert line["result"]["structuredContent"]["output"] == "It holds 42 €."
    ended = finished(child)
    assert (ended.returncode, ended.stdout) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["close", signal.SIGTERM, signal.SIGKILL])
async def test_a_turn_that_its_process_left_is_finished_by_the_next(folder, store, how):
    folder.write(NOISY)
    child = greeted(folder)
    send(child, "tools/call", 2, name="ask", arguments={"message": "Hang.", "thread": "t"})
    until(folder.lines)
    if how != "close":
        child.send_signal(how)
        child.wait(30)
    ended = finished(child)
    assert ended.returncode == {"close": 0, signal.SIGTERM: 143, signal.SIGKILL: -9}[how]
    assert "Traceback" not in ended.stderr
    async with launched(folder) as call:
        assert (await call("resume", thread="t"))["output"] == "It holds 42 €."
    interruptions = await asyncio.to_thread(events, store, "t", ev.ModelInterrupted, user="ada")
    assert len(interruptions) == (how != signal.SIGKILL)


@pytest.mark.slow
def test_a_client_that_stops_reading_ends_the_server_quietly(folder):
    folder.write(NOISY)
    child = greeted(folder)
    child.stdout.close()
    send(child, "tools/list", 2)
    assert child.wait(30) == 0 and "Traceback" not in child.stderr.read()


def test_a_missing_sdk_is_an_error_that_names_the_extra(folder):
    folder.write('sys.modules["mcp"] = None\nagent = Agent(ScriptedModel([]))')
    ended = folder.run(*COMMAND)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert 'pip install ".[mcp]"' in ended.stderr


async def test_a_thread_is_continued_found_again_and_asked_once_per_message_id(make):
    model = ScriptedModel(["Hello, Ada.", "Lisbon is sunny."])
    async with connected(make(model)) as call:
        thread = (await call("ask", message="I am Ada.", thread=None))["thread"]
        again = [await call("ask", message="Weather?", thread=thread, message_id="m") for _ in "12"]
        (row,) = (await call("list_threads"))["threads"]
        hits = (await call("search_threads", query="sunny Lisbon", limit=1))["hits"]
    assert again[0] == again[1] and again[0]["output"] == "Lisbon is sunny."
    assert len(model.requests) == 2 and "I am Ada." in model.requests[1].text
    assert (row["thread"], row["title"], row["status"]) == (thread, "I am Ada.", "idle")
    assert [(hit["thread"], hit["text"]) for hit in hits] == [(thread, "Lisbon is sunny.")]


async def test_typed_output_is_data_and_a_failed_turn_can_be_resumed(make):
    class Verdict(BaseModel):
        score: int

    async with connected(make([Fail(401, "bad key"), '{"score": 7}'], output=Verdict)) as call:
        failed = json.loads(await call.refusal("ask", message="Rate it."))
        assert failed["status"] == "failed" and "bad key" in failed["detail"]
        assert (await call("resume", thread=failed["thread"]))["output"] == {"score": 7}


@pytest.mark.parametrize(
    ("asks", "verb", "arguments", "result"),
    [
        (Call("refund", {"amount": 30}), "deny", {"reason": "No."}, "Their reason: No."),
        (Call("ask_user", {"question": "Which?"}), "answer", {"text": "The red."}, "The red."),
    ],
)
async def test_a_parked_turn_is_reported_and_answered(make, asks, verb, arguments, result):
    async with connected(make([asks, echo], tools=[refund, ask_user])) as call:
        parked = await call("ask", message="Go.", thread="t")
        (pending,) = parked["pending"]
        assert (parked["status"], pending["arguments"]) == ("waiting", asks.arguments)
        assert verb in parked["next"] and pending["id"] in parked["next"]
        reply = await call(verb, thread="t", id=pending["id"], **arguments)
    assert reply["status"] == "completed" and reply["output"].endswith(result)


class Person:
    """Answers each form that the client shows in the same way."""

    def __init__(self, action="accept", **content):
        self.read, self._answer = [], types.ElicitResult(action=action, content=content or None)

    async def __call__(self, _, form):
        self.read.append(form.message)
        return self._answer


each_era = pytest.mark.parametrize("mode", ["legacy", "auto"])


async def park(call):
    (pending,) = (await call("ask", message="Go.", thread="t"))["pending"]
    return {"thread": "t", "id": pending["id"]}


@each_era
@pytest.mark.parametrize(
    ("edit", "answer", "shown", "result"),
    [
        (None, {"decision": "approve"}, '{"amount": 30}', "paid 30"),
        ({"amount": 5}, {"decision": "approve"}, '{"amount": 5}', "paid 5"),
        (None, {"decision": "deny", "reason": "No."}, '{"amount": 30}', "Their reason: No."),
    ],
)
async def test_the_person_reads_what_would_run_and_decides(make, mode, edit, answer, shown, result):
    agent, person = make([Call("refund", {"amount": 30}), echo], tools=[refund]), Person(**answer)
    async with connected(agent, mode=mode, elicitation_callback=person) as call:
        reply = await call("approve", **await park(call), arguments=edit)
    (message,) = person.read
    assert "refund" in message and message.splitlines()[1] == shown
    assert reply["output"].endswith(result)


@each_era
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"elicitation_callback": Person("decline")},
        {"elicitation_callback": Person("cancel", decision="approve")},
        {"elicitation_callback": Person("accept")},
        {
            "elicitation_callback": Person(decision="approve"),
            "elicitation_capabilities": types.ElicitationCapability(url={}),
        },
    ],
    ids=["no forms", "declined", "closed", "accepted unseen", "only links"],
)
async def test_a_clients_model_cannot_approve_its_own_call(make, mode, options):
    agent = make([Call("refund", {"amount": 30}), echo], tools=[refund])
    async with connected(agent, mode=mode, **options) as call:
        refusal = await call.refusal("approve", **await park(call))
        assert "perdure approve --user ada" in refusal
        assert (await call("resume", thread="t"))["status"] == "waiting"


async def test_the_command_that_a_refusal_names_approves_the_call(make, folder):
    async with connected(make([Call("refund", {"amount": 30}), echo], tools=[refund])) as call:
        command = (await call.refusal("approve", **await park(call))).split("`")[1]
        await asyncio.to_thread(folder.run, "-m", *shlex.split(command))
        assert (await call("resume", thread="t"))["output"] == "paid 30"


async def test_an_answer_to_one_form_does_not_approve_other_arguments(make):
    agent = make([Call("refund", {"amount": 30}), echo], tools=[refund])
    async with connected(agent, elicitation_callback=Person()) as call:
        given = await park(call)
        approve = partial(call.client.session.call_tool, "approve", allow_input_required=True)
        (key,) = (await approve(given)).input_requests
        yes = {key: types.ElicitResult(action="accept", content={"decision": "approve"})}
        again = await approve(given | {"arguments": {"amount": 99}}, input_responses=yes)
        assert isinstance(again, types.InputRequiredResult)


async def test_a_form_shows_long_numbers_whole_and_hidden_characters_escaped(make):
    @tool(approval=True)
    def pay(amount: Decimal, to: str) -> str: ...

    written, person = '{"amount": 12345678901234567.89, "to": "\\u202eé"}', Person("cancel")
    async with connected(
        make([Call("pay", written)], tools=[pay]), elicitation_callback=person
    ) as call:
        await call.refusal("approve", **await park(call))
        (pending,) = (await call("resume", thread="t"))["pending"]
    assert written in person.read[0]
    assert pending["arguments"]["amount"] == "12345678901234567.89"


async def test_the_user_cannot_decide_for_an_operator_and_can_wait_or_cancel(make):
    large = Call("refund", {"amount": 500})
    agent = make([large, echo, large], tools=[refund])
    async with connected(agent) as call:
        parked = await call("ask", message="Go.", thread="t")
        id = parked["pending"][0]["id"]
        for verb in ("approve", "deny"):
            assert "operator" in await call.refusal(verb, thread="t", id=id)
        assert "unknown field" in await call.refusal("approve", thread="t", id=id, by="olga")
        assert await call("resume", thread="t") == parked
        await agent.thread("t", "ada").approve(id, by="olga")
        assert (await call("resume", thread="t"))["output"] == "paid 500"
        await call("ask", message="Again.", thread="t")
        assert await call("cancel", thread="t") == {"cancelled": True}
        assert (await call("resume", thread="t"))["status"] == "cancelled"


async def test_a_turn_reports_progress_and_goes_on_when_its_caller_gives_up(make, monkeypatch):
    monkeypatch.setattr(served, "PROGRESS_S", 0.01)
    alive, go = asyncio.Event(), asyncio.Event()

    async def slow(_):
        await go.wait()
        return "Late."

    async def on_progress(*_):
        alive.set()

    model = ScriptedModel(slow)
    async with connected(make(model)) as call:
        asking = call.client.call_tool("ask", {"message": "Go."}, progress_callback=on_progress)
        asking = asyncio.create_task(asking)
        await alive.wait()
        await eventually(lambda: model.requests)
        asking.cancel()
        await asyncio.wait([asking])
        (row,) = (await call("list_threads"))["threads"]
        go.set()
        assert (await call("resume", thread=row["thread"]))["output"] == "Late."
    assert len(model.requests) == 1


async def test_cancel_stops_a_turn_that_another_call_waits_for(make):
    model = ScriptedModel(forever)
    async with connected(make(model)) as call:
        asking = asyncio.create_task(call("ask", message="Go.", thread="t"))
        await eventually(lambda: model.requests)
        assert await call("cancel", thread="t") == {"cancelled": True}
        assert (await asking)["status"] == "cancelled"


async def test_memory_is_searched_and_what_a_turn_teaches_is_kept_at_the_end(make, store):
    learned = Remember("Keeps bees.")
    model = ScriptedModel(["Nice."], side=[learned])
    agent = make(model, components=[Memory()])
    async with connected(agent) as call:
        await call("ask", message="I keep bees.")
    async with connected(agent) as call, perdure.open(store) as opened:
        assert "Keeps bees." in await call("search_memory", query="bees")
        await opened.switch_memory(False, user="ada")
        assert "switched off" in await call.refusal("search_memory", query="bees")


async def test_nothing_of_another_user_is_reached_or_run(make, store):
    model = ScriptedModel([Call("refund", {"amount": 3})])
    agent = make(model, tools=[refund], components=[Files(), Stories(), SQL()])
    (pending,) = (await agent.run("A secret.", thread="t", user="bob")).pending
    await agent.send("Owed.", thread="owed", user="bob")
    async with perdure.open(store) as opened:
        bob = AsyncStore(opened._store, only="bob")
        await bob.add_memory("A secret.")
        await bob.write_file("secret.csv", "a\nsecret\n")
        await bob.write_story("secret", "A secret.")
    async with connected(agent) as call:
        seen = [await call(name, query="secret") for name in ("search_memory", "search_threads")]
        seen += [await call(name) for name in ("list_threads", "list_files", "list_tables")]
        assert "secret" not in json.dumps(seen) and seen[2] == {"threads": []}
        assert "no thread" in await call.refusal("approve", thread="t", id=pending.id)
        assert "no thread" in await call.refusal("cancel", thread="t")
        for path in ("secret.csv", "stories/secret"):
            assert "There is no" in await call.refusal("read_file", path=path)
        assert await call.refusal("run_sql", sql="SELECT * FROM secret")
    assert len(model.requests) == 1


async def test_direct_tools_use_no_model_and_leave_no_thread_and_no_memory(make, store, tmp_path):
    (sales := tmp_path / "sales.csv").write_text("month,total\nMay,3\nJune,4\n")
    model = ScriptedModel([])
    agent = make(model, components=[Memory(), Files(), Stories(), SQL(sales)])
    async with connected(agent) as call, perdure.open(store) as opened:
        await call("write_file", path="goals.csv", text="month,goal\nMay,5\n")
        assert "version 2" in await call("edit_file", path="goals.csv", old="5", new="10")
        assert "May,10" in await call("read_file", path="files/goals.csv")
        assert "files/goals.csv:2" in await call("search_files", text="may")
        assert "sales" in await call("list_tables")
        assert "total" in await call("describe_table", table="sales")
        gap = "SELECT goal - total AS gap FROM sales JOIN goals USING (month)"
        assert (await call("run_sql", sql=gap)).splitlines()[-1] == "7"

        await call("write_story", name="may", text='Short.\n\n```table\n{"result": "r1"}\n```')
        await call("edit_story", name="may", version=1, old="Short", new="Behind")
        assert "version 2" in await call.refusal("refresh_story", name="may", version=1)
        await call("refresh_story", name="may", version=2)
        assert "stories/may (version 3)" in await call("list_files")
        assert "Behind" in await call("read_file", path="stories/may")
        story = await opened.story("may", user="ada")
        assert story.by == "user" and '"r2"' in story.text

        assert await opened.threads(user="ada") == await opened.memories(user="ada") == []
        tools = await call.tools()
    assert model.requests == []
    assert {name for name, one in tools.items() if one.annotations.read_only_hint} == {
        *("list_threads", "search_threads", "search_memory", "list_files", "read_file"),
        *("search_files", "run_sql", "list_tables", "describe_table", "memory_prompt"),
    }


async def test_the_block_of_memories_takes_a_filter(make, store):
    async with connected(make([], components=[Memory()])) as call, perdure.open(store) as opened:
        await opened.add_memory("Has tea.", user="ada", metadata={"app": "shop"})
        assert "Has tea." in str(await call("memory_prompt", metadata={"app": "shop"}))
        assert "Has tea." not in str(await call("memory_prompt", metadata={"app": "mail"}))


async def test_only_the_tools_of_the_agents_components_are_offered(make, store, tmp_path):
    (notes := tmp_path / "notes").mkdir()
    (notes / "terms.md").write_text("A cat is a customer.")
    (notes / "logo.png").write_bytes(picture())
    agent = make([], tools=[refund], components=[Files(writable=False), Context(notes)])
    async with connected(agent) as call, perdure.open(store) as opened:
        assert [*await call.tools()][9:] == ["list_files", "read_file", "search_files"]
        with pytest.raises(MCPError, match="There is no tool 'refund'"):
            await call("refund", amount=1)
        await opened.upload(picture(), name="cat.png", user="ada")
        (image,) = (await call.client.call_tool("read_file", {"path": "cat.png"})).content
        assert (image.type, image.mime_type) == ("image", "image/png")
        assert "context/terms.md:1" in await call("search_files", text="customer")
        assert "image" in await call.refusal("read_file", path="context/logo.png")


@each_era
async def test_a_direct_tools_exception_reaches_only_the_log(make, mode, caplog):
    class Broken(SQL):
        async def query(self, *_, **__):
            raise RuntimeError("no route to db7.internal")

    async with connected(make([], components=[Broken()]), mode=mode) as call:
        refusal = await call.refusal("run_sql", sql="SELECT 1")
    reference = re.match(r"RuntimeError \((reference \w+)\)", refusal)[1]
    assert "db7" not in refusal and "db7" in caplog.text and reference in caplog.text


async def test_bad_arguments_are_tool_errors_that_say_what_is_wrong(make):
    async with connected(make([], components=[Files(), Stories(), SQL()])) as call:
        for name, arguments, said in [
            ("ask", {}, "missing required field `message`"),
            ("ask", {"message": 7}, "Expected `str`"),
            ("ask", {"message": " "}, "empty"),
            ("ask", {"message": "Hi.", "thread": "a\nb"}, "control character"),
            ("ask", {"message": "Hi.", "user": "bob"}, "unknown field `user`"),
            ("resume", {"thread": "none"}, "no thread"),
            ("answer", {"thread": "", "id": "", "text": ""}, "1 to 256"),
            ("list_threads", {"limit": 0}, ">= 1"),
            ("read_file", {"path": "../x"}, "leaves its folder"),
            ("write_file", {"path": "a.pdf", "text": "x"}, "not plain text"),
            ("edit_file", {"path": "none.md", "old": "a", "new": "b"}, "There is no"),
            ("edit_story", {"name": "none", "version": 9, "old": "a", "new": "b"}, "no story"),
            ("run_sql", {"sql": "CREATE TABLE t (a INT)"}, "SELECT"),
            ("describe_table", {"table": "none"}, "none"),
        ]:
            assert said in await call.refusal(name, **arguments), (name, arguments)
        assert await call("list_threads") == {"threads": []}


async def test_a_thread_goes_on_after_its_attachment_was_erased(make, store):
    agent = make(ScriptedModel(lambda request: str("zqgone" in request.text)), components=[Files()])
    attached = [perdure.Attachment(b"zqgone", name="a.txt")]
    assert (await agent.run("Read.", thread="t", user="ada", attachments=attached)).output == "True"
    async with perdure.open(store) as db:
        await db.forget(user="ada", path="a.txt")
    async with connected(agent) as call:
        assert (await call("ask", message="Again.", thread="t"))["output"] == "False"
        assert (await call("search_threads", query="zqgone"))["hits"] == []


async def test_hooks_check_what_a_client_sends_and_what_it_gets(make, store):
    def screen(text):
        if "forbidden" in text:
            raise Blocked("Not here.")
        return re.sub("zebra|okapi", "[animal]", text)

    script = [Call("ask_user", {"question": "Which?"}), "An okapi", "A forbidden okapi"]
    agent = make(script, tools=[ask_user], components=[Hooks(on_message=screen, on_answer=screen)])
    async with connected(agent) as call:
        assert await call.refusal("ask", message="A forbidden zebra") == "Not here."
        (asked,) = (await call("ask", message="A zebra", thread="t"))["pending"]
        done = await call("answer", thread="t", id=asked["id"], text="That zebra")
        assert done["output"] == "An [animal]"
        failed = json.loads(await call.refusal("ask", message="More", thread="t"))
        assert (failed["cause"], failed["detail"]) == ("blocked", "Not here.")
        assert (await call("search_threads", query="okapi"))["hits"] == []
        assert "An okapi" not in await call("search_memory", query="okapi")
    assert traces(store, "zebra") == []


async def test_a_specialists_tools_are_served_unless_that_gets_around_a_check(make):
    clerk = Agent(ScriptedModel(["Filed."]), name="clerk", components=[Files()])
    for parts, is_served in (
        ([Handoff(clerk, enabled=lambda turn: False)], False),
        ([Handoff(clerk, approval=True)], False),
        ([Handoff(clerk), Hooks(after_tool=lambda call, text: text)], False),
        ([Handoff(clerk)], True),
    ):
        async with connected(make([Call("transfer_to_clerk")], components=parts)) as call:
            assert ("read_file" in await call.tools()) == is_served
            if is_served:
                assert (await call("ask", message="File it"))["agent"] == "clerk"
