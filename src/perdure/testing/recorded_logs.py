"""Loads the logs that a replay needs, from a store or from an exported file."""

import base64
import hashlib
import json
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from perdure.client.store import AsyncStore, BlockingStore
from perdure.client.transfer.exporter import export_events
from perdure.core.event import Record, decode
from perdure.core.log import THREAD
from perdure.errors import PerdureError
from perdure.runtime.children import ChildStarted
from perdure.store.location import Location, locate, open_store
from perdure.store.tenants import TenantJoined
from perdure.system.clock import as_ms
from perdure.system.concurrency import in_thread

RecordingSource = Location | AsyncStore | BlockingStore

_SQLITE_HEADER = b"SQLite format 3"
_EXPORT_ADVICE = (
    "Export the thread with `perdure export THREAD --events`, or replay it from its store."
)


class CannotReplay(PerdureError):
    """The recording lacks something that a replay needs. This does not mean the agent changed."""


@dataclass(slots=True)
class Recording:
    """The recorded logs of a thread and its children.

    Attributes:
        threads: The records of each thread, by its name.
        objects: The attachments and long tool results that they refer to, by SHA-256 digest.
        tenant: The tenant of their user, if there is one.
        tenant_since_ms: When the user joined it.
    """

    threads: dict[str, list[Record]] = field(default_factory=dict)
    objects: dict[str, bytes] = field(default_factory=dict)
    tenant: str = ""
    tenant_since_ms: int = 0

    def add_row(self, row: dict[str, Any]) -> None:
        """Add one row of an export. Rows that a replay has no use for are ignored."""
        if row.get("type") == "object" and row["base64"] is not None:
            data = base64.b64decode(row["base64"])
            self.objects[hashlib.sha256(data).hexdigest()] = data
        elif row.get("type") == "event" and row["event"]["type"] == TenantJoined.type:
            self.tenant, self.tenant_since_ms = row["event"]["tenant"], _time_ms(row["event"])
        elif row.get("type") == "event" and row["log"] == THREAD:
            fields, records = row["event"], self.threads.setdefault(row["name"], [])
            if fields["seq"] != len(records) + 1:
                raise ValueError(f"position {fields['seq']} follows position {len(records)}")
            version, ignorable = row.get("version", 1), row.get("ignorable", False)
            event = decode(fields["type"], version, ignorable, msgspec.json.encode(fields), None)
            records.append(Record(fields["seq"], _time_ms(fields), event))

    def root_thread(self) -> str:
        """Return the one thread that is not a child. Raises CannotReplay if there are more."""
        events = (record.event for records in self.threads.values() for record in records)
        children = {event.thread for event in events if isinstance(event, ChildStarted)}
        names = [name for name in self.threads if name not in children]
        if len(names) != 1:
            raise CannotReplay(f"Name the thread to replay, one of: {', '.join(names)}.")
        return names[0]


def _time_ms(fields: dict[str, Any]) -> int:
    return as_ms(datetime.fromisoformat(fields["at"]))


async def load_recording(source: RecordingSource, thread: str | None, user: str) -> Recording:
    """Load all of an exported file, or `user`'s `thread` and its children from a store."""
    if not isinstance(source, AsyncStore | BlockingStore):
        path = locate(source)
        if isinstance(path, Path) and (recording := await in_thread(partial(_read_export, path))):
            return recording
        store = await open_store(path, create=False)
        try:
            return await load_recording(AsyncStore(store), thread, user)
        finally:
            await store.close()
    if thread is None:
        raise CannotReplay("Name the thread to replay. `perdure threads` lists them.")
    recording = Recording()
    async for row in export_events(source._store, user, thread):
        recording.add_row(row)
    return recording


def _read_export(path: Path) -> Recording | None:
    """Read an exported file. Return None if the file is a SQLite store instead."""
    recording = Recording()
    try:
        with path.open("rb") as file:
            if file.peek(len(_SQLITE_HEADER)).startswith(_SQLITE_HEADER):
                return None
            for number, line in enumerate(file, 1):
                try:
                    recording.add_row(json.loads(line.strip() or b"{}"))
                except (ValueError, LookupError, TypeError, AttributeError) as error:
                    problem = f"Line {number} of {path} is not a row of an export ({error})."
                    raise CannotReplay(f"{problem} {_EXPORT_ADVICE}") from None
    except OSError as error:
        raise CannotReplay(f"{path} cannot be read ({error.strerror}). Check the path.") from None
    if not recording.threads:
        raise CannotReplay(
            f"{path} holds no events. Messages alone do not say what the model was sent. "
            f"{_EXPORT_ADVICE}"
        )
    return recording
