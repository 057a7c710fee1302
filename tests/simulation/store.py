"""The real SQLite store on a database in memory, with faults, and with leases that can lapse."""

import sqlite3
import tempfile
from collections import deque
from functools import cache
from pathlib import Path

from perdure.errors import StoreError
from perdure.store.contract import LeaseLost, UncancellableWrite
from perdure.store.objects import verified
from perdure.store.sqlite import format_2, schema
from perdure.store.sqlite.connection import SqliteConnection
from perdure.store.sqlite.store import SqliteStore
from simulation.loop import settle

TERM_S = 0.05  # a process that is paused for longer may lose its leases
POLL_S = 0.05
INJECTED = "a simulated fault of the store"


class Database(SqliteConnection):
    def close(self):
        """Every process has this one connection."""


@cache
def _empty():
    db = sqlite3.connect(":memory:", factory=SqliteConnection)
    db.execute("PRAGMA page_size = 1024")
    for statement in (statement for migration in schema.MIGRATIONS for statement in migration):
        db.execute(statement)
    while format_2.move_some(db):
        pass
    db.commit()
    data = db.serialize()
    db.close()
    return data


def new_database():
    db = sqlite3.connect(":memory:", isolation_level=None, factory=Database)
    db.deserialize(_empty())
    db.execute("PRAGMA recursive_triggers = ON")
    db.execute("PRAGMA temp_store = MEMORY")
    db.execute("PRAGMA secure_delete = ON")
    return db


class Objects(dict):
    put = dict.__setitem__

    def get(self, digest):
        return verified(digest, super().get(digest), digest)

    def partials(self):
        return []

    def remove(self, digests, partials):
        for digest in digests:
            self.pop(digest, None)


class Holders:
    def __init__(self, process):
        self.own = process.name
        self._world = process.world

    def announce(self):
        pass

    def alive(self, holder):
        process = self._world.named[holder]
        asleep = process.paused and self._world.now > process.paused_at + TERM_S
        return not (process.dead or asleep or process.store.lapsed())


class Lane:
    """Runs operations in order, each in a later step."""

    def __init__(self, process, on_commit=None):
        self._process = process
        self._world = process.world
        self._on_commit = on_commit
        self._queued = deque()

    def start(self):
        pass

    def submit(self, operation, uncancellable=False):
        process, world = self._process, self._world
        future = UncancellableWrite() if uncancellable else process.create_future()
        if world.ending:
            future.set_exception(StoreError(INJECTED))
            return future
        self._queued.append((operation, future))
        if (draw := world.random.random()) < 0.6:
            process.call_soon(self._run)
        else:
            process.call_later(draw**8 / 250, self._run)
        if self._on_commit:
            world.maybe_pause(process)
        return future

    look_up = submit

    def _run(self):
        process, world = self._process, self._world
        operation, future = self._queued.popleft()
        value, error, marks = None, None, ()
        try:
            if self._on_commit:
                world.maybe_cut_off(process)
            if world.now < process.store.away_until:
                raise StoreError(INJECTED)
            if self._on_commit:
                self._fail("store error before a commit", 1)
                value, marks = self._commit(operation)
                self._fail("store error after a commit", 1)
            else:
                self._fail("store error in a read", 0.1)
                value = operation(world.db)
        except Exception as raised:
            error = raised
        if marks:
            process.call_soon(self._deliver, future, value, error, marks)
        else:
            settle(future, value, error)

    def _deliver(self, future, value, error, marks):
        for mark in marks:
            mark.pauses = self._process.pauses
        settle(future, value, error)

    def _fail(self, fault, weight):
        world = self._world
        if world.ending or (
            self._process is not world.director and world.strikes("store", fault, weight)
        ):
            raise StoreError(INJECTED)

    def _commit(self, operation):
        world, db = self._world, self._world.db
        db.execute("BEGIN")
        try:
            value = operation(db)
        except BaseException:
            db.rollback()
            self._on_commit(False)
            raise
        db.execute("COMMIT")
        self._on_commit(True)
        marks = world.ledger.committed(self._process)
        for other in world.processes:
            if other is not self._process:
                other.store.poll_soon()
        return value, marks


class SimulatedStore(SqliteStore):
    """A lease lapses as on PostgreSQL: after a pause it is in doubt until it is confirmed."""

    def __init__(self, process):
        super().__init__(Path(tempfile.gettempdir(), "simulated.db"))  # which is never made
        self.location = process.name
        self._process = process
        self._sure = {}  # for each lease, the count of lapses when it was last known to be held
        self._polling = False
        self._scrubber.resume_if_owed = lambda db: None  # which would start a thread
        self.away_since = self.away_until = self._outages = 0

    def cut_off(self, until):
        world = self._process.world
        if world.now >= self.away_until:
            self.away_since = world.now
        self.away_until = max(until, self.away_until)
        self._outages += 1

    def lapsed(self):
        """Whether it has been cut off for so long that its leases may be taken."""
        return self.away_since + TERM_S < self._process.world.now < self.away_until

    def _lapses(self):
        return self._process.pauses + self._outages

    async def acquire(self, log):
        pauses = self._lapses()
        if lease := await super().acquire(log):
            self._sure[lease] = pauses
        return lease

    def in_doubt(self, lease):
        return self._sure[lease] != self._lapses()

    async def confirm(self, lease):
        while self.in_doubt(lease):
            pauses = self._lapses()
            row = await self._reader.submit(lambda db: self._row(db, lease.log, "fence, holder"))
            if row != (lease.fence, self._process.name):
                raise LeaseLost(lease.log)
            self._sure[lease] = pauses

    def watch(self, log, on_head):
        unwatch = super().watch(log, on_head)
        self.poll_soon()
        return unwatch

    def poll_soon(self):
        """A real store polls all the time, but finds something only after these calls."""
        if self._watchers and not self._polling:
            self._polling = True
            self._process.call_later(self._process.world.random.random() * POLL_S, self._poll_now)

    def _poll_now(self):
        self._polling = False
        if not self._process.world.ending:
            self._poll(self._process.world.db)
