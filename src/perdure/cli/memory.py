"""`perdure memory`."""

import click

from perdure.agent.access import AsyncStore
from perdure.cli.options import json_option, opened, rows_of, store_option, user_option
from perdure.cli.output import local_time, note, print_json, print_table, printable
from perdure.cli.signals import run_command
from perdure.components.memory.book import MemoryKind, Remembered


@click.group()
def memory() -> None:
    """See and add to what is remembered about a user."""


@memory.command("list")
@store_option
@user_option
@json_option
def list_(store: str | None, user: str | None, as_json: bool) -> None:
    """List memories, oldest first."""
    found = run_command(rows_of(store, lambda source: AsyncStore(source).memories(user=user)))
    if as_json:
        for item in found:
            print_json(item)
    elif found:
        rows = [(m.id, m.kind, local_time(m.at)[:10], m.thread or "-", m.text) for m in found]
        print_table(("ID", "KIND", "SINCE", "THREAD", "TEXT"), rows)
    else:
        note("No memories yet.")


@memory.command()
@click.argument("text")
@click.option(
    "--kind",
    type=click.Choice(["rule", "fact"], case_sensitive=False),
    default="fact",
    show_default=True,
    help="A rule says how to behave; a fact is about the user.",
)
@store_option
@user_option
@json_option
def add(text: str, kind: MemoryKind, store: str | None, user: str | None, as_json: bool) -> None:
    """Add a memory."""

    async def save() -> Remembered:
        async with opened(store, create=True) as source:
            return await AsyncStore(source).add_memory(text, kind=kind, user=user)

    added = run_command(save())
    if as_json:
        print_json(added)
    else:
        print(printable(f"{added.id}  {added.kind}  {added.text}"))
