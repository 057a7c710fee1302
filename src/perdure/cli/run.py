"""`perdure run` and `perdure resume`: answer one message, or finish interrupted turns."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import click
from msgspec.structs import asdict

from perdure.agent.agent import Agent
from perdure.agent.hosting import finish_before_exit, open_engine, spec_of
from perdure.agent.reply import Reply
from perdure.cli.options import agent_options, json_option, opened_store, user_option, with_store
from perdure.cli.output import command_line, note, print_json, printable, report
from perdure.cli.signals import run_command
from perdure.cli.turn_output import show, show_citations, show_pending
from perdure.cli.waiting import WAITING, resume_run_command, resume_turn_command
from perdure.client.history import find_thread_or_run
from perdure.core import exact_json
from perdure.core.log import WORKFLOW
from perdure.errors import NotFound, PerdureError, TurnFailed
from perdure.store.contract import Store
from perdure.store.location import Location
from perdure.system.clock import now_ms
from perdure.threads.inputs import checked_id, checked_text, checked_user, new_thread_id


@click.command()
@click.argument("message")
@click.option("--thread", metavar="ID", help="Continue this thread, or start it.")
@click.option("--message-id", metavar="ID", help="Sending it again continues or returns its turn.")
@click.option("--attach", metavar="FILE", multiple=True, help="An image, a PDF or a text file.")
@click.option("--pin", is_flag=True, help="Keep the message in view through every compaction.")
@click.option("--steer", is_flag=True, help="Join a turn that is under way, at its next step.")
@agent_options
@user_option
@json_option
def run(
    agent: Agent[Any],
    out: TextIO,
    message: str,
    thread: str | None,
    message_id: str | None,
    attach: tuple[str, ...],
    pin: bool,
    steer: bool,
    user: str | None,
    as_json: bool,
) -> None:
    """Answer one message. A MESSAGE of - is read from standard input."""
    text = _standard_input() if message == "-" else message
    text = text if attach else checked_text(text)
    name = new_thread_id() if thread is None else thread
    live = out.isatty() and not as_json

    async def answer() -> None:
        if thread is None:
            note(f"thread: {name}")
        async with finish_before_exit(agent, user):
            with _resumable(name, user):
                events = agent.stream(
                    text,
                    thread=name,
                    user=user,
                    message_id=message_id,
                    attachments=attach,
                    pin=pin,
                    steer=steer,
                )
                reply = await show(events, out if live else None, ready=False)
            _print_reply(reply, None if live else out, as_json, user)

    run_command(answer())


async def _refuse_run(store: Store, id: str, user: str | None) -> None:
    """Raise an error with the right command, if `id` is that of a workflow's run."""
    with contextlib.suppress(NotFound):
        if (await find_thread_or_run(store, checked_user(user), id)).kind == WORKFLOW:
            raise PerdureError(
                f"{id!r} is a workflow's run, and not a thread. "
                f"`{resume_run_command(id, user)}` continues it."
            )


def _explain_runs(command: Callable[..., None]) -> Callable[..., None]:
    """Keep `resume` from asking for an agent when it was given a workflow's run."""

    @functools.wraps(command)
    def explained(**options: Any) -> None:
        try:
            command(**options)
        except click.UsageError:
            if id := options["thread"]:
                with contextlib.suppress(NotFound):  # there is no store
                    with_store(options["store"], lambda s: _refuse_run(s, id, options["user"]))
            raise

    return explained


@click.command()
@click.argument("thread", required=False)
@_explain_runs
@agent_options
@user_option
@json_option
def resume(
    agent: Agent[Any], out: TextIO, thread: str | None, user: str | None, as_json: bool
) -> None:
    """Finish a thread's turn, or retry it if it failed.

    With no THREAD, finish all of this agent's pending work, for every user or for --user.
    """

    async def finish(name: str, owner: str | None) -> None:
        async with finish_before_exit(agent, owner):
            with _resumable(name, owner):
                reply = await agent.resume(name, user=owner)
            _print_reply(reply, out, as_json, owner)

    async def finish_named(name: str) -> None:
        async with open_engine(agent) as engine:
            await _refuse_run(engine.store, checked_id(name, "thread"), user)
            await finish(name, user)

    async def finish_all() -> int:
        async with open_engine(agent) as engine:
            owed = await engine.store.owed(agent.name, now_ms(), owner=user)
            status = 0
            for log in owed:
                note(f"thread: {log.name}" + (" (running elsewhere)" if log.leased else ""))
                try:
                    if log.status in ("running", "waiting") and not log.leased:
                        await finish(log.name, log.owner)
                    elif not log.leased:
                        await engine.run_follow_ups(log)
                except PerdureError as error:
                    report(error)
                    status = 1
                except click.exceptions.Exit as waiting:
                    status = status or waiting.exit_code
        if not owed:
            note("No work is pending.")
        return status

    store = spec_of(agent).store
    if not run_command(_exists(store)):
        if thread is not None:
            # a URL may hold a password
            where = f" at {store}" if isinstance(store, Path) else " there"
            raise NotFound(f"There is no thread {thread!r}, nor any store{where}. Check --store.")
        note("No work is pending.")
    elif thread is not None:
        run_command(finish_named(thread))
    else:
        raise click.exceptions.Exit(run_command(finish_all()))


async def _exists(store: Store | Location) -> bool:
    if isinstance(store, Store):
        return True
    with contextlib.suppress(NotFound):
        async with opened_store(store):
            return True
    return False


def _standard_input() -> str:
    with open(0, encoding="utf-8-sig", errors="replace", closefd=False) as file:
        return file.read()


@contextlib.contextmanager
def _resumable(thread: str, user: str | None) -> Iterator[None]:
    """If the turn in the block fails or is stopped, tell the user how to resume it."""
    command = command_line("resume", thread, user)
    try:
        yield
    except TurnFailed as failure:
        if failure.cause != "turn_closed":
            failure.add_note(f"Nothing is lost: `{command}`, with the same options, tries again.")
        raise
    except asyncio.CancelledError:
        note(f"Stopped. `{command}`, with the same options, finishes the turn.")
        raise


def _print_reply(reply: Reply[Any], out: TextIO | None, as_json: bool, user: str | None) -> None:
    output = reply._json or reply._output
    if as_json:
        row = {"thread": reply.thread, "message_id": reply.message_id, "status": reply.status}
        value = exact_json.loads(output) if reply._json else output
        rest = {"pending": reply.pending, "citations": reply.citations, "agent": reply.agent}
        rest |= {"cited_pages": reply.cited_pages} if reply.cited_pages else {}
        print_json(row | {"output": value, **rest, "usage": asdict(reply.usage)}, out)
    elif out and output is not None:
        print(printable(output) if out.isatty() else output, file=out, flush=True)
    show_citations(reply)
    if reply.clipped:
        note("The message could not fit, so the model was shown its start and end.")
    if reply.truncated:
        note("The answer was cut off at the model's limit. Raise max_output for longer ones.")
    if reply.status == "waiting":
        show_pending(reply)
        decided = [pending for pending in reply.pending if pending.needs_person]
        if not decided:
            command = resume_turn_command(reply.thread, user)
            note(f"The turn goes on where the agent is served, or at `{command}`.")
            raise click.exceptions.Exit(WAITING)
        asks = decided[0].kind in ("question", "review")
        verbs = ("answer" if asks else "approve", "deny")
        yes, no = (command_line(verb, reply.thread, user) for verb in verbs)
        note(f"Respond with `{yes}{' TEXT' if asks else ''}` or `{no}`, then resume.")
        raise click.exceptions.Exit(WAITING)
    if reply.status == "cancelled":
        raise PerdureError("The turn was cancelled, so it has no answer. Send a new message.")
