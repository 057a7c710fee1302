"""`Reply` and `Receipt`, which `Agent.run` and `Agent.send` return."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, cast

from typing_extensions import TypeVar

from perdure.client.pending import Pending, pending_items
from perdure.components.contract import ReplyAnnotator
from perdure.core import events as ev
from perdure.core.component import Component
from perdure.core.event import Event
from perdure.core.log import LogInfo
from perdure.core.provider_tools import ProviderCall, WebPage
from perdure.core.turn import Delay
from perdure.core.usage import Usage
from perdure.documents.results import Citation
from perdure.errors import NoOutput, TurnFailed
from perdure.runtime.outcomes import ParkedTurn, TurnOutcome, TurnRef
from perdure.store.contract import Store
from perdure.system.clock import as_datetime

T = TypeVar("T", default=str)

OUTAGE_ADVICE = (
    "The message is kept. A server or a worker answers it once the outage is over, and `resume` "
    "tries it again now. To drop it, cancel its turn."
)


@dataclass(frozen=True, slots=True)
class Receipt:
    """Proof that a message is stored. Pass its `message_id` to `run` to wait for the reply."""

    thread: str
    message_id: str


@dataclass(frozen=True, slots=True)
class Reply(Generic[T]):
    """How a turn came out.

    `status` is "waiting" if a person must first decide what is in `pending`. `usage` covers all of
    the turn's requests, summaries and failures included.
    """

    status: Literal["completed", "waiting", "cancelled"]
    thread: str
    message_id: str
    usage: Usage
    truncated: bool = False
    """The model ran out of room in mid-answer."""
    pending: tuple[Pending, ...] = ()
    clipped: bool = False
    """The message could not fit, so the model was shown its start and end."""
    partial: str = ""
    """What the model had written when the turn was cancelled."""
    suggestions: tuple[str, ...] = ()
    """What the user might ask next, if `Suggestions()` is mounted."""
    citations: tuple[Citation, ...] = ()
    """The results that the answer cites, if `SQL()` is mounted. Check that each `exists`."""
    _output: Any = field(default=None, repr=False)
    _json: str = field(default="", repr=False)  # the output, if it is under a contract
    extras: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """What the agent's own components have added, by name."""
    agent: str = ""
    """The name of the agent that has the thread, which a handoff changes."""
    provider_calls: tuple[ProviderCall, ...] = ()
    """The searches and the code that the provider ran in this turn."""
    cited_pages: tuple[WebPage, ...] = ()
    """The web pages that the answer cites, if `WebSearch()` is mounted."""

    @property
    def output(self) -> T:
        """The answer, as text or as the `output` type. Raises NoOutput unless it is completed."""
        if self.status != "completed":
            raise NoOutput(f"This turn is {self.status}, so it has no output. Check reply.status.")
        return self._output  # type: ignore[no-any-return]


async def reply_for(
    store: Store,
    log: LogInfo,
    ref: TurnRef,
    outcome: TurnOutcome,
    read_answer: Callable[[str, ev.Contract | None], Any],
    parts: Sequence[Component[Any]],
) -> Reply[Any]:
    """Build the reply for a turn's outcome. Raises TurnFailed if the outcome is a failure."""
    names = (log.name, ref.message_id)
    if isinstance(outcome, ParkedTurn):
        usage = outcome.usage if outcome.turn == ref.turn else Usage()
        return Reply(
            "waiting",
            *names,
            usage,
            pending=pending_items(outcome.pending, log),
            agent=outcome.agent or log.agent,
        )
    if isinstance(outcome, Delay):
        delayed = outcome.event
        retry_at = as_datetime(delayed.due_ms)
        raise TurnFailed(f"{delayed.detail} {OUTAGE_ADVICE}", delayed.cause, log.name, retry_at)
    event = cast(ev.TurnEnded | ev.TurnFailed, outcome.event)
    if isinstance(event, ev.TurnFailed):
        raise TurnFailed(event.detail, event.cause, log.name)
    if event.status == "closed":
        detail = "This turn failed, and a later message closed it. Send its text as a new message."
        raise TurnFailed(detail, "turn_closed", log.name)
    if event.status == "cancelled":
        cut = await _event_at(store, log, event.answer) if event.answer else None
        return Reply(
            "cancelled",
            *names,
            event.usage,
            partial=getattr(cut, "partial", ""),
            agent=event.agent or log.agent,
        )
    answer = cast(ev.ModelReplied, await _event_at(store, log, event.answer))
    output = answer.text
    if event.value:
        message = cast(ev.MessageReceived, await _event_at(store, log, event.turn))
        output = read_answer(event.value, message.output)
    added: dict[str, Any] = {}
    for part in parts:
        if isinstance(part, ReplyAnnotator):
            added |= await part.reply_fields(store, log, event.turn, answer.text)
    if any(part.provider_tools for part in parts):
        added["provider_calls"] = await _provider_calls(store, log, event)
    named = {name: added.pop(name) for name in added.keys() & Reply.__dataclass_fields__.keys()}
    return Reply(
        "completed",
        *names,
        event.usage,
        truncated=answer.truncated,
        clipped=event.clipped,
        _output=output,
        _json=event.value,
        extras=added,
        agent=event.agent or log.agent,
        cited_pages=answer.cited_pages,
        **named,
    )


async def _provider_calls(
    store: Store, log: LogInfo, end: ev.TurnEnded
) -> tuple[ProviderCall, ...]:
    calls: list[ProviderCall] = []
    for record in await store.read(log.id, end.turn, limit=end.answer - end.turn):
        if isinstance(record.event, ev.TurnStarted):
            calls = []  # the message may have waited behind other turns
        elif isinstance(record.event, ev.ModelReplied):
            calls += record.event.provider_calls
    return tuple(calls)


async def _event_at(store: Store, log: LogInfo, seq: int) -> Event:
    (record,) = await store.read(log.id, seq - 1, limit=1)
    return record.event
