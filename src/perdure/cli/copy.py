"""`perdure copy`: copies a whole store to another one, and verifies the copy."""

from typing import cast

import click

from perdure.cli import status
from perdure.cli.options import json_option, opened_store, store_option
from perdure.cli.output import note, print_json, printable
from perdure.cli.signals import run_command
from perdure.core.text import counted
from perdure.errors import StoreError
from perdure.store.location import locate
from perdure.store.sql import store_copy
from perdure.store.sql.store import SqlStore


@click.command()
@click.argument("stores", metavar="[SOURCE] TARGET", nargs=-1)
@click.option("--check", is_flag=True, help="Only compare the two, and copy nothing.")
@click.option("--allow-lost", is_flag=True, help="Finish even if the source has lost objects.")
@store_option
@json_option
def copy(
    stores: tuple[str, ...], check: bool, allow_lost: bool, store: str | None, as_json: bool
) -> None:
    """Copy a whole store to a new one, and verify it. Run it again to resume or to catch up.

    Each is a SQLite file or a postgresql:// URL. With no SOURCE, it is --store or its default.
    """
    if not 1 <= len(stores) <= (2 if store is None else 1):
        raise click.UsageError("Name the TARGET, and the source either before it or with --store.")
    origin, destination = locate(stores[0] if stores[1:] else store), locate(stores[-1])

    async def run(progress: store_copy.OnProgress) -> store_copy.CopyReport:
        async with (
            opened_store(origin) as source,
            opened_store(destination, create=not check) as target,
        ):
            # this raises if the source is itself an unfinished copy
            await source.list_logs(limit=1)
            sides = cast(SqlStore, source), cast(SqlStore, target)
            return await store_copy.StoreCopier(*sides, progress, check=check).run(
                allow_lost=allow_lost
            )

    with status.progress() as progress:
        report = run_command(run(progress))
    if as_json:
        print_json(report)
    elif not report.source_in_use:
        for fault in report.faults:
            print(printable(fault))
    if not report.ok:
        raise StoreError(_why_not(report, check))
    if not as_json:
        print(
            f"Both stores hold the same {report.logs:,} logs, {report.events:,} events and "
            f"{report.objects:,} objects."
        )
        if not check:
            note("The target is ready. Use only one of the two, or pending work runs twice.")


def _why_not(report: store_copy.CopyReport, check: bool) -> str:
    if report.source_in_use:
        done = "cannot be compared" if check else "is not finished, and nothing can use it yet"
        return (
            f"The source is in use, so the target {done}. Stop the source's servers and workers, "
            "and run this again."
        )
    if report.unscrubbed:
        cause = report.unscrubbed.rstrip(".")
        return f"Erased bytes are still in the target: {cause}. Run this again after that."
    if report.differences:
        fix = "Copy again to catch up." if check else "Run this again, or check the target's disk."
        return f"The stores have {counted(report.differences, 'difference')}. {fix}"
    if report.lost:
        return (
            f"The source has lost {counted(report.lost, 'object')}. Restore them from a backup, "
            "or add --allow-lost, and run this again."
        )
    return "The copy has not finished. Run it again, without --check."
