"""Logs as an effect sees them: the part of the store's contract that needs no lease."""

from collections.abc import Awaitable, Sequence
from typing import Protocol

from msgspec import Struct

from perdure.core.event import Event, Record

THREAD = "thread"  # the kind of log that holds a conversation


class LogInfo(Struct, frozen=True):
    """A log's row in the catalogue. It is found by (kind, owner, name); `id` is random."""

    id: str
    kind: str
    owner: str
    name: str
    agent: str
    status: str
    due_ms: int | None  # when work is next owed
    head: int
    created_ms: int
    updated_ms: int
    leased: bool  # by a runner that is alive


class KeyTaken(Exception):
    """A key of the batch is already in the log. Nothing of the batch was written."""


class HeadMoved(Exception):
    """The log's head is not the expected one. Nothing of the batch was written."""


class Logs(Protocol):
    async def open_log(self, kind: str, owner: str, name: str, *, agent: str = "") -> LogInfo:
        """Find a log, or create it for `agent`."""

    async def find_log(self, kind: str, owner: str, name: str) -> LogInfo | None: ...

    def append(
        self, log: str, events: Sequence[Event], *, expected_head: int | None = None
    ) -> Awaitable[int]:
        """Write a batch durably and atomically, and return the new head."""

    async def read(self, log: str, after: int = 0, *, limit: int | None = None) -> list[Record]:
        """The records past position `after`, in order."""

    async def find(self, log: str, key: str) -> Record | None: ...

    async def put_object(self, data: bytes) -> str:
        """Store bytes durably, and return their SHA-256."""

    async def get_object(self, digest: str) -> bytes:
        """Raises StoreError if the object is missing or does not match its hash."""
