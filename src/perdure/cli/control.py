"""Commands that approve, deny, answer, cancel, rate or fork. They run no turn."""

from collections.abc import Awaitable, Callable
from typing import Any

import click

from perdure.cli.options import (
    hooks_option,
    input_errors_as_failures,
    json_option,
    read_rows,
    store_option,
    user_option,
    with_thread,
)
from perdure.cli.output import note, one_line, print_list, print_result
from perdure.cli.waiting import how_to_continue, other_waits
from perdure.client.store import AsyncStore
from perdure.client.thread import StoredThread
from perdure.core import exact_json
from perdure.core.text import parse_json
from perdure.errors import NotFound
from perdure.models.model import Model
from perdure.runtime.folds import read_thread
from perdure.threads.inputs import checked_user

MAX_OTHER_WAITS = 10  # that `pending` names


def _decision(command: Callable[..., None]) -> click.Command:
    """Make a command with the options that `approve`, `answer` and `deny` share."""
    by = click.option("--by", metavar="NAME", help="Who decides. Default: the thread's user.")
    kept = click.option(
        "--decision",
        type=parse_json,
        metavar="JSON",
        help="Stored with the decision, and not shown to the model.",
    )
    return click.command()(by(kept(store_option(user_option(command)))))


@_decision
@click.argument("thread")
@click.argument("ask", metavar="[ID]", required=False)
@click.option("--arguments", type=parse_json, metavar="JSON", help="Run it with these instead.")
def approve(ask: str | None, arguments: Any, by: str | None, decision: Any, **where: Any) -> None:
    """Let a waiting call run."""
    _decide(lambda t: t.approve(ask, arguments=arguments, by=by, decision=decision), **where)


@_decision
@click.argument("thread")
@click.argument("text")
@click.option("--id", "ask", metavar="ID", help="Which request, if several are pending.")
@hooks_option
def answer(text: str, ask: str | None, by: str | None, decision: Any, **where: Any) -> None:
    """Answer a waiting turn's question, or say what must change in an answer under review."""
    _decide(lambda thread: thread.answer(ask, text, by=by, decision=decision), **where)


@_decision
@click.argument("thread")
@click.argument("ask", metavar="[ID]", required=False)
@click.option("--reason", default="", metavar="TEXT")
@hooks_option
def deny(ask: str | None, reason: str, by: str | None, decision: Any, **where: Any) -> None:
    """Refuse what a turn is waiting on."""
    _decide(lambda thread: thread.deny(ask, reason, by=by, decision=decision), **where)


@click.command()
@click.option("--all", "everyone", is_flag=True, help="List them for every user.")
@store_option
@user_option
@json_option
def pending(everyone: bool, store: str | None, user: str | None, as_json: bool) -> None:
    """List what waits for a person, across threads."""
    found = read_rows(store, lambda s: AsyncStore(s).pending(user=user, everyone=everyone))
    rows = [
        (
            p.user,
            p.thread,
            p.id,
            f"{p.kind} (operator)" if p.operator else p.kind,
            one_line(f"{p.tool} {exact_json.dumps(p.arguments, ensure_ascii=False)}", 10_000),
        )
        for p in found
    ]
    header = ("USER", "THREAD", "ID", "KIND", "CALL")
    print_list(found, header, rows, as_json, "Nothing is waiting for a person.")
    if not as_json:
        others = read_rows(
            store, lambda s: other_waits(s, None if everyone else checked_user(user))
        )
        for item in others[:MAX_OTHER_WAITS]:
            whose = f" of user {item.user}" if everyone else ""
            note(one_line(f"{item.thread}{whose}: {item.describe()}", 1000))
        if len(others) > MAX_OTHER_WAITS:
            note(f"{len(others) - MAX_OTHER_WAITS:,} more wait for a signal, a result or a time.")


@click.command()
@click.argument("thread")
@click.option("--message-id", metavar="ID", help="Default: the oldest unfinished turn.")
@store_option
@user_option
def cancel(message_id: str | None, **where: Any) -> None:
    """Stop a turn, with its tools and children, in whichever process it runs."""
    stopped = with_thread(lambda thread: thread.cancel(message_id), **where)
    note("Cancelled." if stopped else "There was no such turn under way.")


@click.command()
@click.argument("thread")
@click.argument("rating", type=click.Choice(["up", "down", "none"], case_sensitive=False))
@click.argument("comment", default="")
@click.option("--message-id", metavar="ID", help="Default: the last turn.")
@hooks_option
@store_option
@user_option
def feedback(rating: Any, comment: str, message_id: str | None, **where: Any) -> None:
    """Rate an answer, for `perdure recommend` to read. none takes a rating back."""

    async def rate(thread: StoredThread) -> str:
        id = await _last_message_id(thread) if message_id is None else message_id
        await thread.feedback(id, None if rating == "none" else rating, comment)
        return id

    note(f"Recorded, on the answer to message {with_thread(rate, **where)}.")


@click.command()
@click.argument("thread")
@click.argument("new", metavar="[NEW_THREAD]", required=False)
@click.option("--at", metavar="MESSAGE_ID", help="Copy up to the end of this message's turn.")
@click.option("--seq", type=click.IntRange(1), metavar="N", help="Or up to this position.")
@click.option("--model", metavar="PROVIDER:NAME", help="The model for the fork's turns.")
@store_option
@user_option
@json_option
def fork(
    new: str | None, at: str | None, seq: int | None, model: str | None, as_json: bool, **where: Any
) -> None:
    """Copy a thread, or its start, into a new one, and print that one's id."""
    if at is not None and seq is not None:
        raise click.UsageError("Give --at or --seq, not both.")
    picked = Model(model).label if model else ""
    name = with_thread(
        lambda thread: thread._fork(at if seq is None else seq, new, picked), **where
    )
    print_result({"thread": name}, name, as_json)


async def _last_message_id(thread: StoredThread) -> str:
    """Return the id of the message that began the last turn, not a steering or queued one."""
    async with thread._open_log() as (store, log):
        turn = (await read_thread(store, log.id)).last_turn
    for message in await thread.history():
        if message.seq == turn and message.message_id:
            return message.message_id
    raise NotFound(f"Thread {thread.id!r} has no turn to rate. `perdure run` makes one.")


def _decide(act: Callable[[StoredThread], Awaitable[None]], **where: Any) -> None:
    async def decide(thread: StoredThread) -> str:
        async with thread._open_log(or_run=True) as (store, log):
            advice = await how_to_continue(store, log, where["user"])
        await act(thread)
        return advice

    with input_errors_as_failures():
        note(f"Recorded. {with_thread(decide, **where)}")
