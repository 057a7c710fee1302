"""One query, in a database of its own that holds only the tables it names and is then sealed."""

import contextlib
from typing import NamedTuple

from perdure.components.results import ResultStored
from perdure.components.sql import duck, statement
from perdure.components.sql.catalogue import AS_TEXT, Catalogue, Table
from perdure.components.sql.duck import Database, literal, quoted
from perdure.components.sql.job import ERROR_CHARS, Job
from perdure.components.sql.origins import Earlier, Upload
from perdure.core.text import clean, clip
from perdure.errors import InputError

MAX_RESULT_BYTES = 100 * 2**20


class Ran(NamedTuple):
    event: ResultStored
    parquet: bytes


def run(job: Job, catalogue: Catalogue, sql: str) -> Ran:
    """Blocks. Raises InputError."""
    with job.database() as db:
        parsed = statement.parse(db, sql)
    tables: dict[tuple[str, ...], Table] = {}
    for written in parsed.tables:
        own = len(written) == 1 and written[0].lower() in parsed.own
        if len(written) > 2:
            raise InputError(f"Write {'.'.join(written)} as source.table, or as {written[-1]}.")
        with contextlib.suppress(*[InputError] * own):  # WITH may also hide a table that it reads
            tables[written] = catalogue.find(written)
    private = any(isinstance(table.origin, Upload | Earlier) for table in tables.values())
    with job.database(spill=not private) as db:
        notes: list[str] = []
        for written, table in tables.items():
            with contextlib.suppress(*[InputError] * (written[-1].lower() in parsed.own)):
                notes += [*_show(job, db, written, table), *catalogue.shadowed(table)]
        output, notes = db.file(b""), list(dict.fromkeys(notes))
        db.seal()
        try:
            with job.timed():
                return _select(job, db, sql, output, tuple(notes))
        except duck.library("duckdb").ProgrammingError as error:
            said = str(error).removeprefix("Invalid Input Error: ")
            raise InputError("\n".join([clip(clean(said), ERROR_CHARS), *notes])) from None


def _show(job: Job, db: Database, written: tuple[str, ...], table: Table) -> tuple[str, ...]:
    """Give the table the name that the query calls it by."""
    loaded = table.origin.load(job, db, table.part)
    way_out = f" The table {table.name}{AS_TEXT} has the column as it was written."
    refusals = [
        f"error({literal(doubt.message + way_out)})::{doubt.type} AS {quoted(doubt.column)}"
        for doubt in (() if table.as_text else loaded.doubts)
    ]
    columns = f"* REPLACE ({', '.join(refusals)})" if refusals else "*"
    if len(written) > 1:
        db.execute(f"CREATE SCHEMA IF NOT EXISTS {quoted(written[0])}")
    db.execute(
        f"CREATE OR REPLACE VIEW {quoted(*written)} AS SELECT {columns} FROM {loaded.relation}"
    )
    return loaded.notes


def _select(job: Job, db: Database, sql: str, output: str, notes: tuple[str, ...]) -> Ran:
    most, name = job.bounds.max_rows, db.new_name()
    db.connection.sql(sql).limit(most + 1).create(name)
    ((rows,),) = db.execute(f"SELECT count(*) FROM {name}")
    kept = ", ".join(_storable(db, name, *column) for column in db.columns(name))
    select = f"(SELECT {kept} FROM {name} LIMIT {most})"
    db.execute(f"COPY {select} TO {output} (FORMAT parquet, USE_TMP_FILE false)")
    if len(parquet := db.content(output)) > MAX_RESULT_BYTES:
        raise InputError(f"The result is over {MAX_RESULT_BYTES >> 20} MB. Select less.")
    columns = db.columns(f"read_parquet({output})")
    return Ran(ResultStored(min(rows, most), rows > most, None, sql, columns, notes), parquet)


def _storable(db: Database, table: str, name: str, kind: str) -> str:
    """Parquet would round a 128-bit integer, which is what the sum of integers is."""
    column = quoted(name)
    if kind not in ("HUGEINT", "UHUGEINT"):
        return column
    for narrower in ("BIGINT", "DECIMAL(38, 0)"):
        lost = f"SELECT count({column}) - count(TRY_CAST({column} AS {narrower})) FROM {table}"
        if db.execute(lost) == [(0,)]:
            return f"{column}::{narrower} AS {column}"
    return f"{column}::VARCHAR AS {column}"
