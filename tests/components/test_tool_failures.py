"""What a tool raises reaches the developer, and neither the model nor the event loop."""

import asyncio
import logging
import re
import sys
from typing import Annotated

import pytest
from kit.server import calls, says
from kit.stores import traces
from pydantic import AfterValidator

from perdure import ConfigError, Model, ToolError, TurnFailed, tool
from perdure.testing import Call

PASSWORD = "hunter" + "2-of-the-shop"
PLACES = ("thread", "coroutine", "subtask", "nested subtask")


def result_of(make, function, arguments=None):
    script = [Call(function.__name__, arguments or {}), lambda r: r.messages[-1]["content"]]
    return make(script, tools=[function]).run_sync("go", thread="t").output


def test_the_model_gets_a_type_and_a_reference_and_the_log_the_traceback(make, store, caplog):
    def orders() -> str:
        raise ConnectionError(f"cannot reach postgresql://shop:{PASSWORD}@db.internal/shop")

    told = result_of(make, orders)
    reference = re.fullmatch(r"Error: ConnectionError \(reference (\w+)\).*", told)[1]
    (record,) = caplog.records
    assert record.levelno == logging.ERROR and reference in record.getMessage()
    assert (
        "Traceback" in caplog.text and "in orders" in caplog.text and "db.internal" in caplog.text
    )
    assert PASSWORD not in caplog.text and not traces(store, PASSWORD, "db.internal")


@pytest.mark.parametrize("own", [False, True], ids=["the agent's", "the message's"])
def test_the_providers_key_is_masked_in_the_log_and_in_a_shown_error(make, serve, caplog, own):
    key, server = "plain words " * 2 + "only", serve([calls(("c", "ask", {})), says("ok")])
    model = Model("openai-chat:m", base_url=server.url, context_window=9000, api_key=key)

    @tool(show_errors=LookupError)
    def ask() -> str:
        raise KeyError(f"nothing under {key}")

    make([] if own else model, tools=[ask]).run_sync("go", model=model if own else None)
    assert server.requests[1]["messages"][-1]["content"] == (
        "Error: KeyError: 'nothing under [hidden]'"
    )
    assert "nothing under" in caplog.text and key not in caplog.text


def test_only_the_named_types_are_shown(make):
    @tool(show_errors=[ValueError, KeyError])
    def pick(kind: str) -> str:
        raise {"shown": UnicodeError, "hidden": OSError}[kind]("the message")

    assert result_of(make, pick, {"kind": "shown"}) == "Error: UnicodeError: the message"
    assert "the message" not in result_of(make, pick, {"kind": "hidden"})


@pytest.mark.parametrize("given", [True, "ValueError", [ValueError("an instance")]])
def test_show_errors_takes_only_exception_types(given):
    with pytest.raises(ConfigError, match="Give exception types"):
        tool(show_errors=given)


def test_a_tool_error_is_passed_on_whole_and_not_logged_even_from_a_task_group(make, caplog):
    async def refuse():
        raise ToolError("Try a shorter key.")

    async def look() -> str:
        async with asyncio.TaskGroup() as group:
            group.create_task(refuse())

    assert (result_of(make, look), caplog.text) == ("Error: Try a shorter key.", "")


def test_an_exception_in_an_arguments_validator_is_hidden_too(make):
    def exists(order):
        raise OSError(PASSWORD)

    def find(order: Annotated[str, AfterValidator(exists)]) -> str: ...

    assert result_of(make, find, {"order": "A1"}).startswith("Error: OSError (reference")


def test_a_secret_in_an_instructions_function_is_masked_and_logged_at_error(make, store, caplog):
    def instructions():
        raise OSError(f"cannot reach postgresql://shop:{PASSWORD}@db/shop")

    with pytest.raises(TurnFailed, match="OSError: cannot reach"):
        make([], instructions=instructions).run_sync("go")
    assert "in instructions" in caplog.text
    assert PASSWORD not in caplog.text and not traces(store, PASSWORD)


class Abort(BaseException):
    pass


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt, GeneratorExit, Abort])
@pytest.mark.parametrize("where", PLACES)
def test_any_exception_anywhere_in_a_tool_is_one_error_result(make, kind, where):
    runs = []

    def in_thread():
        runs.append(1)
        raise kind

    async def in_coroutine():
        in_thread()

    async def in_subtask():
        await asyncio.create_task(in_coroutine())

    async def nested():
        await asyncio.gather(in_subtask(), asyncio.sleep(0))

    chosen = dict(zip(PLACES, (in_thread, in_coroutine, in_subtask, nested), strict=True))[where]
    told = result_of(make, tool(chosen, on_crash="rerun"))
    assert (told.split()[:2], runs) == (["Error:", kind.__name__], [1])


SERVER = """
    async def leave():
        sys.exit(3)

    @tool(read_only=True)
    async def work() -> str:
        trace("ran")
        if sys.argv[1] == "subtask":
            await asyncio.create_task(leave())
        asyncio.get_running_loop().call_soon(sys.exit, 3)
        await asyncio.Event().wait()

    async def main():
        model = ScriptedModel(lambda request: "".join(results(request)) or Call("work"))
        async with Agent(model, tools=[work]) as agent:
            print((await agent.run("go", thread="t", message_id="m")).output)

    asyncio.run(main())
"""


def test_an_exit_in_a_subtask_does_not_end_a_server(folder):
    folder.write(SERVER)
    served = folder.run("app.py", "subtask")
    assert (served.returncode, served.stdout[:17], folder.lines()) == (
        0,
        "Error: SystemExit",
        ["ran"],
    )


@pytest.mark.slow(any_store=True)
def test_an_exit_that_cannot_be_caught_counts_as_a_death(folder):
    folder.write(SERVER)
    served = [folder.run("app.py", "callback") for _ in range(4)]
    assert [one.returncode for one in served] == [3, 3, 3, 0]
    assert "died during this call 3 times" in served[-1].stdout and len(folder.lines()) == 3


async def test_tasks_of_the_application_are_left_as_they_were(make):
    async def own():
        pass

    def nothing() -> None: ...

    await make([Call("nothing"), "ok"], tools=[nothing]).run("go")
    task = asyncio.create_task(work := own())
    assert task.get_coro() is work
    await task


def test_an_exit_in_a_callback_does_not_hang_blocking_calls(make):
    async def work() -> str:
        asyncio.get_running_loop().call_soon(sys.exit)
        await asyncio.sleep(0)
        return "worked"

    assert result_of(make, work) == "worked"


def test_an_exception_while_a_result_is_read_is_hidden_too(make, caplog):
    def rows():
        yield 1
        raise ConnectionError("cannot reach db-7.internal")

    def orders() -> dict:
        return {"rows": rows()}

    told = result_of(make, orders)
    assert "The tool ran" in told and "db-7" not in told and "db-7" in caplog.text
