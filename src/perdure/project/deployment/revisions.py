"""Keeps the revisions of a project's context as one log in the store.

A revision is one event, which names only the files that changed, so every process on the store
swaps at that append and none sees half of it. One that no turn could run on is recorded as refused,
and the last good one goes on.
"""

import copy
import hashlib
from collections.abc import Awaitable, Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Self

from msgspec import Struct

from perdure.core.event import ERASED, Content, Event, Record, stored
from perdure.core.log import PROJECT, LogInfo, Logs
from perdure.core.text import clean
from perdure.documents.folders import Revision
from perdure.errors import ConfigError, Conflict, InputError, NotFound
from perdure.project.deployment.settings import deploy_settings
from perdure.project.project import Project
from perdure.store.aggregate import Aggregate, LogName, LogState
from perdure.system.clock import as_datetime
from perdure.system.concurrency import in_thread

KIND = "revisions"


@stored("RevisionDeployed")
class RevisionDeployed(Event, frozen=True):
    """A revision became the running one. It came from `commit`, an upload or a restore."""

    digest: str  # the version of the whole context
    written: dict[str, str]  # the object of each path that is new or changed
    removed: tuple[str, ...] = ()
    commit: str = ""
    restores: int | None = None
    by: Content[str] = ""

    def objects(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.written.values()))


@stored("RevisionRefused")
class RevisionRefused(Event, frozen=True):
    """A commit or an upload was refused, since no turn could run on it."""

    commit: str = ""
    by: Content[str] = ""
    problem: Content[str] = ERASED


@stored("RevisionKept")
class RevisionKept(Event, frozen=True):
    """The running revision was offered again after a refusal, which clears that refusal."""


@stored("BranchSeen")
class BranchSeen(Event, frozen=True):
    """The branch is at `commit`. `place` is a hash of where that was read, and for which layout."""

    commit: str
    committed_s: int
    place: str


@stored("FollowingChanged")
class FollowingChanged(Event, frozen=True):
    """The branch cannot be read because of `problem`. If that is empty, it can be read again."""

    problem: Content[str] = ""


class Changes(Struct, frozen=True):
    """The paths that differ between two revisions."""

    added: list[str]
    changed: list[str]
    removed: list[str]

    @classmethod
    def between(cls, old: Mapping[str, str], new: Mapping[str, str]) -> "Changes":
        """Compare the revisions `old` and `new`, each given as digests by path."""
        changed = sorted(path for path in old.keys() & new.keys() if old[path] != new[path])
        return cls(sorted(new.keys() - old.keys()), changed, sorted(old.keys() - new.keys()))

    def __bool__(self) -> bool:
        return bool(self.added or self.changed or self.removed)

    def listed(self) -> list[tuple[str, str]]:
        """Return each path with "added", "changed" or "removed"."""
        return sorted((path, how) for how in self.__struct_fields__ for path in getattr(self, how))


class Deployed(Struct, frozen=True):
    """A revision. It came from `commit`, or from an upload, or it `restores` an earlier one."""

    number: int
    at: datetime
    version: str
    commit: str | None
    restores: int | None
    by: str | None
    changes: Changes

    def origin(self) -> str:
        """Say where the revision came from, as a phrase."""
        how = f"a return to revision {self.restores}" if self.restores else "an upload"
        by = f" by {self.by}" if self.by else ""
        return f"commit {self.commit[:12]}" if self.commit else how + by


class Refusal(Struct, frozen=True):
    """A commit or an upload that was refused, and why."""

    at: datetime
    commit: str | None
    by: str | None
    problem: str

    def subject(self) -> str:
        """Name what was refused, as the start of a sentence."""
        by = f" by {self.by}" if self.by else ""
        return f"The commit {self.commit[:12]}" if self.commit else f"An upload{by}"


class Trouble(Struct, frozen=True):
    """Why the branch cannot be read, and since when."""

    since: datetime
    problem: str


class Status(Struct, frozen=True):
    """The state of a deployment. If no revision is `running`, turns read the folder.

    `refusal` is set while the latest offer is a refused one, and `trouble` while the branch cannot
    be read.
    """

    branch: str | None
    takes_uploads: bool
    running: Deployed | None
    refusal: Refusal | None
    trouble: Trouble | None


class Outcome(Struct, frozen=True):
    """What an upload changes, and the revision that is `running` afterwards."""

    changes: Changes
    running: Deployed | None


class RevisionHistory(LogState):
    """A project's revisions and refusals. One that has been loaded never changes afterwards."""

    def __init__(self, log: str = "", owner: str = PROJECT) -> None:
        super().__init__(log, owner)
        self.revisions: list[Deployed] = []
        self.entries: list[Deployed | Refusal] = []
        self.refusal: Refusal | None = None
        self.trouble: Trouble | None = None
        self.tip: BranchSeen | None = None
        self.places: set[str] = set()  # the copies of the branch seen at the tip
        self.commits: set[str] = set()  # every commit that has been the tip
        self.objects: dict[str, str] = {}  # of the latest revision, by path
        self._events: list[RevisionDeployed] = []

    def writable(self) -> Self:
        """Return a copy, since a follower reads its history from other threads."""
        new = copy.copy(self)
        new.revisions, new.entries = [*self.revisions], [*self.entries]
        new.commits, new._events = {*self.commits}, [*self._events]
        return new

    def apply(self, record: Record) -> None:
        at = as_datetime(record.at_ms)
        match event := record.event:
            case RevisionDeployed():
                old, self.objects = self.objects, _applied(self.objects, event)
                self._events.append(event)
                origin = (event.commit or None, event.restores, event.by or None)
                changes = Changes.between(old, self.objects)
                made = Deployed(len(self._events), at, event.digest, *origin, changes)
                self.revisions.append(made)
                self.entries.append(made)
                self.refusal = None
                self.tip = self.tip if event.commit else None
            case RevisionRefused():
                self.refusal = Refusal(at, event.commit or None, event.by or None, event.problem)
                self.entries.append(self.refusal)
            case RevisionKept():
                self.refusal = None
            case BranchSeen():
                same = self.tip and self.tip.commit == event.commit
                self.tip, self.places = event, {event.place, *(self.places if same else ())}
                self.commits.add(event.commit)
            case FollowingChanged():
                self.trouble = Trouble(at, event.problem) if event.problem else None

    @property
    def running(self) -> Deployed | None:
        """The latest revision, if there is one."""
        return self.revisions[-1] if self.revisions else None

    def objects_of(self, number: int) -> dict[str, str]:
        """Return the digest of each file of the revision `number`, by path."""
        if not 0 <= number <= len(self._events):
            raise NotFound(f"There is no revision {number}. There are {len(self._events)}.")
        objects: dict[str, str] = {}
        for event in self._events[:number]:
            objects = _applied(objects, event)
        return objects

    def status(self, project: Project) -> Status:
        """Return the state of the deployment under `project`'s settings."""
        if (settings := deploy_settings(project)) is None:
            return Status(None, False, None, None, None)
        trouble = self.trouble if settings.branch else None
        return Status(settings.branch, not settings.branch, self.running, self.refusal, trouble)

    async def accept_events(
        self,
        logs: Logs,
        revision: Revision,
        *,
        commit: str = "",
        by: str = "",
        restores: int | None = None,
    ) -> list[Event]:
        """Store the new files of a checked `revision`, and return the events that deploy it.

        Args:
            commit: The commit that it comes from, if any.
            by: The user who uploaded it, if any.
            restores: The number of the revision that it returns to, if any.
        """
        old, new = self.objects, await in_thread(partial(_digests, revision))
        if self.revisions and new == old:
            return [RevisionKept()] if self.refusal else []
        log = (await logs.open_log(KIND, PROJECT, "")).id
        paths = [path for path, digest in new.items() if old.get(path) != digest]
        written = {path: await logs.put_object(revision.files[path], log) for path in paths}
        version = await in_thread(lambda: revision.version)
        removed = tuple(sorted(old.keys() - new.keys()))
        return [RevisionDeployed(version, written, removed, commit, restores, by)]

    def refuse_events(self, error: ConfigError, *, commit: str = "", by: str = "") -> list[Event]:
        """Return the events that record `error` for a `commit` or an upload `by` a user, if new."""
        last, problem = self.refusal, clean(str(error))
        known = last and (last.commit or "", last.problem) == (commit, problem)
        return [] if known else [RevisionRefused(commit, by, problem)]

    def what_runs(self) -> str:
        """Return a sentence that says which context turns get now."""
        last = self.running
        return f"Revision {last.number} goes on running." if last else "Turns read the folder."


def aggregate(logs: Logs) -> Aggregate[RevisionHistory]:
    """Return the aggregate through which the log of revisions is read and changed."""
    return Aggregate(logs, RevisionHistory, LogName(KIND, PROJECT))


async def read_revisions(logs: Logs) -> RevisionHistory:
    """Return the project's current history of revisions."""
    return await aggregate(logs).load()


class RevisionLoader:
    """Holds the files of the running revision, so that a turn fetches only those that changed."""

    def __init__(self) -> None:
        self._seen: LogInfo | None = None
        self._objects: dict[str, str] = {}
        self._revision: Revision | None = None

    async def latest(self, logs: Logs) -> Revision | None:
        """Return the running revision, if there is one. An unchanged log costs one query."""
        log = await logs.find_log(KIND, PROJECT, "")
        if log is None:
            return None
        if log == self._seen:
            return self._revision
        history = await aggregate(logs).load(log)
        wanted, held, revision = history.objects, self._objects, self._revision
        if not history.revisions:
            revision = None
        elif revision is None or wanted != held:
            files = revision.files if revision else {}
            same = {p: files[p] for p, digest in wanted.items() if held.get(p) == digest}
            new = {p: await logs.get_object(d) for p, d in wanted.items() if p not in same}
            revision = Revision(same | new)
        self._seen, self._objects, self._revision = log, wanted, revision
        return revision


def revision_loader(project: Project) -> Callable[[Logs], Awaitable[Revision | None]] | None:
    """Return the function that gives each turn its revision, or None without [deploy]."""
    return RevisionLoader().latest if deploy_settings(project) else None


async def running(project: Project, logs: Logs) -> Revision:
    """Return the context that a served turn of `project` would get now."""
    current = revision_loader(project)
    return (current and await current(logs)) or await in_thread(project._layout.read)


def require_uploads(project: Project) -> None:
    """Raise Conflict unless `project`'s server takes uploads."""
    if (settings := deploy_settings(project)) is None:
        raise Conflict(
            "The server reads its context from its folder. To take uploads, add an empty [deploy] "
            "table to its perdure.toml, and restart it."
        )
    if settings.branch:
        raise Conflict(
            f"The server follows the branch {settings.branch}, so commit the change there. To take "
            "uploads, remove branch from [deploy] in its perdure.toml, and restart it."
        )


async def upload(
    project: Project,
    logs: Logs,
    files: Mapping[str, bytes],
    by: str = "",
    dry_run: bool = False,
    *,
    restores: int | None = None,
) -> Outcome:
    """Make `files` the running context. Raise InputError if no turn could run on them.

    Args:
        by: The user who uploads.
        dry_run: Only check the files and report the changes.
        restores: The number of the revision that these files are from, if any.
    """
    require_uploads(project)
    try:
        revision = await in_thread(partial(project._layout.checked, files))
    except ConfigError as error:
        refuse = partial(RevisionHistory.refuse_events, error=error, by=by)
        history = (await aggregate(logs).update(lambda now: [] if dry_run else refuse(now))).state
        raise InputError(f"The context is refused: {error} {history.what_runs()}") from None
    new = await in_thread(partial(_digests, revision))
    old: Mapping[str, str] = {}

    async def decide(history: RevisionHistory) -> list[Event]:
        nonlocal old
        old = history.objects
        return (
            [] if dry_run else await history.accept_events(logs, revision, by=by, restores=restores)
        )

    result = await aggregate(logs).update(decide)
    return Outcome(Changes.between(old, new), result.state.running)


async def restore(
    project: Project, logs: Logs, number: int, by: str = "", dry_run: bool = False
) -> Outcome:
    """Deploy the files of the revision `number` again. `by` and `dry_run` are as in `upload`."""
    require_uploads(project)
    objects = (await read_revisions(logs)).objects_of(number)
    files = {path: await logs.get_object(digest) for path, digest in objects.items()}
    return await upload(project, logs, files, by, dry_run, restores=number)


def _digests(revision: Revision) -> dict[str, str]:
    return {path: hashlib.sha256(data).hexdigest() for path, data in revision.files.items()}


def _applied(objects: Mapping[str, str], event: RevisionDeployed) -> dict[str, str]:
    removed = set(event.removed)
    return {path: d for path, d in objects.items() if path not in removed} | event.written
