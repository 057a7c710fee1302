"""`perdure workflows`, `perdure signal` and `perdure complete`: work that waits for a program."""

import asyncio
import contextlib
import json
import sys
from typing import Any

import click
from pydantic_core import to_jsonable_python

from perdure.agent.hosting import use_store
from perdure.cli.options import (
    import_named,
    input_errors_as_failures,
    json_option,
    read_rows,
    store_option,
    user_option,
    with_client,
)
from perdure.cli.output import local_time, note, one_line, print_list, print_result
from perdure.cli.signals import run_command, stop_on_signal
from perdure.cli.waiting import WAITING, resume_run_command
from perdure.client.pending import Pending, pending_items
from perdure.client.store import AsyncStore
from perdure.core.text import parse_json
from perdure.store.location import load_environment, locate, project_root
from perdure.threads import answers
from perdure.threads.inputs import checked_id, checked_user
from perdure.threads.signals import find_run
from perdure.workflows.runs import WorkflowRun
from perdure.workflows.workflow import Workflow


@click.group()
def workflows() -> None:
    """List, run and resume workflows. `log`, `cancel` and `approve` take a run's id too."""


@workflows.command("list")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the newest N.")
@store_option
@user_option
@json_option
def list_(limit: int | None, store: str | None, user: str | None, as_json: bool) -> None:
    """List a user's runs, the most recently active first."""
    found = read_rows(store, lambda opened: AsyncStore(opened).runs(user=user, limit=limit))
    rows = [
        (r.id, r.status, r.workflow, local_time(r.updated), local_time(r.wakes) if r.wakes else "")
        for r in found
    ]
    print_list(
        found, ("RUN", "STATUS", "WORKFLOW", "LAST ACTIVE", "WAKES"), rows, as_json, "No runs yet."
    )


@workflows.command()
@click.argument("reference", metavar="MODULE:WORKFLOW")
@click.argument("arguments", type=parse_json, metavar="[JSON]", default="{}")
@click.option("--id", metavar="ID", help="The run to start or continue. Default: a new one.")
@store_option
@user_option
@json_option
def run(
    reference: str,
    arguments: Any,
    id: str | None,
    store: str | None,
    user: str | None,
    as_json: bool,
) -> None:
    """Run a workflow until it ends or waits. JSON is an object with its arguments by name."""
    if not isinstance(arguments, dict) or {"id", "user"} & arguments.keys():
        raise click.UsageError("Give the arguments as a JSON object, with no key id or user.")
    with contextlib.redirect_stdout(sys.stderr):  # what steps print is not the command's data
        result = run_command(_load(reference, store).run(id=id, user=user, **arguments))
    _report(result, as_json)


@workflows.command()
@click.argument("reference", metavar="MODULE:WORKFLOW")
@click.argument("id")
@store_option
@user_option
@json_option
def resume(reference: str, id: str, store: str | None, user: str | None, as_json: bool) -> None:
    """Continue a run. If a step's exception failed it, that step runs again."""
    with contextlib.redirect_stdout(sys.stderr):
        result = run_command(_load(reference, store).resume(id, user=user))
    _report(result, as_json)


@workflows.command()
@click.argument("references", metavar="MODULE:WORKFLOW...", nargs=-1, required=True)
@store_option
def serve(references: tuple[str, ...], store: str | None) -> None:
    """Run these workflows' owed work as it comes due, until Ctrl-C."""
    loaded = [_load(reference, store) for reference in references]

    async def serving() -> None:
        stopping = asyncio.Event()
        with stop_on_signal(stopping.set):
            async with contextlib.AsyncExitStack() as stack:
                for workflow in loaded:
                    await stack.enter_async_context(workflow)
                note(f"Serving {', '.join(workflow.name for workflow in loaded)}.")
                await stopping.wait()

    asyncio.run(serving())


@click.command()
@click.argument("id", metavar="RUN")
@click.argument("name")
@click.argument("data", type=parse_json, metavar="[JSON]", default="null")
@click.option("--signal-id", metavar="ID", help="Sending the same id again does nothing.")
@store_option
@user_option
def signal(
    id: str, name: str, data: Any, signal_id: str | None, store: str | None, user: str | None
) -> None:
    """Send a signal to a workflow's run. It is kept until the run waits for it."""

    async def send(db: AsyncStore) -> tuple[Pending, ...]:
        log = await find_run(db._store, checked_user(user), checked_id(id, "id"))
        awaited = pending_items(await answers.pending(db._store, log), log)
        await db.signal(id, name, data, user=user, signal_id=signal_id)
        return awaited

    with input_errors_as_failures():
        awaited = with_client(store, send)
    if awaited and not any((p.kind, p.thread, p.tool) == ("signal", id, name) for p in awaited):
        note(f"Recorded, but the run is not waiting for {name!r}. It is kept for later.")
        for item in awaited:
            note(one_line(f"{item.thread}: {item.describe()}", 1000))
    else:
        resume = resume_run_command(id, user)
        note(f"Recorded. The run goes on where its workflow is served, or at `{resume}`.")


@click.command()
@click.argument("thread")
@click.argument("id")
@click.argument("text")
@click.option("--error", is_flag=True, help="TEXT says what went wrong, and is no result.")
@store_option
@user_option
def complete(
    thread: str, id: str, text: str, error: bool, store: str | None, user: str | None
) -> None:
    """Give a deferred tool call its result. With - as TEXT, it is read from standard input."""
    text = sys.stdin.read() if text == "-" else text
    given = {"error" if error else "result": text}
    with input_errors_as_failures():
        is_new = with_client(store, lambda db: db.thread(thread, user).complete(id, **given))
    note("Recorded." if is_new else "That call has its result already, which stands.")


def _load(reference: str, store: str | None) -> Workflow[Any]:
    if root := project_root():
        load_environment(root)
    workflow: Workflow[Any] = import_named(reference, Workflow)
    if store is not None:
        use_store(workflow, locate(store))
    return workflow


def _report(result: WorkflowRun[Any], as_json: bool) -> None:
    """Print how a run stands, and exit with WAITING if it waits."""
    output = to_jsonable_python(result.output) if result.status == "completed" else None
    row = {"id": result.id, "status": result.status, "output": output, "pending": result.pending}
    lines = [f"The run {result.id} is {result.status}."]
    for item in result.pending:
        until = f", until {local_time(item.expires)}" if item.expires else ""
        lines.append(one_line(f"{item.kind} {item.tool}: {item.thread} {item.id}{until}", 1000))
    text = output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
    print_result(row, text if result.status == "completed" else "\n  ".join(lines), as_json)
    if result.status != "completed":
        sys.exit(WAITING if result.status == "waiting" else 1)
