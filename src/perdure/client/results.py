"""The methods of an open store that read the results of SQL queries."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from perdure.client.scope import UserScope
from perdure.components.sql import export
from perdure.documents.duckdb_database import parquet_frame
from perdure.documents.results import find_result, result_rows
from perdure.errors import NotFound
from perdure.system.clock import as_datetime
from perdure.threads.inputs import checked_id


@dataclass(frozen=True, slots=True)
class QueryResult:
    """The stored result of an SQL query.

    `cut` is true if the query had more rows than were kept. `notes` say how its files were read.
    """

    id: str
    sql: str
    columns: tuple[str, ...]
    types: tuple[str, ...]
    at: datetime
    cut: bool
    notes: tuple[str, ...]
    rows: list[tuple[Any, ...]] = field(repr=False)
    _parquet: bytes = field(repr=False)

    def to_dataframe(self) -> Any:
        """Return the rows as a pandas DataFrame. pandas must be installed."""
        return parquet_frame(self._parquet)

    def to_csv(self) -> bytes:
        """Return the rows as CSV. Text that looks like a formula gets a leading apostrophe."""
        return export.to_csv(self.columns, self.rows)

    def to_xlsx(self) -> bytes:
        """Return the rows as an Excel workbook."""
        return export.to_xlsx(self.columns, self.rows)


class UserResults(UserScope):
    """The methods of an open store that deal with query results."""

    async def result(self, id: str, *, user: str | None = None) -> QueryResult:
        """Return a query's whole result, with its SQL. Raises NotFound if there is none.

        Args:
            id: The id that an answer cites, such as "r3" or "[r3]".
            user: The user whose data this is. The default is the local user.
        """
        owner, bare_id = self._owner(user), checked_id(id, "result").strip("[]@ ").lower()
        if (found := await find_result(self._store, owner, bare_id)) is None:
            raise NotFound(f"User {owner!r} has no result {id!r}. Check the id and the user.")
        names, types = zip(*found.columns, strict=True)
        return QueryResult(
            id=found.id,
            sql=found.sql,
            columns=names,
            types=types,
            at=as_datetime(found.at_ms),
            cut=found.cut,
            notes=found.notes,
            rows=await result_rows(self._store, found),
            _parquet=await self._store.get_object(found.digest),
        )
