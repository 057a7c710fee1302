"""A user's query results. Each is kept whole under an id, such as r3, for others to cite."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

from perdure.core.event import Source
from perdure.core.log import Logs

RESULTS = "results"  # the kind of log


class Result(NamedTuple):
    id: str
    sql: str
    columns: tuple[tuple[str, str], ...]  # each a name and a type
    row_count: int
    at_ms: int
    source: Source  # what anything made from it must name among its sources


async def find_result(logs: Logs, owner: str, id: str) -> Result | None:
    """None if the user has no such result, or it has been erased."""
    raise NotImplementedError


async def result_rows(
    logs: Logs, result: Result, limit: int | None = None
) -> list[tuple[Any, ...]]:
    raise NotImplementedError


@runtime_checkable
class Querier(Protocol):
    """The component that runs queries."""

    async def query(
        self, logs: Logs, owner: str, sql: str, *, sources: tuple[Source, ...] = ()
    ) -> Result:
        """Run a query as the agent would, and store its result. Raises InputError."""
