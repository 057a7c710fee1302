"""The updates that a client receives about a thread, built from the log's private events.

These classes are public: their names are the `type` on the wire, and their docstrings are in the
OpenAPI document. That is why several share a name with the event in `core/events/` behind them.

An update is `Live`, or stands for one record of the log and has its position `seq`. A turn is
named by its message's position, and a call by its reply's position and its index, as in "12-0". The
records must have come through a `Viewer`, which removes what the client may not see.
"""

from datetime import datetime
from typing import Any, Literal, get_args

from msgspec import Struct

from perdure.client.history import given_id
from perdure.client.pending import Pending, pending_items
from perdure.components.compaction.events import SummaryRefused
from perdure.components.feedback import FeedbackGiven, Rating
from perdure.components.memory.events import ExtractionFinished
from perdure.components.plan import PlanItem, PlanUpdated
from perdure.components.sql.component import ResultShown
from perdure.components.suggestions import Suggested
from perdure.components.titles import Titled
from perdure.core import events as ev
from perdure.core import exact_json
from perdure.core.event import ContentErased, Record
from perdure.core.events import OutputRejected
from perdure.core.events.common import ERASED_FILE
from perdure.core.log import LogInfo
from perdure.core.provider_tools import ProviderCall, WebPage
from perdure.core.request import File, ToolCall
from perdure.core.usage import Usage
from perdure.runtime import children
from perdure.system.clock import as_datetime
from perdure.visibility.calls import asked_call, edited_arguments, outcome_of

_SUMMARY = "summary:"  # starts the key of a side call for a summary


def _tag(name: str) -> str:
    return "".join(f"_{c.lower()}" if c.isupper() else c for c in name).lstrip("_")


class Delta(Struct, tag=_tag):
    """The next piece of the reply under way. A `reply` then has the whole, or it is `discarded`."""

    channel: Literal["text", "reasoning"]
    text: str


class PartialOutput(Struct, tag=_tag):
    """The valid part of a typed answer that is being written. It replaces the one before.

    It is void after the next `reply`, `discarded` or `request_sent`.
    """

    output: Any


class ToolProgress(Struct, tag=_tag):
    """How far a running call has come: in words, and as `done` out of `total` where known."""

    call: str
    message: str
    done: float | None
    total: float | None


Live = Delta | PartialOutput | ToolProgress  # these are not stored


class Recorded(Struct, tag=_tag):
    seq: int
    at: datetime


class Attached(Struct):
    """One that is `removed` only keeps its place, so that the others keep their numbers."""

    name: str
    media_type: str
    size: int
    removed: bool = False


class Call(Struct):
    id: str
    tool: str
    arguments: dict[str, Any]


class UserMessage(Recorded):
    """An `imported` one starts no turn."""

    message_id: str | None
    text: str
    attachments: list[Attached]
    imported: bool = False


class TurnStarted(Recorded):
    turn: int


class TurnJoined(Recorded):
    """The message at position `message` steers the turn."""

    turn: int
    message: int


class RequestSent(Recorded):
    """The conversation's next request. Deltas of an earlier one that has no `reply` are void."""

    number: int
    model: str
    tokens: int
    window: int | None


class Reply(Recorded):
    text: str
    reasoning: str
    calls: list[Call]
    usage: Usage
    provider_calls: tuple[ProviderCall, ...] = ()
    cited_pages: tuple[WebPage, ...] = ()


class Discarded(Recorded):
    """The deltas since the last request, or a reply that failed its checks, are no answer.

    With `retry_at`, the turn stays open and waits for the model, which is asked again at that time.
    """

    cause: str
    detail: str
    partial: str = ""
    retry_at: datetime | None = None


class ToolResult(Recorded):
    """Of a long result, `text` is a clip. An imported one has no `call`, and follows in order.

    `outcome` says why the call has an error result although its tool did not fail.
    """

    call: str | None
    text: str
    error: bool
    attachments: list[Attached]
    outcome: ev.Outcome = ""


class NestedCall(Recorded):
    """The program of the call `parent` made a call. Its `tool_result` follows, as for any other."""

    parent: str
    call: Call


class PlanChanged(Recorded):
    """The model replaced its plan with these items."""

    items: tuple[PlanItem, ...]


class QueryRan(Recorded):
    """The next `tool_result` is a preview of this result."""

    result: str


class ChildStarted(Recorded):
    """The child's own thread has events too."""

    call: str
    agent: str
    thread: str


class HandedOff(Recorded):
    """`agent` has the thread, once the other calls of this step have their results."""

    agent: str


class Asked(Recorded):
    pending: Pending


class Decided(Recorded):
    """`arguments` were approved in place of those of the call. A child's ask names no `call`."""

    id: str
    verdict: Literal["answer", "approve", "deny", "expired"]
    text: str
    by: str
    call: str | None = None
    arguments: dict[str, Any] | None = None


class Waiting(Recorded):
    turn: int


class Compacting(Recorded):
    """With `retry_at`, the summary waits for its model, which is asked again at that time."""

    retry_at: datetime | None = None


class Compacted(Recorded):
    summary: str


class NotCompacted(Recorded):
    """No summary came of it, and the history stays as it was."""

    cause: str


class Cancelling(Recorded):
    """A message that is still queued ends, as cancelled, only when its turn comes."""

    turn: int


class TurnEnded(Recorded):
    """`output` is the answer as JSON, if the agent's output is typed. `agent` has the thread."""

    turn: int
    status: Literal["completed", "cancelled", "closed"]
    usage: Usage
    output: Any = None
    agent: str = ""


class TurnDelayed(Recorded):
    """The turn waits out an outage. It stays open, and is tried again at `retry_at`."""

    turn: int
    cause: str
    detail: str
    retry_at: datetime


class TurnFailed(Recorded):
    turn: int
    cause: str
    detail: str


class TurnResumed(Recorded):
    turn: int


class Suggestions(Recorded):
    turn: int
    questions: tuple[str, ...]


class MemoriesChanged(Recorded):
    turn: int
    memories: tuple[str, ...]


class Rated(Recorded):
    turn: int
    rating: Rating | None
    comment: str


class Renamed(Recorded):
    title: str


class Rewound(Recorded):
    """An edit has superseded the messages in `also`, and all from position `first` on."""

    first: int
    also: tuple[int, ...]


class Forked(Recorded):
    """All before this is a copy, and its unanswered messages are dropped."""


class Erased(Recorded):
    """Earlier events have lost content. Drop what you kept of them, and read from the start."""


KINDS: tuple[type[Live | Recorded], ...] = (*get_args(Live), *Recorded.__subclasses__())


def name_of(update: Live | Recorded) -> str:
    return str(update.__struct_config__.tag)


def update_for(record: Record, log: LogInfo) -> Recorded | None:
    """Return the update for a record, or None if the record is internal to the runtime."""
    seq, at = record.seq, as_datetime(record.at_ms)
    match event := record.event:
        case ev.MessageReceived():
            return UserMessage(seq, at, event.id, event.text, _attached(event.files))
        case ev.MessageImported():
            return _imported(seq, as_datetime(event.said_ms) if event.said_ms else at, event)
        case ev.TurnStarted():
            return TurnStarted(seq, at, event.turn)
        case ev.TurnJoined():
            return TurnJoined(seq, at, event.turn, event.message)
        case ev.ModelCalled(call=ev.MAIN_CALL):
            return RequestSent(seq, at, event.ordinal, event.model, event.tokens, event.window)
        case ev.ModelReplied(call=ev.MAIN_CALL):
            calls = _calls(seq, event.calls, event.call_count)
            return Reply(
                seq,
                at,
                event.text,
                event.reasoning,
                calls,
                event.usage,
                event.provider_calls,
                event.cited_pages,
            )
        case ev.ModelFailed(call=ev.MAIN_CALL):
            return Discarded(seq, at, event.cause, event.detail, event.partial, _retry_at(record))
        case ev.ModelFailed(then="retry") if event.call.startswith(_SUMMARY):
            return Compacting(seq, at, _retry_at(record))
        case ev.ModelCalled() if event.retry and event.call.startswith(_SUMMARY):
            return Compacting(seq, at)
        case ev.ModelInterrupted(call=ev.MAIN_CALL):
            return Discarded(seq, at, "interrupted", "The request was stopped.", event.partial)
        case OutputRejected():
            return Discarded(seq, at, "output_rejected", "; ".join(event.errors))
        case ev.ToolReturned():
            call, files = f"{event.reply}-{event.index}", _attached(event.files)
            return ToolResult(seq, at, call, event.text, event.error, files, outcome_of(event))
        case ev.NestedCallMade():
            made = Call(
                f"{event.reply}-{event.index}", event.tool, exact_json.loads(event.arguments)
            )
            return NestedCall(seq, at, f"{event.reply}-{event.parent}", made)
        case PlanUpdated():
            return PlanChanged(seq, at, event.items)
        case ResultShown():
            return QueryRan(seq, at, event.id)
        case children.ChildStarted():
            return ChildStarted(seq, at, f"{event.reply}-{event.index}", event.agent, event.thread)
        case ev.HandedOff():
            return HandedOff(seq, at, event.agent)
        case ev.Asked():
            return Asked(seq, at, *pending_items([event], log))
        case ev.Answered():
            return _decided(seq, at, event)
        case ev.TurnParked():
            return Waiting(seq, at, event.turn)
        case ev.SideCallOpened(purpose="summary"):
            return Compacting(seq, at)
        case ev.PrefixCut():
            return Compacted(seq, at, event.summary)
        case SummaryRefused():
            return NotCompacted(seq, at, event.cause)
        case ev.CancelRequested():
            return Cancelling(seq, at, event.turn)
        case ev.TurnEnded():
            output = exact_json.loads(event.value or "null")
            return TurnEnded(
                seq, at, event.turn, event.status, event.usage, output, event.agent or log.agent
            )
        case ev.TurnDelayed():
            retry_at = as_datetime(event.due_ms)
            return TurnDelayed(seq, at, event.turn, event.cause, event.detail, retry_at)
        case ev.TurnFailed():
            return TurnFailed(seq, at, event.turn, event.cause, event.detail)
        case ev.TurnResumed():
            return TurnResumed(seq, at, event.turn)
        case Suggested():
            return Suggestions(seq, at, event.turn, event.questions)
        case ExtractionFinished() if event.changed:
            return MemoriesChanged(seq, at, event.messages[-1], event.changed)
        case FeedbackGiven():
            return Rated(seq, at, event.turn, event.rating, event.comment)
        case Titled() if event.title:
            return Renamed(seq, at, event.title)
        case ev.Rewound():
            return Rewound(seq, at, event.first, event.also)
        case ev.Forked():
            return Forked(seq, at)
        case ContentErased():
            return Erased(seq, at)
    return None


def _retry_at(record: Record) -> datetime | None:
    failed = record.event
    waits = isinstance(failed, ev.ModelFailed) and failed.then == "retry" and failed.due_ms
    return as_datetime(waits) if waits else None


def _decided(seq: int, at: datetime, given: ev.Answered) -> Decided:
    call = f"{place[0]}-{place[1]}" if (place := asked_call(given.ask)) else None
    edited = edited_arguments(given)
    return Decided(seq, at, given.ask, given.verdict, given.text, given.by, call, edited)


def _imported(seq: int, at: datetime, said: ev.MessageImported) -> Recorded | None:
    if said.role == "user":
        return UserMessage(seq, at, given_id(said), said.text, _attached(said.files), True)
    if said.role == "assistant":
        return Reply(seq, at, said.text, "", _calls(seq, said.calls, said.call_count), Usage())
    result = ToolResult(seq, at, None, said.text, said.error, _attached(said.files))
    return result if said.role == "tool" else None


def _attached(files: tuple[File, ...]) -> list[Attached]:
    return [Attached(file.name, file.media_type, file.size, file == ERASED_FILE) for file in files]


def _calls(seq: int, calls: tuple[ToolCall, ...], count: int) -> list[Call]:
    made = calls or (ToolCall("", "erased"),) * count
    return [
        Call(f"{seq}-{n}", call.name, exact_json.loads(call.arguments))
        for n, call in enumerate(made)
    ]
