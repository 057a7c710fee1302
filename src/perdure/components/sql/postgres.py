"""Tables of a PostgreSQL server. None of a query's text is ever sent there.

The server gets only `SELECT ... FROM` a table on the allow-list, in a read-only transaction, and
the query then runs on that copy. So no function, view or subquery can reach another table.
"""

import contextlib
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from perdure.components.sql import duck
from perdure.components.sql.duck import Database, literal, quoted
from perdure.components.sql.job import Job
from perdure.components.sql.loaded import Loaded
from perdure.components.sql.settings import Server, checked
from perdure.errors import ConfigError, InputError

CONNECT_S = 10

_TYPES = {
    "bool": "BOOLEAN",
    "int2": "SMALLINT",
    "int4": "INTEGER",
    "int8": "BIGINT",
    "float4": "FLOAT",
    "float8": "DOUBLE",
    "json": "JSON",
    "jsonb": "JSON",
    **{name: name for name in ("date", "time", "timestamp", "timestamptz", "interval", "uuid")},
}
_SESSION = (
    "SET LOCAL TimeZone = 'UTC'; SET LOCAL DateStyle = 'ISO'; SET LOCAL IntervalStyle = 'postgres'; "
    "SET LOCAL extra_float_digits = 3; SET LOCAL statement_timeout = {}"
)


def servers(given: Mapping[str, Any]) -> Iterator[tuple[str, "Postgres"]]:
    if not isinstance(given, Mapping) or "url" in given:
        raise ConfigError("Give each server under postgres a name, as in [sql.postgres.shop].")
    for name, own in given.items():
        yield name, Postgres(name, checked(Server, own, f"SQL's postgres.{name}"))


class Postgres:
    def __init__(self, name: str, server: Server) -> None:
        self.label = f"the PostgreSQL database {name}"
        self._psycopg = psycopg = duck.library("psycopg", "postgres")
        self._tables, self._max_rows = server.tables, server.max_rows
        try:
            self._address = psycopg.conninfo.conninfo_to_dict(server.url)
        except (psycopg.Error, ValueError):  # its message may quote the password
            self._address = None
        # An @ or a / that is not encoded moves a part of the password into another field.
        place = (
            "".join(self._address.get(k, "") for k in ("host", "port", "dbname"))
            if self._address
            else "@"
        )
        if "@" in place:
            raise ConfigError(
                f"The url of {self.label} is not valid. Write postgresql://user:password@host/name, "
                "with any signs in the password percent-encoded."
            )

    def parts(self, job: Job) -> list[str]:
        return list(self._tables)

    def load(self, job: Job, db: Database, part: str) -> Loaded:
        path = db.spill / f"{db.new_name()}.csv" if db.spill else None
        try:
            with path.open("w+b") if path else io.BytesIO() as data, self._cursor(job) as cursor:
                columns = self._copy(job, cursor, part, data, path)
                data.seek(0)
                file = db.file(path or data.read())
        except self._psycopg.Error as error:
            problem = self._problem(job, error)
        else:
            return _typed(db, file, columns)
        # Raised here, so that it carries no error of the driver's, which knows the password.
        raise InputError(f"Cannot read {part} from {self.label}: {problem}")

    @contextlib.contextmanager
    def _cursor(self, job: Job) -> Iterator[Any]:
        options = {"connect_timeout": CONNECT_S, **self._address, "client_encoding": "utf8"}
        with contextlib.closing(self._psycopg.connect(**options)) as connection:
            connection.read_only = True
            with job.interrupting(connection.cancel_safe), connection.cursor() as cursor:
                cursor.execute(_SESSION.format(max(1, round(job.bounds.timeout_s * 1000))))
                yield cursor

    def _copy(
        self, job: Job, cursor: Any, part: str, data: IO[bytes], path: Path | None
    ) -> dict[str, str]:
        table = quoted(*part.split(".", 1))
        cursor.execute(f"SELECT * FROM {table} LIMIT 0")
        columns = {column.name: _type(column) for column in cursor.description}
        select = f"SELECT * FROM {table} LIMIT {self._max_rows + 1}"
        with cursor.copy(f"COPY ({select}) TO STDOUT (FORMAT csv, HEADER, FORCE_QUOTE *)") as rows:
            for row in rows:
                data.write(row)
                if path is None and data.tell() > job.bounds.memory_mb << 19:
                    raise MemoryError
        if cursor.rowcount > self._max_rows:
            raise InputError(
                f"{part} in {self.label} has over {self._max_rows:,} rows. Allow a view that "
                "holds fewer, or raise that server's max_rows."
            )
        return columns

    def _problem(self, job: Job, error: Exception) -> str:
        if isinstance(error, self._psycopg.errors.QueryCanceled):
            return f"it took over {job.bounds.timeout_s:g} s. Raise the setting timeout_s."
        said = " ".join(str(error).partition("\nLINE")[0].split())
        for secret in filter(None, map(self._address.get, ("password", "sslpassword"))):
            said = said.replace(secret, "***")
        return f"{said.rstrip('.')}. Check its url and tables."


def _type(column: Any) -> str:
    name = column.type_display.partition("(")[0] if "[" not in column.type_display else ""
    if name != "numeric":
        return _TYPES.get(name, "VARCHAR")
    exact = column.precision and 0 <= (column.scale or 0) <= column.precision <= 38
    return f"DECIMAL({column.precision}, {column.scale or 0})" if exact else "DOUBLE"


def _typed(db: Database, file: str, columns: Mapping[str, str]) -> Loaded:
    types = ", ".join(f"{literal(name)}: {literal(kind)}" for name, kind in columns.items())
    return Loaded(
        f"read_csv({file}, auto_detect = false, header = true, columns = {{{types}}}, delim = ',', "
        """quote = '"', escape = '"', new_line = '\\n', allow_quoted_nulls = false)"""
    )
