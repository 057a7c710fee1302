"""`perdure forget`."""

import sys

import click

import perdure.agent.agent  # noqa: F401  (registers the events of every built-in component)
from perdure.agent.access import AsyncStore
from perdure.agent.forgetting import Forgotten
from perdure.cli.activity import spinner
from perdure.cli.options import json_option, opened, store_option
from perdure.cli.output import note, one_line, print_json
from perdure.cli.signals import run_command
from perdure.errors import StoreError


@click.command()
@click.option(
    "--user", required=True, metavar="USER", help="Whose data. The default user is local."
)
@click.option("--thread", metavar="ID", help="Only this thread, and what was learned in it.")
@click.option("--keep-memories", is_flag=True, help="Keep what was learned, with no source.")
@click.option("--memory", metavar="ID", help="Only this memory, and those that it replaced.")
@click.option("--path", metavar="PATH", help="Only this file or story, in all its versions.")
@click.option("--keep-files", is_flag=True, help="Keep the thread's files, results and stories.")
@click.option("--dry-run", is_flag=True, help="Show the receipt, and erase nothing.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@store_option
@json_option
def forget(
    user: str,
    thread: str | None,
    keep_memories: bool,
    memory: str | None,
    path: str | None,
    keep_files: bool,
    dry_run: bool,
    yes: bool,
    store: str | None,
    as_json: bool,
) -> None:
    """Erase a user, a thread or a memory, and all that derives from it. This cannot be undone."""

    async def erase(dry_run: bool) -> Forgotten:
        async with opened(store) as source:
            with spinner("erasing"):
                return await AsyncStore(source).forget(
                    user=user,
                    thread=thread,
                    memory=memory,
                    path=path,
                    keep_memories=keep_memories,
                    keep_files=keep_files,
                    dry_run=dry_run,
                )

    if not (yes or dry_run):
        note(_describe(run_command(erase(True))))
        if not sys.stdin.isatty():
            raise click.UsageError("Nothing was erased. Add --yes to go ahead.")
        click.confirm("Erase this for good?", abort=True, err=True)
    receipt = run_command(erase(dry_run))
    if as_json:
        print_json(receipt)
    else:
        print(_describe(receipt))
    if receipt.unfinished:
        raise StoreError(
            f"No query can reach it now, but its bytes are still in the store's files: "
            f"{receipt.unfinished.rstrip('.')}. They go when the store is next opened after that; "
            "`perdure verify` confirms it."
        )


def _describe(receipt: Forgotten) -> str:
    def listed(label: str, names: tuple[str, ...]) -> str:
        return f"  {label}: {len(names):,}" + f" ({one_line(', '.join(names))})" * bool(names)

    if not receipt.events:
        return f"Nothing is stored of user {one_line(receipt.user)}. Check the name."
    return "\n".join(
        [
            f"{'Would erase' if receipt.dry_run else 'Erased'}, of user {one_line(receipt.user)}:",
            listed("threads", receipt.threads),
            listed("memories", receipt.memories),
            listed("copies in other threads", receipt.changed_threads),
            f"  files: {receipt.files:,}",
            f"  stories: {receipt.stories:,}",
            f"  events: {receipt.events:,}",
            f"  objects: {receipt.objects:,}",
        ]
    )
