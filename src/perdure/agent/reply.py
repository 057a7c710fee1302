"""What a turn gives back."""

from dataclasses import dataclass, field
from typing import Any, Generic, Literal

from typing_extensions import TypeVar

from perdure.core import events as ev
from perdure.core.event import Record
from perdure.core.log import LogInfo
from perdure.core.usage import Usage
from perdure.errors import NoOutput, TurnFailed
from perdure.store.contract import Store

T = TypeVar("T", default=str)


@dataclass(frozen=True, slots=True)
class Receipt:
    """A message that is durable. Send it again under `message_id` to wait for its reply."""

    thread: str
    message_id: str


@dataclass(frozen=True, slots=True)
class Reply(Generic[T]):
    """How a turn came out. `usage` covers all of its requests, summaries and failures included."""

    status: Literal["completed", "waiting", "cancelled"]
    thread: str
    message_id: str
    usage: Usage
    truncated: bool = False
    """The model ran out of room in mid-answer."""
    pending: tuple[Any, ...] = ()
    _output: Any = field(default=None, repr=False)

    @property
    def output(self) -> T:
        if self.status != "completed":
            raise NoOutput(f"This turn is {self.status}, so it has no output. Check reply.status.")
        return self._output  # type: ignore[no-any-return]


async def reply_for(store: Store, log: LogInfo, message_id: str, outcome: Record) -> Reply[Any]:
    """The reply that a turn's last event stands for. Raises TurnFailed if it is a failure."""
    event = outcome.event
    if isinstance(event, ev.TurnFailed):
        raise TurnFailed(event.detail, event.cause, log.name)
    if not isinstance(event, ev.TurnEnded):
        raise TypeError(f"{type(event).__name__} does not settle a turn")
    if event.status == "closed":
        detail = "This turn failed, and a later message closed it. Send its text as a new message."
        raise TurnFailed(detail, "turn_closed", log.name)
    if event.status == "cancelled":
        return Reply("cancelled", log.name, message_id, event.usage)
    (record,) = await store.read(log.id, event.answer - 1, limit=1)
    if not isinstance(answer := record.event, ev.ModelReplied):
        raise TypeError(f"position {record.seq} is not a reply")
    return Reply("completed", log.name, message_id, event.usage, answer.truncated, (), answer.text)
