"""The events that `agent.stream` yields, and how a turn's records and live text become them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from perdure.client.history import ToolCalled
from perdure.components.plan import PlanItem, PlanUpdated
from perdure.core import events as ev
from perdure.core import exact_json
from perdure.core.events import OutputRejected
from perdure.core.output import PartialAnswerReader
from perdure.core.provider_tools import ProviderCall
from perdure.core.request import ToolCall
from perdure.core.tool import Progress
from perdure.core.turn import Delay
from perdure.runtime.outcomes import ParkedTurn
from perdure.runtime.session import TurnItem
from perdure.runtime.subscription import ChildItem, LiveText
from perdure.visibility.calls import outcome_of


@dataclass(frozen=True, slots=True)
class TextDelta:
    """The next piece of a reply's text."""

    text: str


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    """The next piece of the model's reasoning."""

    text: str


@dataclass(frozen=True, slots=True)
class PartialOutput:
    """The part of a typed answer that has been written and is valid. It replaces the one before.

    `data` is that part as plain JSON data. `output` is the same as the `output=` type, without an
    unfinished last item of a list. It is None while a required field is still to come.
    """

    output: Any
    data: Any


@dataclass(frozen=True, slots=True)
class ToolProgress:
    """How far the running call `id` has come: in words, and as `done` out of `total` if known."""

    id: str
    tool: str
    message: str
    done: float | None
    total: float | None


@dataclass(frozen=True, slots=True)
class ToolResult:
    """The result of the call `id`. If `error` is true, `text` says what went wrong."""

    id: str
    tool: str
    text: str
    error: bool
    outcome: ev.Outcome = ""
    """Why the call has an error result although its tool did not fail, such as "denied"."""


@dataclass(frozen=True, slots=True)
class PlanChanged:
    """The model replaced its plan with these items."""

    items: tuple[PlanItem, ...]


@dataclass(frozen=True, slots=True)
class AttemptDiscarded:
    """The text, reasoning and partial output since the last step are no answer, so drop them."""

    cause: str
    detail: str


@dataclass(frozen=True, slots=True)
class Compacting:
    """The turn is waiting for a summary of earlier history."""


@dataclass(frozen=True, slots=True)
class Compacted:
    """Earlier history left the model's view. `summarised` is false if no summary was written."""

    summarised: bool


@dataclass(frozen=True, slots=True)
class ChildEvent:
    """Something that the child `agent` did, in its own `thread`, for the call `id`."""

    id: str
    agent: str
    thread: str
    event: "StreamEvent"


StreamEvent = (
    TextDelta
    | ReasoningDelta
    | PartialOutput
    | ToolCalled
    | ProviderCall
    | ToolProgress
    | ToolResult
    | PlanChanged
    | AttemptDiscarded
    | Compacting
    | Compacted
    | ChildEvent
)


class StreamEncoder:
    """Turns what a subscription yields into the stream events of one turn.

    Any part of a reply that did not arrive live is given when the reply is recorded.
    `new_reader` returns a reader of the partial output in one reply, if the answer is typed.
    """

    def __init__(
        self, turn: int, new_reader: Callable[[], PartialAnswerReader | None] = lambda: None
    ) -> None:
        self._new_reader = new_reader
        self._reader: PartialAnswerReader | None = None
        self._turn = turn  # a turn's id is the position of its message in the log
        self._in_turn = False  # whether the records have reached that turn
        self._request_open = False  # a request was sent and has no outcome yet
        self._chars_given = {"text": 0, "reasoning": 0}
        self._calls: list[ToolCall] = []
        self._children: dict[int, StreamEncoder] = {}

    def encode(self, item: TurnItem) -> list[StreamEvent]:
        if isinstance(item, ParkedTurn | Delay):
            return []
        if isinstance(item, ChildItem):
            return self._encode_child(item)
        if isinstance(item, LiveText):
            if not self._request_open:
                return []
            self._chars_given[item.channel] += len(item.text)
            if item.channel == "reasoning":
                return [ReasoningDelta(item.text)]
            return [TextDelta(item.text), *self._partial_output(item.text)]
        if isinstance(item, Progress):
            if not (self._in_turn and item.call.index < len(self._calls)):
                return []
            call = self._calls[item.call.index]
            return [ToolProgress(call.id, call.name, item.message, item.done, item.total)]
        event = item.event
        if isinstance(event, ev.TurnStarted):
            self._in_turn = event.turn == self._turn
        elif isinstance(event, ev.TurnJoined):  # a steering message shares the open turn's stream
            self._in_turn = self._in_turn or event.message == self._turn
        if not self._in_turn:
            return []
        match event:
            case ev.ModelCalled(call=ev.MAIN_CALL):
                discarded = self._discard("crash", "The process stopped in mid-reply.")
                self._request_open, self._chars_given = True, {"text": 0, "reasoning": 0}
                self._reader = self._new_reader()
                return discarded
            case ev.ReplyHeld():
                self._reader = None
            case ev.ModelFailed(call=ev.MAIN_CALL):
                self._request_open = False
                return [AttemptDiscarded(event.cause, event.detail)]
            case ev.ModelInterrupted(call=ev.MAIN_CALL):
                return self._discard("interrupted", "The request was stopped.")
            case ev.ModelReplied(call=ev.MAIN_CALL):
                return self._encode_reply(event)
            case ev.NestedCallMade() if event.index == len(self._calls):
                self._calls.append(call := event.call())
                parent = self._calls[event.parent].id
                return [ToolCalled(call.id, call.name, exact_json.loads(call.arguments), parent)]
            case PlanUpdated():
                return [PlanChanged(event.items)]
            case ev.ToolReturned() if event.index < len(self._calls):
                call = self._calls[event.index]
                return [ToolResult(call.id, call.name, event.text, event.error, outcome_of(event))]
            case OutputRejected():
                return [AttemptDiscarded("output_rejected", "; ".join(event.errors))]
            case ev.SideCallOpened(purpose="summary"):
                return [Compacting()]
            case ev.PrefixCut():
                return [Compacted(event.reason != "no summary")]
        return []

    def _encode_child(self, item: ChildItem) -> list[StreamEvent]:
        child = item.child
        if not (self._in_turn and child.index < len(self._calls)):
            return []
        # A child's task is the first event of its log, so its turn's id is 1.
        events = self._children.setdefault(child.index, StreamEncoder(1)).encode(item.item)
        return [
            ChildEvent(self._calls[child.index].id, child.agent, child.thread, e) for e in events
        ]

    def _partial_output(self, text: str, *, is_last: bool = False) -> list[StreamEvent]:
        answer = self._reader and self._reader.add(text, is_last=is_last)
        return [PartialOutput(answer.output, answer.data)] if answer else []

    def _discard(self, cause: str, detail: str) -> list[StreamEvent]:
        """Close the open request. If any of its text was streamed, tell the caller to drop it."""
        streamed = self._request_open and any(self._chars_given.values())
        self._request_open = False
        return [AttemptDiscarded(cause, detail)] if streamed else []

    def _encode_reply(self, event: ev.ModelReplied) -> list[StreamEvent]:
        self._request_open, self._calls, self._children = False, [*event.calls], {}
        events: list[StreamEvent] = []
        if event.hidden:
            event = replace(event, text="", reasoning="")
        if reasoning := event.reasoning[self._chars_given["reasoning"] :]:
            events.append(ReasoningDelta(reasoning))
        if text := event.text[self._chars_given["text"] :]:
            events.append(TextDelta(text))
        if not event.calls:
            events += self._partial_output(text, is_last=True)
        events += event.provider_calls
        return events + [
            ToolCalled(c.id, c.name, exact_json.loads(c.arguments)) for c in event.calls
        ]
