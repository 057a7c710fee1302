"""Encodes a turn's records and streamed text as AG-UI events.

Every id derives from the log, so a run that is made again names the same messages and calls.
"""

from collections.abc import Iterator

from perdure.components.plan import PlanUpdated
from perdure.core import events as ev
from perdure.core.event import Record
from perdure.core.events import OutputRejected
from perdure.core.events.common import ERASED_FILE
from perdure.core.log import LogInfo
from perdure.core.tool import Progress
from perdure.core.usage import Usage
from perdure.models.providers import IMAGES
from perdure.runtime.subscription import LiveText
from perdure.server.ag_ui.client_messages import ClientMessages, Role
from perdure.server.ag_ui.request import ContentPart, Json, PartSource, RunMessage
from perdure.server.previews import AnswerPreview
from perdure.server.routing import segment
from perdure.system.clock import as_datetime, now_ms
from perdure.visibility.calls import asked_call, edited_arguments
from perdure.visibility.viewer import Viewer

RETRYING = "perdure.retrying"
PARTIAL_OUTPUT = "perdure.partial_output"
TOOL_PROGRESS = "perdure.tool_progress"
PLAN = "perdure.plan"
HANDED_OFF = "perdure.handed_off"
PROVIDER_TOOLS = "perdure.provider_tools"


def wire_id(log: LogInfo, *place: object) -> str:
    """Return the AG-UI id of the message or call at a position in the log."""
    return "-".join(map(str, (log.id[:12], *place)))


class EventEncoder:
    """Turns the records of one run into events for a client that holds the messages `held`.

    The client has seen everything up to position `since`, in the run that this one resumes.
    """

    def __init__(
        self, log: LogInfo, held: list[RunMessage], since: int, base: str, *, end_user: bool
    ) -> None:
        self._log, self._since, self._base = log, since, base
        self._end_user = end_user
        self._viewer = Viewer(end_user=end_user)
        self._messages = ClientMessages(held)
        self._turn, self._begun = 0, False
        self._mark = 0  # the position of the last request
        self._answered = True  # whether that request has a reply, or was discarded
        self._awaited = 0  # the ordinal of the turn's last request, which may be for a summary
        self._written = {"text": 0, "reasoning": 0}
        self._has_preview = False  # whether the client holds a partial output
        self._models: dict[int, str] = {}  # by a request's ordinal
        self._spent: dict[str, Usage] = {}  # by model

    def begin(self, turn: int) -> None:
        self._turn, self._begun = turn, False
        self._viewer = Viewer(end_user=self._end_user)

    async def partial_output(self, preview: AnswerPreview, piece: LiveText) -> list[Json]:
        """Return the event for the valid part of a typed answer, if `piece` adds to that."""
        if not (self._begun and (answer := await preview.add(self._viewer, [piece]))):
            return []
        self._has_preview = True
        return [{"type": "CUSTOM", "name": PARTIAL_OUTPUT, "value": {"output": answer.data}}]

    def encode(self, item: Record | LiveText | Progress) -> Iterator[Json]:
        if isinstance(item, Progress):
            if self._begun:
                id = wire_id(self._log, item.call.reply, item.call.index)
                value = {"message": item.message, "done": item.done, "total": item.total}
                yield {"type": "CUSTOM", "name": TOOL_PROGRESS, "value": {"toolCallId": id} | value}
        elif isinstance(item, LiveText):
            if self._begun and not (self._answered or self._viewer.checked):
                start = self._written[item.channel]
                self._written[item.channel] += len(item.text)
                yield from self._messages.write(*self._message(item.channel), item.text, start)
        elif isinstance(event := item.event, ev.TurnStarted):
            self._begun = event.turn == self._turn
        elif isinstance(event, ev.TurnJoined):
            self._begun = self._begun or event.message == self._turn
        elif self._begun:
            if item.seq > self._since:
                self._count(item)
            yield from self._shown(self._viewer.feed(item))

    def end(self, partial: str) -> Iterator[Json]:
        """Finish a turn. `partial` is what the model had written when it was cancelled."""
        yield from self._shown(self._viewer.flush())
        yield from self._end_request("" if self._viewer.checked else partial)

    def _shown(self, records: list[Record]) -> Iterator[Json]:
        for record in records:
            if record.seq > self._since:
                yield from self._recorded(record)

    def _end_request(self, partial: str = "") -> Iterator[Json]:
        """Close the last request. If it got no reply, its text is withdrawn, except `partial`."""
        if partial and not self._answered:
            yield from self._messages.set_text(*self._message("text"), partial)
        elif not self._answered:
            yield from self._discard()
        self._answered = True
        yield from self._messages.close()

    def usage(self) -> list[Json]:
        return [_tokens(model, usage) for model, usage in self._spent.items()]

    def _recorded(self, record: Record) -> Iterator[Json]:
        messages, log = self._messages, self._log
        if isinstance(record.event, ev.ModelCalled) and record.event.turn:
            self._awaited = record.event.ordinal
        match event := record.event:
            case ev.ModelCalled(call=ev.MAIN_CALL):
                yield from self._end_request()
                self._mark, self._answered = record.seq, False
                self._written = {"text": 0, "reasoning": 0}
            case OutputRejected():
                yield from self._discard()
            case ev.ModelFailed() if event.ordinal == self._awaited:
                if not event.call:
                    yield from self._discard()
                if event.then == "retry" and event.due_ms > now_ms():
                    value = {"cause": event.cause, "retryAt": as_datetime(event.due_ms)}
                    yield {"type": "CUSTOM", "name": RETRYING, "value": value}
            case ev.TurnDelayed():
                value = {"cause": event.cause, "retryAt": as_datetime(event.due_ms)}
                yield {"type": "CUSTOM", "name": RETRYING, "value": value}
            case ev.HandedOff():
                yield {"type": "CUSTOM", "name": HANDED_OFF, "value": {"agent": event.agent}}
            case ev.Answered() if place := asked_call(event.ask):
                if edited_arguments(event) is not None:
                    yield from messages.correct(wire_id(log, *place), event.arguments)
            case ev.ModelReplied(call=ev.MAIN_CALL):
                self._answered = True
                if event.calls:
                    yield from self._withdraw_preview()
                self._has_preview = False
                yield from messages.set_text(*self._message("reasoning"), event.reasoning)
                yield from messages.set_text(*self._message("text"), event.text)
                yield from messages.close()
                if event.provider_calls or event.cited_pages:
                    used = {"calls": event.provider_calls, "citedPages": event.cited_pages}
                    yield {"type": "CUSTOM", "name": PROVIDER_TOOLS, "value": used}
                for index, call in enumerate(event.calls):
                    id = wire_id(log, record.seq, index)
                    yield from messages.call(
                        wire_id(log, self._mark), id, call.name, call.arguments
                    )
            case ev.NestedCallMade():
                id = wire_id(log, event.reply, event.index)
                yield from messages.call(wire_id(log, self._mark), id, event.tool, event.arguments)
            case PlanUpdated():
                yield {"type": "CUSTOM", "name": PLAN, "value": {"items": event.items}}
            case ev.ToolReturned():
                id, content = wire_id(log, record.seq), self._content(record.seq, event)
                yield from messages.result(id, wire_id(log, event.reply, event.index), content)

    def _discard(self) -> Iterator[Json]:
        self._answered = True
        yield from self._withdraw_preview()
        yield from self._messages.retract(self._message("reasoning")[0], self._message("text")[0])

    def _withdraw_preview(self) -> Iterator[Json]:
        if self._has_preview:
            self._has_preview = False
            yield {"type": "CUSTOM", "name": PARTIAL_OUTPUT, "value": {"output": None}}

    def _message(self, channel: str) -> tuple[str, Role]:
        if channel == "text":
            return wire_id(self._log, self._mark), "assistant"
        return wire_id(self._log, self._mark, channel), "reasoning"

    def _content(self, seq: int, result: ev.ToolReturned) -> str | list[ContentPart]:
        path = f"{self._base}/api/threads/{segment(self._log.name)}/attachments/{seq}"
        files = [
            ContentPart(
                "image" if file.media_type in IMAGES else "document",
                source=PartSource("url", f"{path}/{number}", file.media_type),
                metadata={"filename": file.name},
            )
            for number, file in enumerate(result.files, 1)
            if file != ERASED_FILE
        ]
        return [ContentPart("text", result.text), *files] if files else result.text

    def _count(self, record: Record) -> None:
        if isinstance(event := record.event, ev.ModelCalled):
            self._models[event.ordinal] = event.model
        elif isinstance(event, ev.ModelReplied | ev.ModelFailed | ev.ToolReturned):
            model = self._models.pop(getattr(event, "ordinal", 0), "")  # a child's is not known
            if event.usage.input_tokens or event.usage.output_tokens:
                self._spent[model] = self._spent.get(model, Usage()) + event.usage


def _tokens(model: str, usage: Usage) -> Json:
    provider, _, name = model.partition(":")
    return ({"provider": provider, "model": name} if model else {}) | {
        "inputTokens": usage.input_tokens,
        "outputTokens": usage.output_tokens,
        "totalTokens": usage.input_tokens + usage.output_tokens,
        "reasoningTokens": usage.reasoning_tokens,
        "cachedInputTokens": usage.cache_read_tokens,
        "cacheWriteInputTokens": usage.cache_write_tokens,
    }
