"""The simulator's own account of every commit and every effect, and the checks made as they happen.

It reads the tables after each transaction, so it does not rest on what the store says it did.
"""

import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass, field

from perdure.components.tools.events import CallChecked, CopiesErased, ResultChecked, ToolStarted
from perdure.core import events as ev
from perdure.core.event import ContentErased, Record, decode
from perdure.store.sql.db import CONTENT, value_of

WORD = re.compile(r"zq\d+x")  # every text has one that is new, so that it can be traced
SECRET, HELD, REPORTED = (re.compile(rf"z{kind}\d+x") for kind in "shr")  # see `hooks`
QUESTION, PRIVATE = "A hook asks:", "A hook asks in private:"
NEEDS_LEASE = (
    *(ev.StepPrepared, ev.ReplyHeld, ev.HandedOff, CallChecked, ResultChecked, CopiesErased),
    *(ev.ModelCalled, ev.ModelReplied, ev.ModelFailed, ToolStarted, ev.ToolReturned),
    *(ev.NestedCallMade, ev.NestedCallsAwaited),
    *(ev.TurnStarted, ev.TurnTakenUp, ev.TurnEnded, ev.TurnFailed, ev.TurnDelayed, ev.PrefixCut),
)
_EVENTS = (
    f"SELECT seq, at_ms, type, version, ignorable, control, {CONTENT} FROM events "
    "WHERE place > ? AND place <= ? ORDER BY place"
)


class Broken(Exception):
    """A promise, and how it was broken."""


def require(condition, promise, problem):
    if not condition:
        raise Broken(promise, problem)


@dataclass
class Log:
    id: str
    kind: str
    owner: str
    name: str
    parent: str
    records: list = field(default_factory=list)  # as they were written
    keys: dict = field(default_factory=dict)
    holder: str | None = None
    dropped: bool = False
    copied: int = 0  # the records that a fork began with
    answered: set = field(default_factory=set)  # hashes of requests
    asking: str = ""

    def events(self, kind):
        return [record.event for record in self.records if isinstance(record.event, kind)]

    def calls(self, reply):
        """The calls of the reply at this position, with the nested ones."""
        nested = (made.call() for made in self.events(ev.NestedCallMade) if made.reply == reply)
        return [*self.records[reply - 1].event.calls, *nested]


@dataclass
class Mark:
    log: Log
    result: str  # the key of its outcome
    pauses: int = -1  # of its process, when that learned of the commit


class Ledger:
    def __init__(self, world):
        self.logs = {}
        self.origins = {}  # the log in which each word was first stored
        self.doomed = {}  # words that must go, each with the step at which it was erased
        self._world = world
        self._rows = set()
        self._marks = defaultdict(list)  # that no effect has used, by process and effect
        self.runs = defaultdict(list)  # of tools, by idempotency key
        self._known = {}  # results that a tool has returned: by key, the process that has each

    def committed(self, process):
        """Read what a transaction wrote, and return the marks among it."""
        names = f"{value_of('owner_text')}, {value_of('name_text')}"
        columns = f"number, head, holder, id, kind, {names}, parent"
        rows = set(self._world.db.execute(f"SELECT {columns} FROM logs"))
        changed, self._rows, marks = sorted(rows - self._rows), rows, []
        with self._world.checking():
            for number, head, holder, *facts in changed:
                log = self.logs.get(facts[0]) or self.logs.setdefault(facts[0], Log(*facts))
                if facts[3] is None:
                    self._drop(log)
                    continue
                if holder and log.holder not in (None, holder):
                    self._world.taken(self._world.named[log.holder], log)
                log.holder = holder
                marks += self._grow(log, process, number << 32, head)
        return marks

    def _drop(self, log):
        log.dropped = True
        self._world.note("drops", log.name)
        self.doom(word for word, origin in self.origins.items() if origin is log)

    def doom(self, words):
        self.doomed |= dict.fromkeys(words, self._world.steps)

    def _grow(self, log, process, base, head):
        rows = self._world.db.execute(_EVENTS, (base + len(log.records), base + head)).fetchall()
        if any(row[2] == ev.Forked.type for row in rows):
            log.copied = head
        if rows:
            shown = " ".join(f"{row[0]}:{row[2]}" for row in rows[-8:])
            self._world.note("commits", f"{log.owner}/{log.name or log.kind} {shown}")
        for seq, at_ms, *stored in rows:
            log.records.append(record := Record(seq, at_ms, event := decode(*stored)))
            log.keys[event.key()] = record
            if seq <= log.copied:
                continue
            self._world.counts[f"event: {event.type}"] += 1
            for word in WORD.findall(stored[-1].decode()) if stored[-1] else ():
                if isinstance(event, ev.MessageReceived) and word in self.doomed:
                    del self.doomed[word], self.origins[word]  # its sender has sent it again
                repeated = self.origins.setdefault(word, log) is not log
                if repeated and isinstance(event, ev.ModelReplied) and not event.call:
                    # Erasure does not reach that: see docs/guides/erasure.md.
                    self.origins[word] = None
                    self.doomed.pop(word, None)
            require(not SECRET.search(repr(stored)), "hooks", f"{event.type} {seq} has a secret")
            if isinstance(event, NEEDS_LEASE):
                require(log.holder == process.name, "P1", f"{event.type} {seq} without the lease")
            yield from self._follow(log, process, event)

    def _follow(self, log, process, event):
        if isinstance(event, ev.ModelCalled):
            mark, effect = Mark(log, f"reply:{event.ordinal}"), event.body_hash
            if not event.call:
                require(effect not in log.answered, "P1", "an answered request is marked again")
                log.asking = effect
        elif isinstance(event, ToolStarted):
            mark = Mark(log, f"result:{event.reply}:{event.index}")
            effect = f"{log.id}-{event.reply}-{event.index}"
            require(mark.result not in log.keys, "P1", "a call with a result is marked again")
            self._require_not_known(effect, process, "started again")
        else:
            if isinstance(event, ev.ToolReturned) and event.outcome == "unknown":
                call = f"{log.id}-{event.reply}-{event.index}"
                if "process stopped" in event.text:  # and not because its turn was cancelled
                    self._require_not_known(call, process, "called unknown")
            if isinstance(event, ev.ModelReplied) and not event.call:
                log.answered.add(log.asking)
            elif isinstance(event, ContentErased):  # stubs may make two requests alike
                log.answered.clear()
            return
        self._marks[process, effect].append(mark)
        yield mark

    def sent(self, body):
        text = body.decode()
        is_private, is_question = PRIVATE in text, QUESTION in text
        kinds = (
            () if is_private else (SECRET, REPORTED) if is_question else (SECRET, REPORTED, HELD)
        )
        # A random signature may spell such a word by chance, but not as a word of its own.
        leaked = [word for kind in kinds for word in re.findall(rf"{kind.pattern}\b", text)]
        require(not leaked, "hooks", f"a request holds {leaked}")
        if is_private:  # its mark has no hash
            marks = self._marks[self._world.current, ""]
            require(marks and marks.pop(), "P4", "a private request has no mark")
        else:
            self._use(hashlib.sha256(body).hexdigest(), "P4", "a request")

    def ran(self, tool, key):
        self._world.note("runs", f"{tool} {key}")
        self._use(key, "P1", f"a call of {tool}")
        self.runs[key].append(tool)

    def returned(self, key):
        self._world.note("has the result of", key)
        self._known[key] = self._world.current

    def _require_not_known(self, key, process, fate):
        """P9: a process that has a call's result records it, whatever the store did meanwhile."""
        log, reply = self.logs[key.split("-")[0]], int(key.split("-")[1])
        asked = any(a.kind == "rerun" and a.sources[0].first == reply for a in log.events(ev.Asked))
        known = self._known.pop(key, None) is process and not asked
        require(not known, "P9", f"{key} was {fate} by the process that has its result")

    def _use(self, effect, promise, what):
        process = self._world.current
        require(
            marks := self._marks[process, effect], promise, f"{what} ran with no mark of its own"
        )
        mark = marks.pop()
        # No runtime can help a pause that falls between its last look at the lease and the effect.
        if mark.pauses == process.pauses:
            recorded = mark.result in mark.log.keys or effect in mark.log.answered
            require(not recorded, "P1", f"{what} ran after its result was recorded")

    def find(self, owner, name, kind="thread"):
        wanted = (kind, owner, name, False)
        found = (g for g in self.logs.values() if (g.kind, g.owner, g.name, g.dropped) == wanted)
        return next(found, None)

    def threads(self):
        return [log for log in self.logs.values() if log.kind == "thread" and not log.dropped]
