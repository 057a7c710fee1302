"""The interface that every store back end implements. `tests/store/test_contract.py` tests it.

The store knows nothing of features. It is safe to share between threads and event loops, and
several processes may open the same one.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct

from perdure.core.event import Event, Record, Source
from perdure.core.log import LogInfo, Logs
from perdure.core.meaning import Embeds
from perdure.system.concurrency import wake

T = TypeVar("T")

PAGE = 1000  # records read at a time
SHORT_READ = 16  # a read of no more records than this may be much cheaper
GONE = "erased"  # the status of a dropped log's tombstone, whether it was erased or deleted


class LogStatus(Struct, frozen=True):
    """A log's status in the catalogue, and the time at which its next work is due, if any."""

    status: str
    due_ms: int | None


class Lease(Struct, frozen=True):
    """The right to run a log. A later lease on the same log has a higher `fence`."""

    log: str
    fence: int
    head: int | None = None  # the log's head when it was taken, if the store learned that


class Place(NamedTuple):
    """Where an event is: its log's id, and its position in that log."""

    log: str
    seq: int


class Derivation(NamedTuple):
    """The event at `place` derives from the events that `source` names."""

    source: Source
    place: Place


class ContentChange(NamedTuple):
    """An event as it is stored, and the event whose content replaces it. None blanks it."""

    before: Event
    after: Event | None = None


class Watch(NamedTuple):
    """A plan has read a log up to `head`, and is void once a later event `matters` to it."""

    head: int
    matters: Callable[[Event], bool]


class Erasure(Struct, frozen=True, kw_only=True):
    """Exactly what to remove from a store. An `ErasurePlan` works it out.

    The store refuses it if anything that the plan rests on has changed since.

    Args:
        owner: The user whose data it is.
        everything: Whether `dropped` is meant to be all of the owner's logs.
        dropped: The ids of the logs to remove, with those of their children.
        deleting: Whether the dropped logs are deleted and not erased. What was made from them
            stays, and the store remembers those derivations for later erasures.
        changes: The events in other logs that lose some or all of their content.
        followed: The events whose derivations the plan has followed, beside the dropped logs'.
        examined: The events that the plan found to derive from those.
        watches: The new events that would void the plan, by log.
        appends: Events to add in the same transaction, by log.
    """

    owner: str
    everything: bool = False
    dropped: Collection[str] = ()
    deleting: bool = False
    changes: Mapping[Place, ContentChange] = {}
    followed: Collection[Place] = ()
    examined: Collection[Place] = ()
    watches: Mapping[str, Sequence[Watch]] = {}
    appends: Mapping[str, Sequence[Event]] = {}


class PlanOutdated(Exception):
    """The store has changed since an erasure was planned. Nothing was erased."""


class BacklogCount(Struct, frozen=True):
    """How many of an agent's logs are "running", due and "queued", or "scheduled" for later."""

    agent: str
    state: str
    count: int
    since_ms: int  # the earliest of the times when each last came due or was written


class UncancellableWrite(asyncio.Future[T]):
    """The future of a write that cannot be cancelled.

    Cancellation is delayed until the write ends, so the caller always knows whether it was
    committed.
    """

    def cancel(self, msg: object = None) -> bool:
        return False


class LeaseLost(Exception):
    """Another runner has taken the log. Nothing of the batch was written."""


class Store(Logs, ABC):
    """An open store. It adds leases, erasure, snapshots and the catalogue to `Logs`.

    An argument named `log` is a log's id, and a position counts a log's events from 1.
    """

    poll_s = 0.05  # how often a waiting runner checks whether a lease is free
    embedder: Embeds | None = None  # for the searches that name none of their own

    @property
    def identity(self) -> str:
        """A text that is equal for two open stores with the same data, however each was named."""
        return self.location

    @abstractmethod
    def share(self, value: object) -> None:
        """Make `shared` return `value` for its class, so that a cache outlives one opening."""

    @abstractmethod
    def append(
        self,
        log: str,
        events: Sequence[Event],
        *,
        expected_head: int | None = None,
        lease: Lease | None = None,
        status: LogStatus | None = None,
        at_ms: int | None = None,
    ) -> Awaitable[int]:
        """Write `events` to `log` in one transaction, and return the new head.

        It raises LeaseLost, HeadMoved, SourceErased or KeyTaken, checked in that order.

        Args:
            expected_head: Write only if the log's head is still this.
            lease: Write only if this lease is still held.
            status: The log's new catalogue status, set in the same transaction.
            at_ms: The time to record for the events. The default is now.
        """

    @abstractmethod
    async def copy_log(
        self, source: LogInfo, through: int, name: str, events: Sequence[Event]
    ) -> LogInfo:
        """Create the log `name` from `source` up to position `through`, followed by `events`.

        It is one transaction. Each copied event derives from its original, so an erasure reaches
        both. It raises KeyTaken if the name is in use.
        """

    @abstractmethod
    async def head(self, log: str) -> int:
        """Return the position of the last event of `log`, or 0 if it has none."""

    @abstractmethod
    def watch(self, log: str, on_head: Callable[[int], None]) -> Callable[[], None]:
        """Call `on_head`, in any thread, when `log` grows. Return a function that stops this."""

    @abstractmethod
    async def list_logs(
        self, *, kind: str | None = None, owner: str | None = None, limit: int | None = None
    ) -> list[LogInfo]:
        """Return up to `limit` logs of this `kind` and `owner`, most recently written first."""

    @abstractmethod
    async def page_logs(
        self, kind: str, owner: str, after: tuple[int, str] | None, limit: int
    ) -> list[LogInfo]:
        """Return a page of `owner`'s logs of one `kind`, most recently written first.

        Logs that are empty or have a parent are left out.

        Args:
            after: The (updated_ms, id) of the previous page's last log, or None for the first page.
            limit: The size of the page.
        """

    @abstractmethod
    async def owed(
        self, agent: str | None, by_ms: int, *, owner: str | None = None, kind: str | None = None
    ) -> list[LogInfo]:
        """Return the logs whose work is due by `by_ms`, longest overdue first, using an index.

        `agent`, `owner` and `kind` narrow the list unless they are None. Logs with a parent are
        left out.
        """

    @abstractmethod
    async def backlog(self, kind: str, by_ms: int) -> list[BacklogCount]:
        """Count the logs of this `kind` that have work to do, as of the time `by_ms`.

        Logs with a parent are left out. One agent and state may have several rows.
        """

    @abstractmethod
    async def acquire(self, log: str) -> Lease | None:
        """Take the lease on `log`. Return None if a live runner holds it."""

    @abstractmethod
    async def release(
        self, lease: Lease, *, expected_head: int | None = None, status: LogStatus | None = None
    ) -> None:
        """Give up `lease`, and set the log's `status` in the same transaction.

        If the head is not `expected_head`, there is new input: it raises HeadMoved, and the lease
        is kept.
        """

    @abstractmethod
    async def wake_on_change(self, log: str, head: int, waiter: str) -> bool:
        """Have the log `waiter` woken, once, when `log` stops having the status "waiting".

        The transaction that changes that status also appends an AwaitedLogChanged to `waiter` and
        makes it due. This returns False, and does nothing, unless `log` waits at this `head` now.
        """

    @abstractmethod
    async def waiters(self, logs: Collection[str]) -> list[tuple[str, str]]:
        """Return each of these `logs` that has a waiter, paired with the waiter's id."""

    @abstractmethod
    async def idle_logs(self, kind: str, before_ms: int, after: str, limit: int) -> list[LogInfo]:
        """Return up to `limit` logs of this `kind` that have stood idle since `before_ms`.

        They come in the order of their ids, from the first one past `after`. Logs with a parent
        are left out.
        """

    @abstractmethod
    async def logs_by_id(self, logs: Collection[str]) -> list[LogInfo]:
        """Return these logs. A deleted one has the status GONE, and an erased one is left out."""

    @abstractmethod
    async def with_children(self, owner: str, logs: Collection[str] | None) -> list[LogInfo]:
        """Return these `logs` with all their descendants, or with None, all of `owner`'s logs.

        Deleted ones are included, with the status GONE.
        """

    @abstractmethod
    async def derivations(
        self, logs: Collection[str], events: Collection[Place]
    ) -> list[Derivation]:
        """Return what derives directly from these `events`, or from `logs` and is outside them."""

    @abstractmethod
    async def records_at(self, places: Collection[Place]) -> dict[Place, Record]:
        """Return the records that exist at `places`. A damaged event comes as `Unknown`."""

    @abstractmethod
    async def erase(self, erasure: Erasure, *, dry_run: bool = False) -> int:
        """Carry out `erasure` in one transaction, and return how many objects that frees.

        No query can return what it removed, but some bytes stay on the disk until `scrub`. A log
        that loses content gets a ContentErased event, and a dropped log leaves a tombstone. With
        `dry_run`, nothing is changed. Raises PlanOutdated.
        """

    @abstractmethod
    async def scrub(self) -> str:
        """Remove the bytes that erasures left behind, in transactions that are each short.

        It returns an empty string if all are gone, or else the reason why some remain. An open
        store then keeps trying by itself.
        """

    @abstractmethod
    async def scrub_is_owed(self) -> bool:
        """Return whether an erasure is unfinished, so that some of its bytes may remain."""

    @abstractmethod
    async def vacuum(self) -> None:
        """Give back the space that erased data took up. On SQLite, writers wait meanwhile."""

    @abstractmethod
    async def put_snapshot(self, log: str, fingerprint: str, data: bytes, head: int) -> None:
        """Replace the snapshot of `log`, unless the log has had an erasure since `head`.

        Snapshots are derived data, and may be deleted at any time.

        Args:
            fingerprint: Identifies the code that made the snapshot and can read it.
            data: The encoded state.
            head: The last position that the state includes.
        """

    @abstractmethod
    async def get_snapshot(self, log: str) -> tuple[str, bytes] | None:
        """Return the fingerprint and data of the snapshot of `log`, if it has one."""

    @abstractmethod
    async def check(self) -> list[str]:
        """Return a description of each fault in the database, its positions and its objects."""

    @abstractmethod
    async def check_writable(self) -> None:
        """Raise StoreError if a trial write fails, or if a write failed a moment ago."""

    @abstractmethod
    async def close(self) -> None:
        """Finish the queued writes, and free the store's leases and connections."""

    # Only a store that several machines share needs to override the next five methods.

    def in_doubt(self, lease: Lease) -> bool:
        """Return whether `lease` may have expired, as happens while a process is paused."""
        return False

    async def confirm(self, lease: Lease) -> None:
        """Renew a `lease` that is in doubt. Raise LeaseLost if another runner has taken it."""

    def has_workers(self, agent: str) -> bool:
        """Return whether worker processes are running that take `agent`'s due work."""
        return False

    def broadcast(self, notice: Sequence[str | int]) -> None:
        """Send other processes a `notice` of up to 7,000 bytes. Delivery is not guaranteed."""

    def listen(self, on_notice: Callable[[list[Any]], None]) -> Callable[[], None] | None:
        """Call `on_notice`, in any thread, with each notice that another process broadcasts.

        It returns a function that stops this, or None if this store has no notices.
        """
        return None

    async def scan(
        self, log: str, after: int = 0, *, first_page: int = 0
    ) -> AsyncGenerator[Record]:
        """Yield the records of `log` past position `after`, reading a page at a time.

        A caller who may stop early gives a small `first_page`, from which the pages double.
        """
        size = min(first_page or PAGE, PAGE)
        while True:
            page = await self.read(log, after, limit=size)
            for record in page:
                yield record
            if len(page) < size:
                return
            after, size = page[-1].seq, min(2 * size, PAGE)

    async def follow(self, log: str, after: int = 0) -> AsyncGenerator[Record]:
        """Yield the records of `log` past `after`, and then each new one, without end."""
        loop, grown = asyncio.get_running_loop(), asyncio.Event()
        unwatch = self.watch(log, lambda _: wake(loop, grown))
        try:
            while True:
                grown.clear()
                async for record in self.scan(log, after):
                    after = record.seq
                    yield record
                await grown.wait()
        finally:
            unwatch()
