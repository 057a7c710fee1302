"""`perdure memory`: lists, edits and reviews a user's memories."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TextIO

import click

from perdure.cli.options import (
    embedder_option,
    json_option,
    read_rows,
    searching_client,
    store_option,
    user_option,
    with_client,
    with_store,
)
from perdure.cli.output import local_time, note, print_json, print_list, print_result, printable
from perdure.client.memories import Remembered
from perdure.client.store import AsyncStore
from perdure.components.memory.events import MemoryKind
from perdure.core.text import parse_json
from perdure.errors import InputError
from perdure.store.contract import Store

_KINDS = click.Choice(["rule", "fact"], case_sensitive=False)
_KIND_HELP = "A rule says how to behave; a fact is about the user."
_metadata_option = click.option(
    "--metadata", type=parse_json, metavar="JSON", help="An object with values of your own."
)
_filter_option = click.option(
    "--metadata", type=parse_json, metavar="JSON", help="Only those with each of these values."
)


@click.group()
def memory() -> None:
    """See, change and switch off what is remembered about a user."""


def _command(name: str) -> Callable[[Callable[..., None]], click.Command]:
    """Return a decorator that makes a subcommand with the options --store, --user and --json."""
    return lambda run: memory.command(name)(store_option(user_option(json_option(run))))


@_command("list")
@click.option("--pending", "which", flag_value="pending", help="Those that wait for review.")
@click.option("--all", "which", flag_value="all", help="Include those no longer in use.")
@_filter_option
def list_(
    which: str | None, metadata: Any, store: str | None, user: str | None, as_json: bool
) -> None:
    """List memories, oldest first."""

    async def read(opened: Store) -> list[Remembered]:
        client = AsyncStore(opened)
        if not await client.memory_is_on(user=user):
            note("Memory is off for this user. `perdure memory on` switches it on.")
        if not which and (pending := await client.memories(user=user, which="pending")):
            note(f"{len(pending)} wait for review: see --pending.")
        return await client.memories(user=user, which=which or "active", metadata=metadata)

    _print(
        read_rows(store, read), as_json, "No memory matches." if metadata else "No memories yet."
    )


def _print(found: Sequence[Remembered], as_json: bool, if_empty: str) -> None:
    rows = [(m.id, m.kind, m.status, local_time(m.at)[:10], m.thread or "-", m.text) for m in found]
    header = ("ID", "KIND", "STATUS", "SINCE", "THREAD", "TEXT")
    print_list(found, header, rows, as_json, if_empty)


@_command("search")
@click.argument("query")
@click.option("--limit", type=click.IntRange(1), default=10, show_default=True)
@click.option("--kind", type=_KINDS, help=_KIND_HELP)
@click.option("--as-of", metavar="WHEN", help='What was true then, as in "last March".')
@_filter_option
@embedder_option
def search(store: str | None, embedder: str | None, as_json: bool, **options: Any) -> None:
    """Find the memories that best match a text."""
    found = read_rows(
        store, lambda opened: searching_client(opened, embedder).search_memories(**options)
    )
    _print(found, as_json, "No memory matches.")


@_command("prompt")
@click.argument("query", default="")
@click.option("--budget-tokens", type=click.IntRange(1), default=1000, show_default=True)
@_filter_option
@embedder_option
def prompt(store: str | None, embedder: str | None, as_json: bool, **options: Any) -> None:
    """Print the memories as a block for a system prompt. Those that match QUERY go first."""
    text = with_store(store, lambda s: searching_client(s, embedder).memory_prompt(**options))
    print_result({"text": text}, text, as_json)


@_command("remember")
@click.argument("file", type=click.File("r", encoding="utf-8-sig"), required=False)
@click.option("--model", required=True, metavar="PROVIDER:NAME", help="The model that extracts.")
@click.option("--thread", metavar="ID", help="The thread to keep FILE in, or the only one to read.")
@click.option("--timezone", metavar="ZONE", help="The user's. Default: this machine's.")
@_metadata_option
def remember(
    file: TextIO | None,
    thread: str | None,
    metadata: Any,
    store: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Extract memories from FILE, or with none from all imported history. It can be run again.

    FILE, or - for standard input, has Chat Completions messages as a JSON list or as JSON Lines.
    """
    if metadata and not file:
        raise click.UsageError("--metadata goes with a FILE.")
    options["progress"] = lambda done, total: note(f"Read {done:,} of {total:,} messages.")
    messages = _read_messages(file) if file else None

    async def run(opened: Store) -> list[Remembered]:
        client = AsyncStore(opened)
        if messages is None:
            return await client.remember_imported(threads=thread and [thread], **options)
        return await client.remember(messages, thread=thread, metadata=metadata, **options)

    if_empty = "No memory changed. `perdure memory refused` lists any proposals that were refused."
    _print(with_store(store, run, create=True), as_json, if_empty)


@_command("refused")
def refused(store: str | None, user: str | None, as_json: bool) -> None:
    """List the cause of each proposal that was refused, oldest first."""
    found = read_rows(store, lambda opened: AsyncStore(opened).refused_memories(user=user))
    rows = [(local_time(each.at), each.thread or "-", each.cause) for each in found]
    print_list(found, ("AT", "THREAD", "CAUSE"), rows, as_json, "No proposal was refused.")


def _read_messages(file: TextIO) -> list[Any]:
    try:
        text = file.read()
        if text.lstrip().startswith("["):
            return list(parse_json(text))
        return [parse_json(line) for line in text.split("\n") if line.strip()]
    except ValueError as error:
        raise InputError(f"The file is not JSON or JSON Lines in UTF-8: {error}") from None


@_command("add")
@click.argument("text")
@click.option("--kind", type=_KINDS, default="fact", show_default=True, help=_KIND_HELP)
@click.option("--until", metavar="WHEN", help='The last day on which it holds, as in "Friday".')
@_metadata_option
def add(store: str | None, as_json: bool, **given: Any) -> None:
    """Add a memory."""
    _change(lambda client: client.add_memory(**given), create=True, store=store, as_json=as_json)


@_command("edit")
@click.argument("id")
@click.argument("text", required=False)
@click.option("--kind", type=_KINDS, help=_KIND_HELP)
@_metadata_option
def edit(
    id: str,
    text: str | None,
    kind: MemoryKind | None,
    metadata: Any,
    user: str | None,
    **options: Any,
) -> None:
    """Change a memory's text, its kind or all of its metadata."""
    if text is None and kind is None and metadata is None:
        raise click.UsageError("Give the new TEXT, --kind or --metadata.")
    _change(
        lambda client: client.edit_memory(id, text, kind=kind, metadata=metadata, user=user),
        **options,
    )


@_command("delete")
@click.argument("id")
def delete(id: str, user: str | None, **options: Any) -> None:
    """Stop using a memory. It stays as history; `perdure forget` erases it."""
    _change(lambda client: client.delete_memory(id, user=user), **options)


@_command("undo")
@click.argument("id", required=False)
def undo(id: str | None, user: str | None, **options: Any) -> None:
    """Take back a memory's latest change, or the latest change to any."""
    _change(lambda client: client.undo_memory(id, user=user), **options)


@_command("accept")
@click.argument("id")
def accept(id: str, user: str | None, **options: Any) -> None:
    """Accept a proposal that waits for review."""
    _change(lambda client: client.review_memory(id, accept=True, user=user), **options)


@_command("reject")
@click.argument("id")
def reject(id: str, user: str | None, **options: Any) -> None:
    """Reject a proposal that waits for review."""
    _change(lambda client: client.review_memory(id, accept=False, user=user), **options)


@_command("why")
@click.argument("id")
def why(id: str, store: str | None, user: str | None, as_json: bool) -> None:
    """Show a memory's source, its history and where it was used."""
    found = with_client(store, lambda client: client.why(id, user=user))
    if as_json:
        print_json(found)
        return
    lines = [_line(found.memory), ""]
    for step in found.history:
        lines.append(f"{local_time(step.at)}  {step.id}  {step.action}: {step.text}")
        if step.quote:
            lines.append(f'    "{step.quote}" (thread {step.thread}, message {step.message_id})')
        if step.reason:
            lines.append(f"    Reason: {step.reason}")
    threads = ", ".join(dict.fromkeys(use.thread for use in found.used))
    print(printable("\n".join([*lines, "", f"Used in: {threads or 'no thread yet'}"])))


@_command("on")
def on(**options: Any) -> None:
    """Switch a user's memory on. Nothing is extracted from what was said while it was off."""
    _switch(True, **options)


@_command("off")
def off(**options: Any) -> None:
    """Stop extraction and delivery for a user. Their memories are kept."""
    _switch(False, **options)


def _switch(on: bool, store: str | None, user: str | None, as_json: bool) -> None:
    with_client(store, lambda client: client.switch_memory(on, user=user), create=True)
    print_result({"on": on}, f"Memory is {'on' if on else 'off'}.", as_json)


def _change(
    change: Callable[[AsyncStore], Awaitable[Remembered]],
    store: str | None,
    as_json: bool,
    create: bool = False,
) -> None:
    """Apply `change` and print the memory. With `create`, a missing store is made first."""
    item = with_client(store, change, create=create)
    print_result(item, _line(item), as_json)


def _line(item: Remembered) -> str:
    return f"{item.id}  {item.kind}  {item.status}  {item.text}"
