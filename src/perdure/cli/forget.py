"""The commands that remove data: `delete`, `forget` and `expire`, and `vacuum` after them."""

import dataclasses
import sys
from collections.abc import Callable
from operator import methodcaller
from pathlib import Path
from typing import Any, NamedTuple, cast

import click

from perdure.cli.options import json_option, store_option, user_option, with_client, with_store
from perdure.cli.output import local_time, note, one_line, print_result
from perdure.cli.service_options import DAYS, retention_for
from perdure.cli.status import status
from perdure.client.erasure.receipt import Forgotten
from perdure.core.log import LogInfo
from perdure.core.text import counted
from perdure.errors import Conflict, StoreError
from perdure.operations import retention
from perdure.project.project import Project
from perdure.store.location import locate, project_root
from perdure.system.clock import as_datetime


class Verb(NamedTuple):
    """The words for one way of removing data."""

    do: str
    doing: str
    done: str


DELETE = Verb("delete", "deleting", "deleted")
ERASE = Verb("erase", "erasing", "erased")

yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask.")
dry_run_option = click.option(
    "--dry-run", is_flag=True, help="List what would go, and remove nothing."
)


@click.command()
@click.option("--thread", metavar="ID", help="This thread, with its child agents' threads.")
@click.option("--path", metavar="PATH", help="This file, or stories/NAME, in all its versions.")
@user_option
@dry_run_option
@yes_option
@store_option
@json_option
def delete(thread: str | None, path: str | None, user: str | None, **options: Any) -> None:
    """Delete a thread, a file or a story. This cannot be undone.

    Forks, results, stories and memories that were made from it stay. `perdure forget` follows its
    content into those.
    """
    if (thread is None) == (path is None):
        raise click.UsageError("Give either --thread or --path.")
    method, what = (
        ("delete_thread", {"id": thread}) if path is None else ("delete_file", {"path": path})
    )
    _remove(DELETE, method, what | {"user": user}, **options)


@click.command()
@click.option(
    "--user", required=True, metavar="USER", help="Whose data. The default user is local."
)
@click.option("--thread", metavar="ID", help="Only this thread, and what was made from it.")
@click.option("--keep-memories", is_flag=True, help="Keep what was learned, with no source.")
@click.option("--memory", metavar="ID", help="Only this memory, its source, and what repeats it.")
@click.option("--path", metavar="PATH", help="Only this file or story, and what was made from it.")
@click.option("--keep-files", is_flag=True, help="Keep the thread's files, results and stories.")
@dry_run_option
@yes_option
@store_option
@json_option
def forget(dry_run: bool, yes: bool, store: str | None, as_json: bool, **what: Any) -> None:
    """Erase a user, thread, memory or file, and what derives from it. This cannot be undone."""
    _remove(ERASE, "forget", what, dry_run=dry_run, yes=yes, store=store, as_json=as_json)


@click.command()
@click.option("--days", type=DAYS, metavar="N", help="Default: days under [retention].")
@click.option(
    "--keep-memories/--erase-memories", default=None, help="Memories learned in those threads."
)
@click.option("--keep-files/--erase-files", default=None, help="Their files, results and stories.")
@click.option("--dry-run", is_flag=True, help="List the threads, and delete nothing.")
@yes_option
@store_option
@json_option
def expire(
    days: float | None,
    dry_run: bool,
    yes: bool,
    store: str | None,
    as_json: bool,
    **keep: bool | None,
) -> None:
    """Delete every user's threads that have been idle for too long. This cannot be undone.

    Forks stay. So do memories, files and stories, unless an option or the project's [retention]
    says otherwise.
    """
    if (found := retention_for(Project() if project_root() else None, days)) is None:
        raise click.UsageError("Give --days, or set days under [retention] in perdure.toml.")
    given: dict[str, Any] = {name: value for name, value in keep.items() if value is not None}
    wanted = dataclasses.replace(found, **given)

    def show(log: LogInfo) -> None:
        at = as_datetime(log.updated_ms)
        row = {"user": log.owner, "thread": log.name, "updated": at, "dry_run": dry_run}
        line = f"{local_time(at)}  {one_line(log.owner, 256)}  {one_line(log.name, 256)}"
        print_result(row, line, as_json)

    def sweep(dry_run: bool, on_thread: Callable[[LogInfo], None]) -> tuple[int, str]:
        return with_store(store, lambda s: retention.expire(s, wanted, on_thread, dry_run=dry_run))

    def summary(verb: str, count: int) -> str:
        memories, files = (
            "kept" if k else "erased" for k in (wanted.keep_memories, wanted.keep_files)
        )
        return (
            f"{verb} {counted(count, 'thread')} idle for over {wanted.days:g} day(s). "
            f"Their memories are {memories}, and their files and stories are {files}."
        )

    if not (yes or dry_run):
        count, _ = sweep(True, lambda _: None)
        if not count:
            note("No thread has been idle for that long.")
            return
        _confirm(summary("Would delete", count), DELETE)
    count, unfinished = sweep(dry_run, show)
    note(summary("Would delete" if dry_run else "Deleted", count))
    if unfinished or (count and not dry_run):
        _say_what_is_left(store, unfinished)


@click.command()
@store_option
def vacuum(store: str | None) -> None:
    """Give back the disk space that removed data took up. On SQLite, writers wait meanwhile."""
    location = locate(store)
    before = _file_size(location)
    with status("vacuuming"):
        with_client(store, lambda source: source.vacuum())
    if before:
        note(f"The store's file went from {before:,} to {_file_size(location):,} bytes.")
    else:
        note("The store is vacuumed.")


def _file_size(location: Path | str) -> int:
    """Return the size of a SQLite store's file and its WAL, or 0 if there is no such file."""
    if isinstance(location, str):
        return 0
    files = (location, location.with_name(f"{location.name}-wal"))
    return sum(file.stat().st_size for file in files if file.exists())


def _remove(
    verb: Verb,
    method: str,
    what: dict[str, Any],
    *,
    dry_run: bool,
    yes: bool,
    store: str | None,
    as_json: bool,
) -> None:
    """Call the store's `method` with the arguments `what`, and print its receipt."""

    def run(**options: Any) -> Forgotten:
        with status("looking" if options.get("dry_run") else verb.doing):
            return cast(Forgotten, with_client(store, methodcaller(method, **what, **options)))

    receipt = run(dry_run=dry_run) if yes or dry_run else _ask_and_run(verb, run)
    print_result(receipt, _describe(receipt, verb), as_json)
    if receipt.unfinished or (receipt.events and not dry_run):
        _say_what_is_left(store, receipt.unfinished or "")


def _ask_and_run(verb: Verb, run: Callable[..., Forgotten]) -> Forgotten:
    """Show the preview and remove what it names. If that changes meanwhile, ask again."""
    preview = run(dry_run=True)
    while True:
        _confirm(_describe(preview, verb), verb)
        try:
            return run(confirm=preview.confirmation)
        except Conflict:
            confirmed, preview = preview, run(dry_run=True)
            if preview.confirmation == confirmed.confirmation:  # the conflict has another cause
                raise
            note(f"That list has changed since it was shown, so nothing was {verb.done}.")


def _confirm(what: str, verb: Verb) -> None:
    note(what)
    if not sys.stdin.isatty():
        raise click.UsageError(f"Nothing was {verb.done}. Add --yes to go ahead.")
    click.confirm(f"{verb.do.capitalize()} this for good?", abort=True, err=True)


def _say_what_is_left(store: str | None, unfinished: str) -> None:
    if unfinished:
        raise StoreError(
            "No query can reach it now, but some of its bytes are still in the store: "
            f"{unfinished.rstrip('.')}. Any process that has the store open keeps trying to remove "
            "them. If none has, run `perdure verify`, which tries again and says if they are gone."
        )
    if isinstance(locate(store), str):
        note(
            "No query can reach it now. PostgreSQL keeps its bytes in dead rows and in the WAL "
            "until those are reused, and in any archive or backup. "
            "See docs/operating/operations.md."
        )


def _describe(receipt: Forgotten, verb: Verb) -> str:
    user = one_line(receipt.user)
    if not receipt.events:
        return f"Nothing is stored of user {user}. Check the name."
    heading = f"Would {verb.do}" if receipt.dry_run else verb.done.capitalize()
    events, objects = counted(receipt.events, "event"), counted(receipt.objects, "stored object")
    totals = f"In all: {events} and {objects}."
    items = (f"  {item}" for item in receipt.items)
    return "\n".join([f"{heading}, of user {user}:", *items, totals])
