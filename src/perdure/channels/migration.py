"""Hands the open work of a store from 0.1 over to workflows, and reads that version's deliveries.

There, the log of an automation, a delivery or a Slack message was itself run, and was listed as due
under the name that its workflow has now.
"""

import contextlib
from collections.abc import Awaitable, Callable

from perdure.channels.deliveries import DeliveryProgress
from perdure.core.event import Event, stored
from perdure.core.log import LogInfo, SourceErased
from perdure.errors import NotFound
from perdure.store.contract import LogStatus, Store
from perdure.system.clock import END_OF_TIME_MS


@stored("DeliveryTried")
class DeliveryTried(Event, frozen=True):
    """An attempt to send the next part was about to be made."""


@stored("DeliveryFailed")
class DeliveryFailed(Event, frozen=True):
    """An attempt failed. The next was due at `due_ms`, or never if that is None."""

    cause: str
    due_ms: int | None
    unsure: bool = False  # it may have arrived
    throttled: bool = False


@stored("PartDelivered")
class PartDelivered(Event, frozen=True):
    """The destination accepted a part. After the `last` one, the delivery was complete."""

    part: int
    last: bool


@stored("SlackQuestionAnswered", ignorable=True)
class SlackQuestionAnswered(Event, frozen=True):
    """The question that a Slack message's turn had asked was answered."""


async def hand_over(store: Store, name: str, start: Callable[[LogInfo], Awaitable[object]]) -> None:
    """Call `start` for each log that is due under `name`, and then mark that log idle.

    `start` must start a log's run only once, since a crash may come between the two.
    """
    for log in await store.owed(name, END_OF_TIME_MS):
        with contextlib.suppress(NotFound, SourceErased):
            await start(log)
            await store.append(log.id, [], status=LogStatus("idle", None))


async def progress_before_workflows(store: Store, delivery: str) -> DeliveryProgress:
    """Return how far a delivery's own log says that it has come. A new one says nothing."""
    state, before = DeliveryProgress(), None
    types = [DeliveryTried.type, DeliveryFailed.type, PartDelivered.type]
    for record in await store.find_all(delivery, types):
        match record.event:
            case DeliveryTried():
                before = state.unsure_since_ms
                state.unsure_since_ms = record.at_ms if before is None else before
                state.tries += 1
            case DeliveryFailed() as failed:
                state.state = "failed" if failed.due_ms is None else "retrying"
                state.cause, state.due_ms = failed.cause, failed.due_ms or 0
                if not failed.throttled:
                    state.failures += 1
                state.unsure_since_ms = state.unsure_since_ms if failed.unsure else before
            case PartDelivered(part=part, last=last):
                state = DeliveryProgress("delivered" if last else "pending", part + 1)
    return state
