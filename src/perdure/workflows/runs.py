"""Starting a workflow's run, and saying how it stands."""

import contextlib
import json
import operator
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar, cast

from perdure.client.pending import Pending, pending_items
from perdure.core import events as ev
from perdure.core.event import Event, Record
from perdure.core.events.workflows import RetryRequested
from perdure.core.log import WORKFLOW, HeadMoved, LogInfo
from perdure.core.usage import Usage
from perdure.errors import Conflict, NoOutput, WorkflowFailed
from perdure.runtime.outcomes import ParkedTurn, TurnOutcome
from perdure.store.contract import LogStatus, Store
from perdure.system.clock import now_ms
from perdure.threads import submit
from perdure.threads.signals import NAME_PREFIX, RUN_TURN, require_not_erased

T = TypeVar("T")

ARGUMENTS = "arguments"  # the id of a run's one message


@dataclass(frozen=True, slots=True)
class WorkflowRun(Generic[T]):
    """How a workflow's run stands.

    `status` is "waiting" while it waits for what is in `pending`: a person, a signal or a time.
    `usage` covers the turns of the agents that it has run to their end.
    """

    status: Literal["completed", "waiting", "cancelled"]
    id: str
    usage: Usage
    pending: tuple[Pending, ...] = ()
    _output: Any = field(default=None, repr=False)

    @property
    def output(self) -> T:
        """What the function returned. Raises NoOutput unless the run is completed."""
        if self.status != "completed":
            raise NoOutput(f"This run is {self.status}, so it has no output. Check its status.")
        return cast(T, self._output)


async def reserve_run(store: Store, name: str, user: str, id: str, *, beside: str = "") -> LogInfo:
    """Return the log for the run `id`, which is empty until `open_run` starts the run."""
    await require_not_erased(store, user, id)
    log = await store.open_log(WORKFLOW, user, id, agent=name, beside=beside)
    if log.agent != name:
        other = log.agent.removeprefix(NAME_PREFIX)
        raise Conflict(f"The workflow {other!r} has a run {id!r} already. Choose another id.")
    return log


async def open_run(
    store: Store,
    name: str,
    user: str,
    id: str,
    arguments: str,
    *also: Event,
    beside: str = "",
    same: Callable[[str, str], bool] = operator.eq,
) -> LogInfo:
    """Return the log of the run `id`, and start it with these `arguments` if it is new.

    Raises Conflict if a run of that id has another workflow or other arguments.

    Args:
        store: The run's store.
        name: The workflow's name, after NAME_PREFIX.
        user: The run's user.
        id: The run's id.
        arguments: The JSON of the function's arguments, by name.
        *also: Further events for a new run.
        beside: The log that starts the run. No run is started once that has been dropped.
        same: Tells whether two texts of arguments are equal, though their JSON is not.
    """
    log = await reserve_run(store, name, user, id, beside=beside)
    if not log.head:
        await require_not_erased(store, user, id)  # the erasure may have come in between
        message = _first_message(log, arguments, secrets.token_hex(16))
        with contextlib.suppress(HeadMoved):
            await store.append(
                log.id, [message, *also], expected_head=0, status=LogStatus("running", now_ms())
            )
            return await store.get_log(log.id)
    (first,) = await store.read(log.id, limit=1)
    if first.event == _first_message(log):  # it was cancelled before it had arguments
        return await store.get_log(log.id)
    stored = cast(ev.MessageReceived, first.event).text
    if json.loads(stored) != json.loads(arguments) and not same(stored, arguments):
        raise Conflict(
            f"The run {id!r} was started with other arguments, and goes on with those. Give a new "
            "run an id of its own, or use `resume`, which takes none."
        )
    return await store.get_log(log.id)


async def prevent_start(store: Store, log: LogInfo) -> None:
    """Make a reserved run that has not started a cancelled one.

    A runner that has lost its parent's lease may be about to start it, which needs an empty log.
    """
    events = [_first_message(log), ev.CancelRequested(RUN_TURN)]
    with contextlib.suppress(HeadMoved):
        await store.append(log.id, events, expected_head=0, status=LogStatus("running", now_ms()))


def _first_message(log: LogInfo, arguments: str = "{}", seed: str = "") -> ev.MessageReceived:
    run = json.dumps({"id": log.name, "user": log.owner, "seed": seed})
    return ev.MessageReceived(ARGUMENTS, text=arguments, context=run, background=True)


async def retry_run(store: Store, log: LogInfo) -> None:
    """Reopen a run if it has failed, so that the steps which raised last are run again."""
    if log.status == "failed":
        await store.append(log.id, [RetryRequested()])
        await submit.reopen(store, log, RUN_TURN, ARGUMENTS)


def as_run(log: LogInfo, outcome: TurnOutcome, decode: Callable[[str], T]) -> WorkflowRun[T]:
    """Return how a run stands after its turn's `outcome`. Raises WorkflowFailed."""
    if isinstance(outcome, ParkedTurn):
        return WorkflowRun("waiting", log.name, outcome.usage, pending_items(outcome.pending, log))
    event = cast(ev.TurnEnded | ev.TurnFailed, cast(Record, outcome).event)
    if isinstance(event, ev.TurnFailed):
        raise WorkflowFailed(event.detail, event.cause, log.name)
    if event.status != "completed":
        return WorkflowRun("cancelled", log.name, event.usage)
    return WorkflowRun("completed", log.name, event.usage, _output=decode(event.value))
