"""Records which threads their users have shared with the operators.

Each such thread has a small log beside it, whose last event says whether it is shared now. That log
is a part of the thread, so it goes when the thread does. Neither a fork nor a new thread that takes
the same id is shared.
"""

import contextlib
from dataclasses import dataclass
from datetime import datetime

from perdure.components.titles import read_title
from perdure.core.event import Event, Record, stored
from perdure.core.log import LogInfo
from perdure.errors import NotFound
from perdure.store.aggregate import Aggregate, LogName, LogState
from perdure.store.contract import Store
from perdure.system.clock import as_datetime

OPERATOR_ACCESS = "operator access"  # the kind of log. Its name is the id of the thread's log


@stored("OperatorAccessSet")
class OperatorAccessSet(Event, frozen=True):
    """The user shared the thread with the operators, or ended that."""

    shared: bool


@dataclass(frozen=True, slots=True)
class SharedThread:
    """A thread that the operators may inspect. `since` is when its user shared it."""

    user: str
    thread: str
    title: str
    since: datetime


class _Access(LogState):
    since_ms: int | None = None  # None while the thread is not shared

    def apply(self, record: Record) -> None:
        if type(record.event) is OperatorAccessSet:
            self.since_ms = record.at_ms if record.event.shared else None


async def is_shared(store: Store, thread: LogInfo) -> bool:
    """Return whether the operators may inspect `thread` now."""
    return (await _access(store, thread).load()).since_ms is not None


async def set_shared(store: Store, thread: LogInfo, shared: bool) -> None:
    """Share `thread` with the operators, or end that. A repeat changes nothing."""
    if shared:
        await store.open_log(OPERATOR_ACCESS, thread.owner, thread.id, parent=thread.id)
    await _access(store, thread).update(
        lambda now: [] if shared == (now.since_ms is not None) else [OperatorAccessSet(shared)]
    )


async def shared_threads(store: Store, user: str | None) -> list[SharedThread]:
    """Return the shared threads of one user, or of all, the most recently shared first."""
    found = []
    for log in await store.list_logs(kind=OPERATOR_ACCESS, owner=user):
        with contextlib.suppress(NotFound):  # the thread was removed meanwhile
            since_ms = (await Aggregate(store, _Access, log.id).load(log)).since_ms
            if since_ms is not None:
                thread, title = await store.get_log(log.name), await read_title(store, log.name)
                found.append(SharedThread(log.owner, thread.name, title, as_datetime(since_ms)))
    return found


def _access(store: Store, thread: LogInfo) -> Aggregate[_Access]:
    return Aggregate(store, _Access, LogName(OPERATOR_ACCESS, thread.owner, thread.id))
