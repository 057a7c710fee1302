"""The outbox, which sends text to a destination and retries until it arrives.

A delivery's text is in a log of its own, which is owned by the user whose words it holds and is
erased with those words. A workflow's run, which goes with that log, sends each part at least once.
If a crash cuts an attempt short, the next is told that the part may have arrived, so that its
destination can check before sending again.
"""

import asyncio
import contextlib
import logging
import random
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import msgspec

from perdure.channels import migration
from perdure.channels.deliveries import (
    DELIVERY,
    DeliveryOwed,
    DeliveryPart,
    DeliveryProgress,
    Destination,
    Undelivered,
    part_id,
)
from perdure.core.event import LogBound, Source
from perdure.core.events.workflows import StepEnded
from perdure.core.log import KeyTaken, LogInfo
from perdure.errors import NotFound
from perdure.store.contract import Store
from perdure.system.clock import as_ms, now_ms
from perdure.system.concurrency import in_thread
from perdure.threads.signals import NAME_PREFIX
from perdure.workflows.context import WorkflowContext
from perdure.workflows.internal import (
    InternalWorkflow,
    find_internal_run,
    repeatable,
    store_internal_run,
)
from perdure.workflows.steps import StepContext

MAX_TRIES = 100  # the most attempts at one part, whatever their results
UNKNOWN_RETRIES_S = (60,) * 10  # a process with newer settings may have the destination
MAX_WAIT_S = 86_400  # the longest wait that a Retry-After header can ask for
JITTER = 0.1
DRAIN_S = 1.0  # for an attempt that is under way when the process stops

logger = logging.getLogger("perdure")


class Outbox:
    """Queues deliveries, and sends them to `destinations` in a workflow called `name`."""

    def __init__(self, store: Store, name: str, destinations: Mapping[str, Destination]) -> None:
        self._store = store
        self._destinations = destinations
        self.workflow = InternalWorkflow(self._deliver, name, store, DRAIN_S)

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Send deliveries in the background, until the block ends."""
        await self.migrate()
        async with self.workflow:
            yield

    async def migrate(self) -> None:
        """Start a run for each open delivery from before workflows."""
        await migration.hand_over(self._store, self.workflow.name, self._start)

    async def enqueue(
        self, owner: str, name: str, owed: DeliveryOwed, sources: tuple[Source, ...]
    ) -> LogInfo:
        """Queue a delivery, once for each `name`, and return its log. Repeat this after a crash.

        Raises NotFound or SourceErased if one of its sources has been erased.
        """
        store, beside = self._store, sources[0].log if sources else ""
        log = await store.open_log(DELIVERY, owner, name, beside=beside)
        if not log.head:
            with contextlib.suppress(KeyTaken):
                await store.append(log.id, [owed, LogBound(sources=sources)])
        await self._start(log)
        return log

    async def try_due(self) -> None:
        """Send what is due now, and leave the retries to a process that serves."""
        runs = await self._store.owed(NAME_PREFIX + self.workflow.name, now_ms())
        due = [r for r in runs if (await progress(self._store, r.name[1:])).due_ms <= now_ms()]
        await asyncio.gather(*map(self.workflow.advance, due))

    async def _start(self, delivery: LogInfo) -> None:
        so_far = await migration.progress_before_workflows(self._store, delivery.id)
        if so_far.is_open:
            arguments = {"delivery": delivery.id, "so_far": so_far}
            name = self.workflow.name
            run = await store_internal_run(self._store, name, delivery, delivery.id, arguments)
            await self.workflow.wake(run)

    async def _deliver(
        self, flow: WorkflowContext, delivery: str, so_far: DeliveryProgress
    ) -> None:
        if so_far.due_ms:
            await flow.step(_update_time)
        while so_far.is_open:
            if (pause_ms := so_far.due_ms - _time_ms(flow)) > 0:
                await flow.sleep(pause_ms / 1000)
            so_far = await flow.step(self._try_once, delivery, so_far, _time_ms(flow))

    @repeatable
    async def _try_once(
        self, delivery: str, so_far: DeliveryProgress, since_ms: int, context: StepContext
    ) -> DeliveryProgress:
        """Try to send the next part. No start of this step came before `since_ms`."""
        try:
            log = await self._store.get_log(delivery)
        except NotFound:
            return DeliveryProgress("erased")
        (first,) = await self._store.read(delivery, limit=1)
        owed, part = cast(DeliveryOwed, first.event), so_far.part
        so_far = replace(so_far, tries=so_far.tries + context.attempt)
        if context.attempt > 1:
            so_far.unsure_since_ms = so_far.unsure_since_ms or since_ms
        destination = self._destinations.get(owed.to)
        try:
            if destination is None or so_far.tries > MAX_TRIES:
                cause = "too many tries" if destination else "not set up"
                raise Undelivered(cause, final=bool(destination))
            parts = await in_thread(partial(destination.parts, owed.text))
            await destination.send(
                DeliveryPart(
                    id=part_id(delivery, part),
                    text="".join(parts[part : part + 1]),
                    owed=owed,
                    log=log,
                    now_ms=now_ms(),
                    unsure_since_ms=so_far.unsure_since_ms,
                )
            )
        except Undelivered as error:
            if error.unsure:
                so_far.unsure_since_ms = so_far.unsure_since_ms or since_ms
            retries_s = destination.retries_s if destination else UNKNOWN_RETRIES_S
            return _after_failure(so_far, error, owed.to, retries_s)
        return DeliveryProgress("delivered" if part + 1 >= len(parts) else "pending", part + 1)


async def run_of(store: Store, delivery: LogInfo) -> LogInfo | None:
    """Return the run that sends a delivery. One that ended before workflows has none."""
    return await find_internal_run(store, delivery.owner, delivery.id)


async def progress(store: Store, delivery: str) -> DeliveryProgress:
    """Return the state of the delivery with this log id."""
    try:
        run = await run_of(store, await store.get_log(delivery))
        for record in reversed(await store.find_all(run.id, [StepEnded.type]) if run else []):
            if (result := cast(StepEnded, record.event).value) != "null":  # which is no attempt's
                return msgspec.json.decode(result, type=DeliveryProgress)
        return await migration.progress_before_workflows(store, delivery)
    except NotFound:
        return DeliveryProgress("erased")


@repeatable
async def _update_time() -> None:
    """Do nothing. As a step, it brings `flow.now()` up to date in a run stored long ago."""


def _time_ms(flow: WorkflowContext) -> int:
    return as_ms(flow.now())


def _after_failure(
    so_far: DeliveryProgress, error: Undelivered, to: str, retries_s: Sequence[float]
) -> DeliveryProgress:
    if error.final or not (error.throttled or so_far.failures < len(retries_s)):
        logger.error("A delivery to %s is given up: %s.", to, error.cause)
        return replace(so_far, state="failed", cause=error.cause, due_ms=0)
    backoff_s = 0 if error.throttled else retries_s[so_far.failures]
    wait_s = max(min(error.wait_s, MAX_WAIT_S), backoff_s) * random.uniform(1, 1 + JITTER)
    return replace(
        so_far,
        state="retrying",
        cause=error.cause,
        failures=so_far.failures + (not error.throttled),
        due_ms=now_ms() + round(1000 * wait_s),
    )
