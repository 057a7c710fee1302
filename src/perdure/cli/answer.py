"""`perdure answer` and `perdure deny`, for a turn that waits for a person."""

from typing import Any, Literal

import click

from perdure.agent.answers import respond
from perdure.agent.inputs import checked_id, checked_user
from perdure.cli.options import opened, store_option, user_option
from perdure.cli.output import command_line, note
from perdure.cli.signals import run_command
from perdure.core.text import parse_json

decision_option = click.option(
    "--decision", type=parse_json, metavar="JSON", help="Stored, and never shown to the model."
)


@click.command()
@click.argument("thread")
@click.argument("text")
@click.option("--id", "ask", metavar="ID", help="Which, if several things are pending.")
@decision_option
@store_option
@user_option
def answer(text: str, **options: Any) -> None:
    """Give a waiting turn your feedback."""
    _record("answer", text, **options)


@click.command()
@click.argument("thread")
@click.argument("ask", metavar="[ID]", required=False)
@click.option("--reason", default="", metavar="TEXT")
@decision_option
@store_option
@user_option
def deny(reason: str, **options: Any) -> None:
    """Refuse what a turn is waiting on."""
    _record("deny", reason, **options)


def _record(
    verdict: Literal["answer", "deny"],
    text: str,
    thread: str,
    ask: str | None,
    decision: Any,
    store: str | None,
    user: str | None,
) -> None:
    async def record() -> None:
        async with opened(store) as source:
            name = checked_id(thread, "thread")
            await respond(source, checked_user(user), name, ask, verdict, text, decision)

    run_command(record())
    note(f"Recorded. `{command_line('resume', thread, user)}` goes on with the turn.")
