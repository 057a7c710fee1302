"""`perdure verify`: checks a store's integrity."""

from functools import partial

import click
import msgspec

from perdure.audit import verify as checks
from perdure.cli.options import json_option, store_option, with_store
from perdure.cli.output import print_json, printable
from perdure.cli.status import progress
from perdure.core.text import counted


@click.command()
@store_option
@json_option
def verify(store: str | None, as_json: bool) -> None:
    """Check the store: positions, keys, objects, and every request against its hash."""
    with progress() as show:
        report = with_store(store, lambda source: checks.verify(source, partial(show, "logs")))
    if as_json:
        print_json({"ok": not report.faults, **msgspec.to_builtins(report)})
    else:
        for fault in report.faults:
            print(printable(fault))
        verdict = counted(len(report.faults), "fault") if report.faults else "No faults"
        print(
            f"{verdict} in {report.logs:,} logs and {report.events:,} events. "
            f"{report.requests:,} requests were rebuilt and match their hashes."
        )
    if report.faults:
        raise click.exceptions.Exit(1)
