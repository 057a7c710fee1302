"""The reviewer's tools. What it reports stays in its own thread until the review is committed."""

import contextlib
import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, get_args

import msgspec
from msgspec import Struct, field
from msgspec.structs import asdict

from perdure.client.history import as_message_event
from perdure.components.contract.tools import READS, ComponentTool
from perdure.core import events as core
from perdure.core.component import Component, Moment, ToolRequest, Work
from perdure.core.event import Content, Event, LogBound, Record, Source, stored
from perdure.core.log import THREAD
from perdure.core.text import clip, fair_share, one_line
from perdure.core.thread import Thread
from perdure.core.tool import ToolOutcome
from perdure.documents import parsers
from perdure.documents.folders import Revision
from perdure.documents.paths import PAGE_CHARS, checked_path, hits, last_line, lines_of, page
from perdure.errors import InputError, NotFound
from perdure.project.layout import ContextLayout
from perdure.project.recommend import edits, prompts
from perdure.project.recommend.events import Diagnosis, Edit, EvidenceCited, Kind
from perdure.project.recommend.finding_index import FindingIndex, impact
from perdure.project.recommend.reconciliation import citable, fingerprint, resolve
from perdure.project.recommend.settings import RecommendSettings
from perdure.system.clock import as_datetime
from perdure.system.concurrency import in_thread

MAX_LISTED = 200  # files, and earlier findings
MAX_REFS = 100
MAX_TURN_EVENTS = 400
MAX_CHARS = {"subject": 80, "title": 160}
MAX_PROSE_CHARS = 4000
MAX_CITED_CHARS = 1500  # of each piece of an earlier finding's evidence
WARNING_STEPS = 5


@stored("SignalsShown", ignorable=True)
class SignalsShown(Event, frozen=True):
    """The reviewer was shown the signals with these references."""

    refs: tuple[str, ...]


@stored("ContextRead", ignorable=True)
class ContextRead(Event, frozen=True):
    """The reviewer read lines `first` to `last` of the file version with this `digest`."""

    digest: str
    first: int
    last: int


@stored("FindingDrafted", ignorable=True)
class FindingDrafted(Event, frozen=True):
    """The reviewer reported a problem."""

    call: tuple[int, int]  # its reply and index
    account: Content[Diagnosis | None] = None
    edits: Content[tuple[Edit, ...]] = ()
    refs: Content[tuple[str, ...]] = ()


@stored("FindingSeenGone", ignorable=True)
class FindingSeenGone(Event, frozen=True):
    """The reviewer reported that an earlier finding's problem is gone."""

    call: tuple[int, int]
    finding: str


@dataclass(frozen=True)
class ReviewContext:
    """Everything that one review may look at."""

    layout: ContextLayout
    context: Revision
    index: FindingIndex
    signals: Sequence[EvidenceCited]
    settings: RecommendSettings

    @cached_property
    def evidence(self) -> dict[str, EvidenceCited]:
        """Everything that the reviewer may cite, by reference."""
        return citable(self.index, self.signals)

    def task(self, since_ms: int, until_ms: int) -> str:
        """Return the message that starts the review of the period from `since_ms` to `until_ms`."""
        counts = Counter(signal.kind for signal in self.signals)
        files = [f"{path} ({len(data):,} bytes)" for path, data in self.context.files.items()]
        findings = [
            " | ".join([f.status, f.id, *((a.file, a.subject, a.title) if a else ["(erased)"])])
            for f in sorted(self.index.ranked(), key=lambda f: f.status == "resolved")
            for a in [f.diagnosis]
        ]
        return prompts.TASK.format(
            since=f"{as_datetime(since_ms):%Y-%m-%d %H:%M}",
            until=f"{as_datetime(until_ms):%Y-%m-%d %H:%M}",
            steps=self.settings.steps,
            counts=", ".join(f"{count} {kind}" for kind, count in counts.items()) or "none",
            files=_listed(files),
            findings=_listed(findings),
        )

    def quotable(self) -> list[tuple[str, tuple[Source, ...]]]:
        """Return every text here that may hold a user's words, with its sources."""
        texts = [(one.text, one.sources) for one in self.evidence.values()]
        for f in self.index.findings.values():
            for part, seq in ((f.diagnosis, f.diagnosis_seq), (f.edits, f.edits_seq)):
                texts += [(_plain(part), (self.index.source(seq),))] if part else []
        return texts

    def text(self, path: str) -> str:
        """Return the context file at `path` as text, or "" if there is none. It blocks."""
        return parsers.as_written(path, data) if (data := self.context.files.get(path)) else ""


class _ReviewerState(Struct):
    read: dict[str, int] = field(default_factory=dict)  # by digest, the lines read from the top
    warned: bool = False


class _Signals(Struct, forbid_unknown_fields=True):
    kind: Kind
    start: int = 1
    offset: int = 0


class _Turn(Struct, forbid_unknown_fields=True):
    reference: str


class _Read(Struct, forbid_unknown_fields=True):
    path: str
    start: int = 1


class _Search(Struct, forbid_unknown_fields=True):
    text: str


class _Known(Struct, forbid_unknown_fields=True):
    fingerprint: str


class _Report(Struct, forbid_unknown_fields=True):
    file: str
    subject: str
    title: str
    summary: str
    root_cause: str
    action: str
    evidence: list[str]
    guidance: str = ""
    edits: list[Edit] = field(default_factory=list)


class Reviewer(Component[_ReviewerState]):
    """The component that gives the reviewer its tools over `scope`, and warns it of its budget."""

    name = "reviewer"
    State = _ReviewerState

    def __init__(self, scope: ReviewContext) -> None:
        self._scope = scope
        # The model sees each user as a number, and never their name.
        self._users = {
            user: n for n, user in enumerate({e.user: 0 for e in scope.evidence.values()}, 1)
        }
        tools: list[tuple[str, str, type[Struct], Callable[..., Any]]] = [
            ("list_signals", prompts.LIST_SIGNALS, _Signals, self._signals),
            ("read_turn", prompts.READ_TURN, _Turn, self._turn),
            ("read_context", prompts.READ_CONTEXT, _Read, self._read),
            ("search_context", prompts.SEARCH_CONTEXT, _Search, self._search),
            ("open_finding", prompts.OPEN_FINDING, _Known, self._open),
            ("report_finding", prompts.REPORT_FINDING, _Report, self._report),
            ("resolve_finding", prompts.RESOLVE_FINDING, _Known, self._resolve),
        ]
        self.tools = [ComponentTool.of(*tool, READS) for tool in tools]

    def fold(self, state: _ReviewerState, record: Record, thread: Thread) -> None:
        event = record.event
        if type(event) is ContextRead:
            read = state.read.get(event.digest, 0)
            if event.first <= read + 1:
                state.read[event.digest] = max(read, event.last)
        elif type(event) is core.NoteAdded and event.reason == self.name:
            state.warned = True

    def prepare(self, state: _ReviewerState, moment: Moment) -> Work:
        steps, spent = self._scope.settings.steps, moment.thread.spent.steps
        left = steps - spent
        if state.warned or left > min(WARNING_STEPS, max(2, steps // 4)) or not spent:
            return ()
        return [core.NoteAdded(self.name, text=prompts.LAST_STEPS.format(left=left))]

    async def _signals(self, request: ToolRequest, given: _Signals) -> ToolOutcome:
        own = [one for one in self._scope.signals if one.kind == given.kind]
        first, shown, left = max(1, given.start), list[EvidenceCited](), PAGE_CHARS
        if first <= len(own) and len(self._entry(own[first - 1])) > PAGE_CHARS:
            return self._long_signal(own, first, max(0, given.offset))
        for one in own[first - 1 :]:
            left -= len(self._entry(one))
            if left < 0:
                break
            shown.append(one)
        if not shown:
            kinds = ", ".join(get_args(Kind))
            return ToolOutcome(
                f"There are {len(own)} signals of that kind. The kinds are: {kinds}."
            )
        last = first + len(shown) - 1
        more = f" Read on with start={last + 1}." if last < len(own) else ""
        text = "".join([f"[{first} to {last} of {len(own)}.{more}]", *map(self._entry, shown)])
        return ToolOutcome(text, events=(SignalsShown(tuple(one.ref for one in shown)),))

    def _long_signal(self, own: list[EvidenceCited], number: int, offset: int) -> ToolOutcome:
        """Return one page of a signal that fills more than a page."""
        one, end = own[number - 1], offset + PAGE_CHARS
        entry, more = self._entry(one), ""
        if end < len(entry):
            more = f" This one is long. Read on with start={number} and offset={end}."
        elif number < len(own):
            more = f" Read on with start={number + 1}."
        text = f"[{number} of {len(own)}.{more}]{entry[offset:end]}"
        return ToolOutcome(text, events=(SignalsShown((one.ref,)),))

    def _entry(self, one: EvidenceCited) -> str:
        who = f"user {self._users[one.user]}, {as_datetime(one.at_ms):%Y-%m-%d %H:%M}"
        return f"\n\n[{one.ref}] {one.kind}, {who}\n{one.text}"

    async def _turn(self, request: ToolRequest, given: _Turn) -> ToolOutcome:
        refs = resolve([given.reference], self._scope.evidence)
        one = self._scope.evidence[refs[0]] if refs else None
        if not (one and (log := await request.runtime.logs.find_log(THREAD, one.user, one.thread))):
            raise NotFound("That is not the reference of a signal that has a turn.")
        lines: dict[int, str] = {}
        inside = False
        for record in await request.runtime.logs.read(log.id, one.turn - 1, limit=MAX_TURN_EVENTS):
            if isinstance(event := record.event, core.TurnStarted | core.TurnEnded):
                inside = isinstance(event, core.TurnStarted) and event.turn == one.turn
            said = as_message_event(record)
            if said and (record.seq == one.turn or (inside and said.role != "user")):
                calls = [f"{call.name}({call.arguments})" for call in said.calls]
                lines[record.seq] = f"{said.role}: {' '.join([said.text, *calls]).strip()}"
        share = max(120, fair_share([len(line) for line in lines.values()], PAGE_CHARS))
        text = clip("\n".join(clip(line, share) for line in lines.values()), PAGE_CHARS)
        sources = (Source(min(lines), max(lines), log.id),)
        return ToolOutcome(text, sources, events=(LogBound(sources=sources),))

    async def _read(self, request: ToolRequest, given: _Read) -> ToolOutcome:
        path = checked_path(given.path)
        if not self._scope.layout.holds(path):
            raise NotFound(f"{path} is not part of the context, which is: {self._scope.layout}.")
        text = await in_thread(partial(self._scope.text, path))
        shown, last = page(path, text, given.start), last_line(path, text, given.start)
        read = ContextRead(_digest(path, text), given.start, last)
        return ToolOutcome(
            shown if path in self._scope.context.files else "No such file.", events=(read,)
        )

    async def _search(self, request: ToolRequest, given: _Search) -> ToolOutcome:
        def search() -> str:
            found = ""
            for path in self._scope.context.files:
                with contextlib.suppress(InputError):  # it is not text
                    for hit in hits(path, self._scope.text(path), given.text):
                        found += f"{hit}\n"
                        if len(found) > PAGE_CHARS:
                            return f"{found}[There may be more. Give a longer text.]"
            return found or "No line holds that text."

        if not given.text.strip():
            raise InputError("Give the text to look for.")
        return ToolOutcome(await in_thread(search))

    async def _open(self, request: ToolRequest, given: _Known) -> ToolOutcome:
        finding = self._scope.index.find(given.fingerprint)
        about = {
            "status": finding.status,
            "occurrences": finding.occurrences,
            "impact": finding.impact,
            **(asdict(finding.diagnosis) if finding.diagnosis else {"text": "erased"}),
            "edits": finding.edits,
            "evals with the edits": check.verdict
            if (check := finding.current_check)
            else "not run",
        }
        newest = sorted(finding.evidence.values(), key=lambda one: -one.at_ms)[:10]
        entries = (clip(self._entry(one), MAX_CITED_CHARS) for one in newest)
        return ToolOutcome(msgspec.json.encode(about).decode() + "".join(entries))

    async def _report(self, request: ToolRequest, given: _Report) -> ToolOutcome:
        scope, diagnosis = self._scope, _diagnosis(given, self._scope.context)
        id = fingerprint(diagnosis)
        known = scope.index.findings.get(id)
        if known and known.status == "dismissed":
            raise InputError("A person has dismissed this finding. Leave it.")
        if len(given.evidence) > MAX_REFS:
            raise InputError(f"Cite up to {MAX_REFS} signals.")
        changes = await in_thread(partial(edits.checked, scope.layout, given.edits, scope.context))
        cited = [scope.evidence[ref] for ref in resolve(given.evidence, scope.evidence)]
        said = f"Noted as {id}, with {len(cited)} of {len(given.evidence)} references resolved."
        if not known and impact(cited) <= scope.settings.floor:
            said += " That is too little evidence for it to be kept. Cite more, if there is more."
        drafted = FindingDrafted(
            (request.ref.reply, request.ref.index), diagnosis, changes, (*given.evidence,)
        )
        return ToolOutcome(said, events=(drafted,))

    async def _resolve(self, request: ToolRequest, given: _Known) -> ToolOutcome:
        finding = self._scope.index.find(given.fingerprint)
        if finding.status in ("dismissed", "resolved") or not finding.diagnosis:
            raise InputError(
                f"That finding is {(finding.diagnosis and finding.status) or 'erased'}."
            )
        if not self._scope.layout.holds(finding.diagnosis.file):
            raise InputError("Its file is outside the context, so only a person can close it.")
        state: _ReviewerState = next(
            state for part, state in request.moment.component_states() if part is self
        )
        path = finding.diagnosis.file
        text = await in_thread(partial(self._scope.text, path))
        if state.read.get(_digest(path, text), -1) < len(lines_of(text)):
            raise InputError(f"Read all of {path} with read_context first.")
        return ToolOutcome(
            "Noted.", events=(FindingSeenGone((request.ref.reply, request.ref.index), finding.id),)
        )


def _diagnosis(given: _Report, context: Revision) -> Diagnosis:
    texts = {name: getattr(given, name).strip() for name in Diagnosis.__struct_fields__}
    for name, text in texts.items():
        most = MAX_CHARS.get(name, MAX_PROSE_CHARS)
        if len(text) > most or not (text or name == "guidance"):
            raise InputError(f"{name} must have 1 to {most:,} characters.")
    lines = {name: one_line(texts[name], most) for name, most in MAX_CHARS.items()}
    file = checked_path(given.file)
    if file not in context.files:  # fix its letter case, or it could never be read and resolved
        file = next((path for path in context.files if path.casefold() == file.casefold()), file)
    return Diagnosis(**texts | lines | {"file": file})


def _digest(path: str, text: str) -> str:
    return hashlib.sha256(f"{path}\0{text}".encode()).hexdigest()[:16]


def _listed(lines: Sequence[str]) -> str:
    more = [f"and {len(lines) - MAX_LISTED:,} more"] if len(lines) > MAX_LISTED else []
    return "\n".join([*lines[:MAX_LISTED], *more]) or "none"


def _plain(part: Diagnosis | tuple[Edit, ...]) -> str:
    structs = part if isinstance(part, tuple) else (part,)
    return "\n".join(text for one in structs for text in asdict(one).values())
