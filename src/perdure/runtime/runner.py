"""The loop that runs what one thread owes, for as long as it holds the thread's lease.

Each pass folds the results of finished effects, folds whatever the core derives from them, adds
the marks of the effects to start, commits all that as one batch, and only then starts the effects.
Recovery is this same loop on an old log.

The fold runs ahead of the log during a pass. The commit is conditional on the head and on the
lease: if input arrived meanwhile, the fold is rebuilt and the pass made again from the same
results, and if the lease was lost, nothing is recorded or started. After an erasure, what was
worked out from the old content is thrown away, and is owed again.

While the store fails, a runner that holds results keeps them and tries the same commit again. If it
must leave first, it hands them to the thread's next runner in this process. `LogWriter` makes the
writes, and `Jobs` runs the effects.
"""

import asyncio
import contextlib
import logging
import math
import random
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from perdure.core import events as ev
from perdure.core import machine
from perdure.core.attempts import Attempt, Wait
from perdure.core.component import Effect, Moment, NoReply, OutOfBudget
from perdure.core.error_boundary import ComponentError
from perdure.core.event import Event, Record
from perdure.core.log import HeadMoved, LogInfo, SourceErased
from perdure.core.mount import Fold
from perdure.core.outages import delay_for
from perdure.core.text import describe
from perdure.core.thread import Thread
from perdure.core.tool import Progress
from perdure.errors import NotFound, StoreError
from perdure.models.reply_buffer import ReplyBuffer
from perdure.redaction import mask
from perdure.runtime import tracer
from perdure.runtime.effects import EffectRuntime
from perdure.runtime.folds import catch_up, snapshot_if_useful
from perdure.runtime.jobs import Job, Jobs
from perdure.runtime.log_writer import LogWriter
from perdure.runtime.model_client import ModelAttempt
from perdure.runtime.owner_protocols import RunListener, RunnerHost
from perdure.runtime.progress import ProgressBoard
from perdure.runtime.request_encoder import EncodedRequest, RequestEncoder
from perdure.runtime.spending_meter import SpendingMeter
from perdure.runtime.unsaved import still_awaited
from perdure.store.contract import Lease, LogStatus
from perdure.system.clock import now_ms
from perdure.system.concurrency import wake
from perdure.system.safe_log_fields import facts
from perdure.system.user_code import MaskedTraceback

MAX_ROUNDS = 10_000  # of deriving events in one pass. A component that needs more has a bug
HANDOVER_MS = 1000  # how long a message for another runner waits behind follow-up work
FOLLOW_UP_RETRY_MS = 60_000  # the delay after follow-up work raised
LINGER_MS = 2000  # how long a worker keeps a thread that only waits for a retry

_TURN_PAUSES = (ev.TurnEnded, ev.TurnFailed, ev.TurnParked, ev.TurnDelayed)

logger = logging.getLogger("perdure")


class Runner:
    """Runs one thread under one lease. `listener` is told of each commit."""

    def __init__(self, host: RunnerHost, listener: RunListener, log: LogInfo, lease: Lease) -> None:
        self.log = log
        self.committed = 0  # the head, as far as this runner knows
        self.start_head = math.inf  # the head when this runner took the thread, once known
        self.last_attempt: ModelAttempt | None = None  # the conversation's latest
        self.progress = ProgressBoard(listener.drafted)
        self._host = host
        self._listener = listener
        self._lease = lease
        self._fold: Fold
        self._open_fold: Fold | None = None  # the same, until it has been closed
        self._fold_ahead = True  # the fold holds events that the log may not
        self._erasures = 0
        self._announced_head = 0  # the highest head that the store has announced
        self._encoder = RequestEncoder()
        self._effects = EffectRuntime(host, self)
        self._spans = tracer.spans_for(log, listener.context)
        limits = host.spec.period_limits
        self._meter = SpendingMeter(host.store, log, limits) if limits else None
        self._jobs = Jobs(self.wake, self._report_failure)
        self._writer = LogWriter(
            host,
            listener,
            log,
            lease,
            self._jobs,
            on_cancel=self.stop,
            out_of_time=lambda: self._stop_ms <= now_ms(),
        )
        self._follow_ups: Sequence[Effect] = ()  # as last planned
        self._due_ms = now_ms()
        self._wake_ms = math.inf
        self._stop_ms = math.inf
        self._stopping = False
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()

    @property
    def following_up(self) -> bool:
        """Whether any follow-up work is running."""
        return any(job.follow_up for job in self._jobs.running.values())

    @property
    def in_turn(self) -> bool:
        """Whether a turn is under way, or may be because the log has not been read yet."""
        return not self.committed or self._fold.thread.active is not None

    @property
    def thread(self) -> Thread:
        """The thread's state, which may be ahead of the log."""
        return self._fold.thread

    @property
    def open_attempt(self) -> ModelAttempt | None:
        """The conversation's request, while it has no recorded outcome."""
        job = self._jobs.running.get(machine.attempt_key(ev.MAIN_CALL))
        return job.attempt if job else None

    @property
    def open_progress(self) -> list[Progress]:
        """The latest report of each call that has made one, and has no result yet."""
        return self.progress.of_open_calls(self.thread) if self.committed else []

    @property
    def parked(self) -> bool:
        return bool(self.committed) and self.thread.status == "waiting"

    @property
    def delayed(self) -> bool:
        return bool(self.committed and self.thread.delay())

    def moment(self, now: int) -> Moment:
        client = self._host.model_client
        return Moment(
            self.thread,
            client.limits,
            client.models.main,
            partial(client.models.picked, self.log.id),
            self._fold.parts,
            now,
            [key for key, job in self._jobs.running.items() if not job.follow_up],
            self._listener.last_startable_seq,
            self._listener.last_caller_ms,
            self._fold.interceptors,
            client.models.by_agent,
            self._fold.narrowing,
        )

    async def record(self, events: Sequence[Event]) -> None:
        await self._jobs.record(events)

    def cancel_job(self, key: str) -> None:
        self._jobs.cancel(lambda job: job.key == key)

    def wake(self) -> None:
        self._changed.set()

    def stop(self, grace_s: float = 0) -> None:
        """Start nothing more, and after `grace_s` interrupt what is still running."""
        self._stopping = True
        self._stop_ms = min(self._stop_ms, now_ms() + grace_s * 1000)
        self.wake()

    async def run(self) -> None:
        """Run until nothing more is wanted. Cancelling it is an orderly stop."""
        unwatch = self._host.store.watch(self.log.id, self._on_head)
        try:
            while True:
                try:
                    if await self._iterate():
                        return
                except asyncio.CancelledError:
                    self.stop()
        except BaseException as error:
            self._jobs.cancel()
            if not isinstance(error, NotFound):  # NotFound means that the thread was erased
                self._jobs.redirect(partial(self._host.spec.unsaved.keep, self.log.id))
            with contextlib.suppress(StoreError, NotFound):
                await self._host.store.release(self._lease)
            raise
        finally:
            unwatch()
            self._close_fold()
            self.progress.close()
            if self._spans:
                self._spans.close(sys.exception())
            await self._effects.aclose()
            if self._meter:
                await self._meter.aclose()

    # The loop

    async def _iterate(self) -> bool:
        """Make one pass and wait for a change. Returns True once the lease is given up."""
        self._changed.clear()
        self._raise_if_broken()
        await self._writer.retry(self._refresh)
        self._jobs.results += self._host.spec.unsaved.take(self.log.id)
        try:
            await self._pass()
            self._raise_if_broken()
            if not (self._jobs.running or self._jobs.results) and (
                self._stopping or self._can_leave()
            ):
                await self._release()
                return True
        except HeadMoved:
            self._announced_head = self.committed + 1
            return False
        except SourceErased:
            self._jobs.discard(lambda o: any(s.log for e in o.events for s in e.sources))
            return False
        await snapshot_if_useful(self._host.store, self.log.id, self._fold)
        await self._sleep()
        return False

    def _raise_if_broken(self) -> None:
        if self._jobs.fatal and not self._jobs.holds_results():
            raise self._jobs.fatal

    def _can_leave(self) -> bool:
        """Return whether nothing is owed soon enough to wait for here. No job may be running."""
        if self._wake_ms == math.inf:
            return True
        return not self._listener.stays_through_retries and self._wake_ms > now_ms() + LINGER_MS

    async def _refresh(self) -> None:
        """Make the fold match the log, and drop the work that an erasure has made void."""
        store, log = self._host.store, self.log.id
        if not self._fold_ahead and self._announced_head > self.committed:
            self._fold_ahead = not await catch_up(store, log, self._fold, self._announced_head)
        if self._fold_ahead:
            folds, is_first = self._host.spec.folds, self.start_head == math.inf
            fold = await folds.take(store, log, self._lease.head if is_first else None)
            self._encoder.conversation = folds.take_encoder(fold) or self._encoder.conversation
            self._close_fold()
            self._fold = self._open_fold = fold
            self.start_head = min(self.start_head, self._fold.thread.head)
        self._fold_ahead = False
        self.committed = self._fold.thread.head
        if store.in_doubt(self._lease):  # the read may have shown another runner's results
            await store.confirm(self._lease)
        if self._erasures != self.thread.erasures:
            self._erasures = self.thread.erasures
            self._jobs.erased()

    async def _pass(self) -> None:
        """Fold the finished jobs and what follows from them, commit that, and start new jobs."""
        results = self._jobs.results[:]
        for result in results:
            if result.save:
                result.events = await self._writer.retry(partial(result.save, self._effects))
                result.save = None
        if self._meter:
            ended = [result.job.attempt for result in results if result.job]
            await self._writer.retry(partial(self._meter.update, ended))
        now = now_ms()
        batch: list[Event] = []

        def emit(events: Sequence[Event]) -> None:
            for given in events:
                event = self._delay_if_outage(given, now) if type(given) is ev.TurnFailed else given
                self._fold_ahead = True
                self._fold.apply(Record(self._fold.thread.head + 1, now, event))
                batch.append(event)

        for result in results:
            if not result.carried_over or still_awaited(self._fold, result.events):
                emit(result.events)
            if result.job and self._jobs.running.get(result.job.key) is result.job:
                del self._jobs.running[result.job.key]
        turn = self.thread.active
        if self.committed == self.start_head and turn and not (turn.parked or self._stopping):
            emit([ev.TurnTakenUp()])
        moment = self.moment(now)
        starting = [] if self._stopping else self._derive(moment, emit)
        if batch:
            await self._commit(
                batch, now, self._status(bool(starting or self._jobs.running), self._follow_ups)
            )
        if self._host.store.in_doubt(self._lease):  # this process may just have been paused
            await self._writer.confirm_lease()
        self._jobs.committed(len(results))
        if self._spans:
            self._spans.committed(batch, self.thread)
        if self._effects.has_turn_scope and any(isinstance(e, _TURN_PAUSES) for e in batch):
            is_in_use = self.thread.delay() and moment.running  # one call's check met an outage
            if not is_in_use:
                await self._close_deps()
        for job in starting:
            self._start(job)
        if batch:
            self._effects.committed(batch)
            self._listener.committed(batch, self.committed - len(batch) + 1, now)
            for observe in self._host.spec.observers:
                observe(self.log, batch, now, self.thread)

    async def _close_deps(self) -> None:
        """Close the turn's `deps` before its caller hears of the outcome."""
        try:
            await self._effects.close_turn_scopes()
        except asyncio.CancelledError:  # the jobs of this pass are marked, so they must start
            self.stop()

    def _delay_if_outage(self, failure: ev.TurnFailed, now: int) -> Event:
        """Return a TurnDelayed in place of the failure, if the turn should wait out an outage."""
        turn, limits = self.thread.open_turn(), self._host.model_client.limits
        if not self._listener.waits_out_outages(turn):
            return failure
        return delay_for(failure, turn, limits, now, random.random()) or failure

    def _derive(self, moment: Moment, emit: Callable[[Sequence[Event]], None]) -> list[Job]:
        """Emit the events that are owed, then the marks of the jobs to start, and return those."""
        for _ in range(MAX_ROUNDS):
            planned = [*self._plan(moment)]
            for call, models in self._effects.awaited():
                if machine.attempt_key(call) not in self._jobs.running:
                    planned += machine.plan_side_call(moment, call, models)
            if meter := self._meter:
                planned = [
                    meter.refusal(moment.thread, item, moment.now_ms) or item
                    if isinstance(item, Attempt)
                    else item
                    for item in planned
                ]
            derived = any(isinstance(item, Event) for item in planned)
            owed = [
                self._encoder.encode(moment.thread, item)
                if isinstance(item, Attempt) and not derived
                else item
                for item in planned
            ]
            if not (events := [item for item in owed if isinstance(item, Event)]):
                break
            emit(events)
        else:
            raise RuntimeError(f"a component keeps emitting {type(events[0]).__name__}")
        self._wake_ms = math.inf
        jobs: list[Job] = []
        for item in owed:
            if isinstance(item, EncodedRequest):
                if machine.attempt_key(item.attempt.call) not in self._jobs.failed_keys:
                    jobs.append(job := self._attempt_job(item))
                    emit([cast(ModelAttempt, job.attempt).mark])
            elif isinstance(item, Effect):
                jobs += self._effect_job(item, emit, follow_up=False)
            elif isinstance(item, Wait):
                self._wake_ms = min(self._wake_ms, item.due_ms)
            else:
                self._jobs.cancel(lambda job: not job.follow_up)
        self._follow_ups = machine.follow_ups(self._fold, moment)
        for effect in self._follow_ups:
            backoff = effect.rest
            if not backoff or (
                backoff.seq <= self.start_head and backoff.until_ms <= moment.now_ms
            ):
                jobs += self._effect_job(effect, emit, follow_up=True)
        return jobs

    def _plan(self, moment: Moment) -> machine.Plan:
        try:
            return machine.plan(self._fold, moment)
        except Exception as error:
            if moment.thread.active is None:
                raise
            # Failing the turn would stop its running calls. It raises again once they have ended.
            return () if moment.running else self._report_failure(error)

    def _status(self, busy: bool, follow_ups: Sequence[Effect]) -> LogStatus:
        """Return the status and the time of the next owed work, for the store's catalogue."""
        thread = self.thread
        if not busy and (delay := thread.delay()):
            return LogStatus(thread.status, delay.event.due_ms)
        if busy or thread.status == "running":
            return LogStatus(thread.status, self._due_ms)
        due = [*map(self._follow_up_due_ms, follow_ups), thread.expires_ms()]
        return LogStatus(thread.status, min(filter(None, due), default=None))

    def _follow_up_due_ms(self, effect: Effect) -> int:
        if effect.key in self._jobs.failed_keys:
            return now_ms() + FOLLOW_UP_RETRY_MS
        return effect.rest.until_ms if effect.rest else self._due_ms

    async def _commit(self, batch: list[Event], now: int, status: LogStatus) -> None:
        if self._stopping:  # follow-ups were not planned, so have the next runner look for them
            status = LogStatus(status.status, self._due_ms)
        expected = self.committed
        self.committed = self._fold.thread.head
        try:
            if await self._writer.append(batch, expected_head=expected, at_ms=now, status=status):
                self._announced_head = (
                    self.committed + 1
                )  # read the log again, since it may have grown
        except BaseException:
            self.committed = expected
            raise
        self._fold_ahead = False

    async def _release(self) -> None:
        store = self._host.store
        moment = self.moment(now_ms())
        between_turns = not self.thread.active and machine.between_turns(self._fold, moment)
        status = self._status(bool(between_turns), machine.follow_ups(self._fold, moment))
        if self._wake_ms < math.inf and not self._stopping:
            status = LogStatus(status.status, int(self._wake_ms))
        await snapshot_if_useful(store, self.log.id, self._fold)
        await self._writer.release(expected_head=self.committed, status=status)
        self._close_fold()
        self._host.spec.folds.keep(self.log.id, self._fold, self._encoder.conversation)

    def _close_fold(self) -> None:
        if self._open_fold:
            self._open_fold.close()
            self._open_fold = None

    async def _sleep(self) -> None:
        """Wait for a job to end, for input to arrive, or for the next deadline."""
        until, thread = self._wake_ms, self._fold.thread
        if (
            thread.inbox
            and (self.parked or not thread.active)
            and thread.inbox[-1].seq > self.start_head
        ):
            # A new message waits that this process will not answer, so make way for its sender.
            handover_ms = thread.inbox[-1].at_ms + HANDOVER_MS
            until = min(until, handover_ms)
            if handover_ms <= now_ms() and not self._stopping:
                self.stop()
        if self._stopping:
            until = self._stop_ms
            if until <= now_ms():
                self._jobs.cancel()
                until = math.inf
        if until == math.inf:
            await self._changed.wait()
            return
        timer = self._loop.call_later((until - now_ms()) / 1000, self._changed.set)
        try:
            await self._changed.wait()
        finally:
            timer.cancel()

    def _on_head(self, head: int) -> None:
        if head > self.committed:
            self._announced_head = head
            wake(self._loop, self._changed)

    # Jobs

    def _effect_job(
        self, effect: Effect, emit: Callable[[Sequence[Event]], None], *, follow_up: bool
    ) -> list[Job]:
        if effect.key in self._jobs.running or effect.key in self._jobs.failed_keys:
            return []
        emit(effect.marks)
        return [
            Job(
                effect.key,
                partial(effect.run, self._effects),
                lambda: effect.interrupted,
                follow_up,
                costly=bool(effect.interrupted),
            )
        ]

    def _attempt_job(self, encoded: EncodedRequest) -> Job:
        thread, call = self._fold.thread, encoded.attempt.call
        draft = ReplyBuffer() if call else ReplyBuffer(self._listener.drafted)
        attempt = ModelAttempt(self._host.model_client, thread, encoded, draft)
        follow_up = bool(call) and thread.side_calls[call].follow_up
        run = partial(attempt.run, lambda: self.thread, self._effects)
        key = machine.attempt_key(call)
        return Job(key, run, attempt.interrupted, follow_up, attempt=attempt, costly=not call)

    def _start(self, job: Job) -> None:
        if job.attempt and not job.attempt.mark.call:
            self.last_attempt = job.attempt
        if job.attempt and self._meter:
            self._meter.started(job.attempt)
        if self._spans:
            job.run = self._spans.wrap(job, self.thread, self._fold.interceptors)
        self._jobs.start(job)

    def _report_failure(self, error: Exception, job: Job | None = None) -> list[Event]:
        """Log an exception from a component, and fail the turn unless it was follow-up work."""
        secrets, turn = self._effects.secrets(), self._fold.thread.active
        if isinstance(error, OutOfBudget) and turn and not self._turn_is_failing():
            return [machine.over_budget(turn, error.measure)]
        if isinstance(error, NoReply) and not (job and job.follow_up):
            is_first = turn and not self._turn_is_failing()
            return [machine.fail(turn, error.cause, str(error))] if turn and is_first else []
        trace = MaskedTraceback(error, secrets)
        about = facts(log=self.log.id, agent=self.log.agent)
        if job and job.follow_up:
            logger.error(
                "Follow-up work %s failed, and stays owed.\n%s", job.key, trace, extra=about
            )
            return []
        if not isinstance(error, NotFound):  # an erasure causes NotFound, so it is not a bug
            logger.error("A component failed the turn.\n%s", trace, extra=about)
        if turn is None or self._turn_is_failing():
            return []
        problem = str(error) if isinstance(error, ComponentError) else describe(error)
        notes = " ".join(getattr(error, "__notes__", ()))
        detail = f"{problem}. {notes or 'Fix that code, then resume.'}"
        return [machine.fail(turn, "component_failed", mask(detail, secrets))]

    def _turn_is_failing(self) -> bool:
        queued = (event for result in self._jobs.results for event in result.events)
        return any(isinstance(event, ev.TurnFailed) for event in queued)
