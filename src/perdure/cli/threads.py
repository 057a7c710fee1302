"""`perdure threads` and `perdure log`: list threads, and print one thread's events."""

from typing import TextIO

import click
import msgspec

from perdure.cli.options import json_option, read_rows, store_option, user_option, with_store
from perdure.cli.output import local_time, print_json, print_list, printable
from perdure.client.history import event_row, find_thread_or_run
from perdure.client.store import AsyncStore
from perdure.client.timeline import describe, type_name
from perdure.core.event import Record
from perdure.store.contract import Store
from perdure.system.clock import as_datetime
from perdure.threads.inputs import checked_id, checked_user


@click.command()
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the newest N.")
@store_option
@user_option
@json_option
def threads(limit: int | None, store: str | None, user: str | None, as_json: bool) -> None:
    """List a user's threads, the most recently active first."""
    listed = read_rows(store, lambda s: AsyncStore(s).threads(user=user, limit=limit))
    items = ({"thread": thread.id, **msgspec.to_builtins(thread)} for thread in listed)
    rows = [(t.id, t.status, t.agent, local_time(t.updated), t.parent or "") for t in listed]
    header = ("THREAD", "STATUS", "AGENT", "LAST ACTIVE", "PARENT")
    print_list(items, header, rows, as_json, "No threads yet.")


@click.command()
@click.argument("thread")
@click.option("--follow", "-f", is_flag=True, help="Keep printing new events, until Ctrl-C.")
@store_option
@user_option
@json_option
def log(thread: str, follow: bool, store: str | None, user: str | None, as_json: bool) -> None:
    """Show the timeline of a thread, or of a workflow's run."""

    async def show(opened: Store) -> None:
        thread_log = await find_thread_or_run(
            opened, checked_user(user), checked_id(thread, "thread")
        )
        read = opened.follow if follow else opened.scan
        async for record in read(thread_log.id):
            print_record(record, as_json)

    with_store(store, show)


def print_record(record: Record, as_json: bool, out: TextIO | None = None) -> None:
    """Print one record of a log, as JSON or as a line of the timeline."""
    if as_json:
        print_json(event_row(record), out)
    else:
        at = local_time(as_datetime(record.at_ms))
        line = f"{record.seq:>5}  {at}  {type_name(record):<20} {describe(record.event)}"
        print(printable(line.rstrip()), file=out, flush=True)
