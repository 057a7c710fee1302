"""Loading a thread's state (its fold) without reading its whole log.

A cached fold only needs the records that are new. Otherwise the fold starts from a snapshot, whose
size depends on what the model can still see.
"""

import contextlib
import threading
from weakref import WeakKeyDictionary

import msgspec

from perdure.core.event import ContentErased
from perdure.core.mount import FOLD_VERSION, Fold, Mount
from perdure.core.thread import Thread
from perdure.errors import StoreError
from perdure.models.encoder import Encoder
from perdure.store.contract import SHORT_READ, Store

CACHED_THREADS = 64
CACHED_TOKENS = 4_000_000
SNAPSHOT_EVENTS = 400


class FoldCache:
    """Keeps recent folds in memory. A fold has one user at a time: `take` removes it."""

    def __init__(self, mount: Mount) -> None:
        self._mount = mount
        self._recent: dict[str, Fold] = {}
        self._encoders: WeakKeyDictionary[Fold, Encoder] = WeakKeyDictionary()
        self._lock = threading.Lock()

    async def take(self, store: Store, log: str, head: int | None = None) -> Fold:
        """Return the thread's current fold. Hand it back with `keep` when done.

        `head` is one that the caller has just read, which saves a query.
        """
        with self._lock:
            fold = self._recent.pop(log, None)
        if head is None or (fold and fold.thread.head > head):
            head = await store.head(log)
        if fold and fold.thread.head > head:  # the store was restored from a backup
            fold = None
        while fold is None or not await catch_up(store, log, fold, head):
            head = await store.head(log) if fold else head
            fold = await self._start(store, log) if head > SNAPSHOT_EVENTS else Fold(self._mount)
            fold.read_at = head
        return fold

    async def peek(self, store: Store, log: str) -> Thread:
        """Return the thread's current state. Read it before the next `await`, as it may change."""
        fold = await self.take(store, log)
        self.keep(log, fold)
        return fold.thread

    async def _start(self, store: Store, log: str) -> Fold:
        fingerprint, snapshot = await store.get_snapshot(log) or ("", b"")
        if fingerprint == self._mount.fingerprint:
            with contextlib.suppress(msgspec.DecodeError):  # the log can replace a bad snapshot
                return Fold(self._mount, snapshot)
        return Fold(self._mount)

    def take_encoder(self, fold: Fold) -> Encoder | None:
        """Return the encoder that was kept with a fold, which has most of its next request."""
        with self._lock:
            return self._encoders.pop(fold, None)

    def keep(self, log: str, fold: Fold, encoder: Encoder | None = None) -> None:
        """Cache a fold, and evict the oldest ones if the cache is over its limits."""
        if fold.broken:
            return
        with self._lock:
            if encoder and not fold.thread.view.has_files:  # no limit here counts their bytes
                self._encoders[fold] = encoder
            self._recent[log] = fold
            tokens = sum(map(_size, self._recent.values()))
            while len(self._recent) > CACHED_THREADS or tokens > CACHED_TOKENS:
                tokens -= _size(self._recent.pop(next(iter(self._recent))))


def _size(fold: Fold) -> int:
    """Estimate a fold's size in tokens. A workflow's holds its results, which no view counts."""
    return fold.thread.view.tokens + (fold.driver[1].chars // 4 if fold.driver else 0)


async def read_thread(store: Store, log: str) -> Thread:
    """Return a thread's core state. This needs no agent, and can use any agent's snapshot."""
    thread, (fingerprint, snapshot) = Thread(), await store.get_snapshot(log) or ("", b"")
    if fingerprint.startswith(f"{FOLD_VERSION} "):
        with contextlib.suppress(msgspec.DecodeError):
            core = msgspec.json.decode(snapshot, type=list[msgspec.Raw])[0]
            thread = msgspec.json.decode(core, type=Thread)
    async for record in store.scan(log, thread.head):
        thread.apply(record)
    return thread


async def catch_up(store: Store, log: str, fold: Fold, head: int) -> bool:
    """Apply the new records to a fold. Return False if an erasure has made the fold void.

    The log is known to reach `head`, and may have grown since.
    """
    void, after = False, fold.thread.head
    async for record in store.scan(log, after, first_page=max(SHORT_READ, head - after + 1)):
        void = void or (type(record.event) is ContentErased and record.seq > fold.read_at)
        try:
            if not void:
                fold.apply(record)
        except (ValueError, LookupError) as error:
            raise StoreError(
                f"A thread's log is damaged at position {record.seq} ({error}). Run `perdure "
                "verify`, and restore the store from a backup."
            ) from error
    return not void


async def snapshot_if_useful(store: Store, log: str, fold: Fold) -> None:
    """Store a snapshot if it would save work.

    A snapshot copies the view, so it pays only once most of the log is out of view.
    """
    thread = fold.thread
    pays = thread.head - fold.snapshot_head > SNAPSHOT_EVENTS + 4 * len(thread.view.entries)
    if pays and not (
        fold.driver or fold.broken or any(call.private for call in thread.side_calls.values())
    ):
        fold.snapshot_head = thread.head
        # A snapshot is optional, so neither a full disk nor a state with no JSON form stops a turn.
        with contextlib.suppress(StoreError, TypeError, ValueError):
            await store.put_snapshot(log, fold.mount.fingerprint, fold.snapshot(), thread.head)
