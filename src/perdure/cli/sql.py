"""`perdure sql`, `result` and `sync`: query a project's data, and describe its tables."""

import sys
from functools import partial
from pathlib import Path

import click

from perdure.cli.options import (
    input_errors_as_failures,
    json_option,
    store_option,
    unused_store_option,
    user_option,
    with_client,
    with_store,
)
from perdure.cli.output import (
    local_time,
    note,
    one_line,
    print_json,
    print_table,
    printable,
    report,
)
from perdure.cli.signals import run_command
from perdure.client.results import QueryResult
from perdure.client.store import AsyncStore
from perdure.components.sql import descriptions
from perdure.components.sql.catalogue import Catalogue
from perdure.components.sql.export import as_text, json_value
from perdure.components.sql.job import QueryJob
from perdure.core.text import counted
from perdure.errors import PerdureError
from perdure.project import sync as syncing
from perdure.project.project import Project
from perdure.store.contract import Store
from perdure.threads.inputs import checked_user

SHOWN_ROWS = 200


@click.command()
@click.argument("query", required=False)
@click.option("--tables", is_flag=True, help="List the tables instead.")
@store_option
@user_option
@json_option
def sql(
    query: str | None, tables: bool, store: str | None, user: str | None, as_json: bool
) -> None:
    """Run a query as the agent would. A file in data/ is a table named after its stem.

    A QUERY of - is read from standard input.
    """
    if tables == (query is not None):
        raise click.UsageError("Give either a QUERY or --tables.")
    component, owner = Project().sql, checked_user(user)
    text = sys.stdin.buffer.read().decode("utf-8-sig", "replace") if query == "-" else query

    async def answer(logs: Store) -> None:
        if text is None:
            await component.survey(partial(_print_tables, as_json), logs, owner)
            return
        with input_errors_as_failures():
            id = (await component.query(logs, owner, text)).id
        _print_rows(await AsyncStore(logs).result(id, user=user), as_json)

    with_store(store, answer, create=True)


@click.command()
@click.argument("id")
@click.option(
    "--export",
    "file",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write all its rows to a .csv or .xlsx file.",
)
@store_option
@user_option
@json_option
def result(id: str, file: Path | None, store: str | None, user: str | None, as_json: bool) -> None:
    """Show the query and the rows behind a citation such as [r3]."""
    if file and file.suffix.lower() not in (".csv", ".xlsx"):
        raise click.UsageError("--export takes a name that ends in .csv or .xlsx.")
    found = with_client(store, lambda source: source.result(id, user=user))
    if file:
        try:
            file.write_bytes(found.to_csv() if file.suffix.lower() == ".csv" else found.to_xlsx())
        except OSError as error:
            raise PerdureError(f"Cannot write {file} ({error.strerror}). Check the path.") from None
        _print_notes(found)
    elif as_json:
        fields = ("id", "sql", "columns", "types", "at", "cut", "notes")
        print_json(
            {name: getattr(found, name) for name in fields} | {"rows": json_value(found.rows)}
        )
    else:
        print(printable(f"-- {found.id}, run at {local_time(found.at)}\n{found.sql}\n"))
        _print_rows(found, as_json=False)


@click.command()
@unused_store_option
@json_option
def sync(as_json: bool) -> None:
    """Describe each table in context/tables/. Your own notes there are left alone."""
    project = Project()
    done = run_command(project.sql.survey(partial(syncing.sync, project.root)))
    for item in done:
        if as_json:
            print_json(item._asdict())
        elif not item.error:
            print(printable(f"{item.path} ({item.status})"))
        if item.error:
            report(PerdureError(item.error))
    if not done:
        note("There are no tables. Put data files in data/.")
    raise click.exceptions.Exit(int(any(item.error for item in done)))


def _print_tables(as_json: bool, job: QueryJob, catalogue: Catalogue) -> None:
    tables, faults = catalogue.tables()
    rows = descriptions.listing(job, tables)
    if as_json:
        for name, label in rows:
            print_json({"table": name, "from": label})
    else:
        print_table(("TABLE", "FROM"), rows)
    for fault in faults:
        note(fault)


def _print_rows(found: QueryResult, as_json: bool) -> None:
    if as_json:
        for row in found.rows:
            print_json(dict(zip(found.columns, json_value(row), strict=True)))
    else:
        shown = found.rows[:SHOWN_ROWS]
        print_table(
            found.columns,
            ([one_line("NULL" if v is None else as_text(v)) for v in row] for row in shown),
        )
        if len(shown) < len(found.rows):
            note(
                f"Only the first {SHOWN_ROWS} rows are shown. "
                f"`perdure result {found.id} --export FILE` has all."
            )
    _print_notes(found)


def _print_notes(found: QueryResult) -> None:
    for text in found.notes:
        note(f"Note: {text}")
    if found.cut:
        note("Warning: the query has more rows than are kept. Raise max_rows under [sql].")
    note(f"{found.id}: {counted(len(found.rows), 'row')}")
